"""What a run would do if each of its jobs succeeded, worked out without running any.

The outputs of earlier jobs are placeholders that raise when they are read. So a part is undecided
only if its expression really reaches one: `push || needs.a.outputs.x` is decided for a push.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from agent.protocol.errors import UsageError, did_you_mean
from agent.protocol.states import JobState
from agent.workflow import legs as expansion
from agent.workflow import needs
from agent.workflow.calls import check_calls, resolve_call
from agent.workflow.expressions import Scope, Value, to_text
from agent.workflow.expressions.values import find_key, look_up
from agent.workflow.inputs import typed_input
from agent.workflow.matrix import Values, unmet_narrowing, value_at
from agent.workflow.model import Call, Job, Workflow
from agent.workflow.node import MAX_JOBS, RunContext
from agent.workflow.sections import evaluate_image, evaluate_labels
from agent.workflow.template import TemplateError


@dataclass(kw_only=True)
class PreviewJob:
    """A job, a leg or a call. A call is followed by its jobs, one level deeper."""

    key: str
    name: str
    depth: int
    needs: list[str]  # keys of jobs in the same workflow
    callee: str | None = None
    outcome: Literal["runs", "may run", "skipped", "fails"] = "runs"
    reason: str | None = None  # for any outcome but "runs"
    matrix: dict[str, Any] | None = None
    leg: str = ""  # the values that tell a leg from the others, if there are others
    labels: list[str] | None = None
    image: str | None = None
    # "if", "matrix", "name", "runs-on" or "container" -> the earlier job on which it depends
    undecided: dict[str, str] = field(default_factory=dict)


def preview(context: RunContext, workflows: Mapping[str, Workflow]) -> list[PreviewJob]:
    """Each job comes after its needs. Raises UsageError for what is wrong from the outset."""
    check_calls(context.file, workflows)
    walk = _Walk(context, workflows)
    walk.workflow(context.file, context.inputs, None)
    if not any("matrix" in row.undecided or row.outcome == "fails" for row in walk.rows):
        running = [row.matrix for row in walk.rows]
        if unmet := unmet_narrowing(running, context.matrix):
            raise UsageError(unmet + _narrowing_hint(walk.matrices, context))
    return walk.rows


def _narrowing_hint(matrices: list[Values], context: RunContext) -> str:
    hints = []
    for key in context.matrix:
        values = dict.fromkeys(to_text(value_at(matrix, key)) for matrix in matrices)
        if known := [value for value in values if value]:
            hints.append(f" '{key}' can be: {needs.listing(known, 20)}.")
        else:
            hints.append(did_you_mean(key, {name for matrix in matrices for name in matrix}))
    return "".join(hints)


class _UndecidedError(Exception):
    def __init__(self, job: str) -> None:
        self.job = job


class _Unknown(NamedTuple):
    job: str  # that has to run first


class _Partial(dict[str, Any]):
    """A mapping, some of whose values are `_Unknown`."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, _Unknown):
            raise _UndecidedError(value.job)
        return value

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]


class _Forecast(NamedTuple):
    """What later jobs see of one."""

    context: _Partial  # `needs.JOB`
    obstacle: str | None  # why `success()` is false after it
    doubt: str | None  # the job on which it depends whether `success()` holds after it
    has_failure: bool


class _Walk:
    def __init__(self, context: RunContext, workflows: Mapping[str, Workflow]) -> None:
        self._context = context
        self._workflows = workflows
        self.rows: list[PreviewJob] = []
        self.matrices: list[Values] = []  # before narrowing

    def workflow(self, reference: str, inputs: Values, caller: PreviewJob | None) -> None:
        selection = () if caller else self._context.jobs
        jobs = needs.in_order(needs.select_jobs(self._workflows[reference], selection))
        forecasts: dict[str, _Forecast] = {}
        for job in jobs:
            before = {key: forecasts[key] for key in job.needs}
            contexts: Values = {
                "github": {**self._context.github, "job": job.key},
                "vars": self._context.vars,
                "inputs": inputs,
                "needs": {key: forecast.context for key, forecast in before.items()},
            }
            row = PreviewJob(
                key=job.key,
                name=_prefix(caller) + expansion.plain_name(job),
                depth=caller.depth + 1 if caller else 0,
                needs=list(job.needs),
                callee=resolve_call(reference, job) if isinstance(job, Call) else None,
            )
            if caller and caller.outcome == "may run":
                row.outcome, row.reason = caller.outcome, caller.reason
            start = len(self.rows)
            self._decide(row, job, Scope(contexts, _status_functions(before)), before)
            for leg, scope in self._legs(row, job, Scope(contexts), jobs, _prefix(caller)):
                self._add(leg, job, scope)
            forecasts[job.key] = self._forecast(row, job, self.rows[start:], before)

    def _decide(
        self, row: PreviewJob, job: Job | Call, scope: Scope, before: Mapping[str, _Forecast]
    ) -> None:
        with _attempt(row, "if"):
            if not job.condition.flag(scope):
                obstacle = next((need.obstacle for need in before.values() if need.obstacle), None)
                row.outcome, row.reason = "skipped", needs.skip_reason(job, obstacle)
        if earlier := row.undecided.get("if"):
            row.outcome, row.reason = "may run", f"that depends on '{earlier}'"

    def _legs(
        self, row: PreviewJob, job: Job | Call, scope: Scope, jobs: list[Job | Call], prefix: str
    ) -> list[tuple[PreviewJob, Scope]]:
        """While its matrix is undecided, one row stands for all of a job's legs."""
        variants = []
        if _starts(row):
            with _attempt(row, "matrix"):
                every = expansion.variants(job, scope)
                self.matrices += [leg.matrix for leg in every if leg.matrix]
                variants = expansion.wanted_variants(every, self._context.matrix, job, jobs)
                if not variants:
                    row.outcome, row.reason = "skipped", expansion.NARROWED_AWAY
        if not variants:
            unknown = _Unknown(row.undecided.get("matrix", ""))
            return [(row, Scope(_Partial(scope.contexts, matrix=unknown, strategy=unknown)))]
        names = [row.name + (f" ({leg.label})" if leg.label else "") for leg in variants]
        with _attempt(row, "name"):
            names = [prefix + name for name in expansion.leg_names(job, variants, scope)]
        return [
            (
                replace(
                    row,
                    name=name,
                    matrix=leg.matrix,
                    leg=_leg_label(leg),
                    undecided={**row.undecided},
                ),
                leg.within(scope),
            )
            for name, leg in zip(names, variants, strict=True)
        ]

    def _add(self, row: PreviewJob, job: Job | Call, scope: Scope) -> None:
        self.rows.append(row)
        if len(self.rows) > MAX_JOBS:
            raise UsageError(f"{job.place}: The run would have over {MAX_JOBS:,} jobs.")
        if not _starts(row):
            return
        if isinstance(job, Job):
            with _attempt(row, "runs-on"):
                expansion.check_supported(job)
                row.labels = list(evaluate_labels(job.runs_on, scope))
            with _attempt(row, "container"):
                row.image = evaluate_image(job.container, scope)
        elif row.callee:
            with _attempt(row, "with"):
                self.workflow(row.callee, _inputs(job, self._workflows[row.callee], scope), row)

    def _forecast(
        self,
        row: PreviewJob,
        job: Job | Call,
        rows: list[PreviewJob],
        before: Mapping[str, _Forecast],
    ) -> _Forecast:
        """`rows` are the job's legs and all that they call."""
        outcomes = {each.outcome for each in rows if not (each.callee and _starts(each))}
        doubt = None
        if "fails" in outcomes:
            state = JobState.FAILED
        elif outcomes == {"skipped"}:
            state = JobState.SKIPPED
        else:
            state = JobState.SUCCEEDED
            doubt = None if "runs" in outcomes else row.undecided.get("if", job.key)
        outputs = job.outputs if isinstance(job, Job) else self._outputs_of(str(row.callee))
        names = outputs if state is JobState.SUCCEEDED else ()
        context = _Partial(
            result=_Unknown(doubt) if doubt else needs.RESULTS[state],
            outputs=_Partial(dict.fromkeys(names, _Unknown(job.key))),
        )
        own = None if state is JobState.SUCCEEDED else needs.ending(job.key, state)
        return _Forecast(
            context,
            next((need.obstacle for need in before.values() if need.obstacle), own),
            next((need.doubt for need in before.values() if need.doubt), doubt),
            state is JobState.FAILED or any(need.has_failure for need in before.values()),
        )

    def _outputs_of(self, callee: str) -> Mapping[str, object]:
        return self._workflows[callee].events["workflow_call"].outputs


def _prefix(caller: PreviewJob | None) -> str:
    return f"{caller.name} / " if caller else ""


def _leg_label(leg: expansion.Variant) -> str:
    return leg.label if leg.strategy["job-total"] != 1 else ""


def _starts(row: PreviewJob) -> bool:
    return row.outcome in ("runs", "may run")


@contextmanager
def _attempt(row: PreviewJob, part: str) -> Iterator[None]:
    try:
        yield
    except _UndecidedError as error:
        row.undecided[part] = error.job
    except TemplateError as error:
        row.outcome, row.reason = "fails", str(error)


def _inputs(call: Call, callee: Workflow, scope: Scope) -> _Partial:
    """Unlike in a real call, one input may be unknown while the others are not."""
    inputs = _Partial()
    own_scope = Scope({**scope.contexts, "inputs": inputs})
    declared = callee.events["workflow_call"].inputs
    given = {name: call.inputs[key] for name in declared if (key := find_key(call.inputs, name))}
    for name in {**given, **declared}:
        try:
            if name in given:
                inputs[name] = typed_input(declared[name], given[name], scope)
            else:
                inputs[name] = typed_input(declared[name], declared[name].default, own_scope)
        except _UndecidedError as error:
            inputs[name] = _Unknown(error.job)
    return inputs


def _status_functions(before: Mapping[str, _Forecast]) -> dict[str, Callable[..., Value]]:
    def result(name: Value) -> Value:
        key = find_key(before, to_text(name))
        return look_up(before[key].context, "result") if key else None

    def success(*names: Value) -> bool:
        if names:
            return all(result(name) == "success" for name in names)
        if any(need.obstacle for need in before.values()):
            return False
        if doubt := next((need.doubt for need in before.values() if need.doubt), None):
            raise _UndecidedError(doubt)
        return True

    def failure(*names: Value) -> bool:
        if names:
            return "failure" in map(result, names)
        return any(need.has_failure for need in before.values())

    return {
        "always": lambda: True,
        "cancelled": lambda: False,
        "failure": failure,
        "success": success,
    }
