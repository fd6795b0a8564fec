"""The state machine of a run: which jobs may start, which are skipped, and how the run ends.

A plan does no I/O and keeps nothing but its nodes. The hub builds one from stored nodes, tells it
what happened (`finish`, `cancel`, `admit`), calls `advance`, and stores what `changed`.

A job starts as one node, which waits for its needs and then becomes its first leg. Each leg waits
for a slot and for its concurrency group. Then it is QUEUED, and the hub takes over; or, if it is a
call, it gets the called workflow's jobs as children.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Self

from agent.protocol.states import ON_HOST, Cause, JobState
from agent.workflow import legs as expansion
from agent.workflow import needs
from agent.workflow.calls import check_calls, resolve_call
from agent.workflow.expressions import Scope, Value
from agent.workflow.expressions.values import find_key
from agent.workflow.matrix import unmet_narrowing
from agent.workflow.model import Call, Job, Workflow
from agent.workflow.node import MAX_JOBS, Node, RunContext, Wait
from agent.workflow.preview import preview
from agent.workflow.template import TemplateError

_TOO_MANY = f"The run would have over {MAX_JOBS:,} jobs. Split the workflow."


class Plan:
    def __init__(
        self, context: RunContext, workflows: Mapping[str, Workflow], nodes: Iterable[Node]
    ) -> None:
        """`workflows` is by reference, and holds all that the run can call."""
        self.context = context
        self.workflows = workflows
        self.nodes: dict[int, Node] = {}
        self.changed: set[Node] = set()  # new ones included
        self._children: dict[int | None, dict[str, list[Node]]] = defaultdict(dict)
        self._ordered: dict[str, list[Job | Call]] = {}
        for node in sorted(nodes, key=lambda node: node.number):
            self._index(node)
        self._finished = max((node.finish_order for node in self.nodes.values()), default=0)

    @classmethod
    def start(cls, context: RunContext, workflows: Mapping[str, Workflow]) -> Self:
        """A new run, already advanced. Raises UsageError for what is wrong from the outset."""
        check_calls(context.file, workflows)
        if context.matrix:
            preview(context, workflows)  # refuses a narrowing that cannot be met
        plan, file, workflow = cls(context, workflows, []), context.file, workflows[context.file]
        run = Node(number=0, parent=None, key="", name="", file=file, is_call=True, callee=file)
        run.inputs = context.inputs
        scope = Scope(plan._workflow_contexts(run))
        title = workflow.run_name.text(scope).strip() if workflow.run_name else ""
        run.name = title or workflow.name or file
        expansion.set_group(run, workflow.concurrency, scope)
        plan._add(run)
        plan._add_jobs(run)
        plan._enter_group(run)
        plan.advance()
        return plan

    # What the hub reports. Each takes full effect at the next `advance`.

    def finish(
        self,
        number: int,
        state: JobState,
        reason: str | None = None,
        cause: Cause | None = None,
        outputs: Mapping[str, str] | None = None,
    ) -> None:
        """Ends a job. If it has ended already, the first result stands."""
        node = self.nodes[number]
        if not node.state.is_final:
            node.outputs = dict(outputs or {})
            self._end(node, state, reason, cause)

    def cancel(self, number: int, reason: str) -> None:
        """Cancels a job, a call or the run. The first time, a call spares those of its jobs whose
        `if` holds after a cancel. A job on a host is only asked to stop: the hub finishes it."""
        self._cancel(self.nodes[number], reason, force=False)

    def admit(self, number: int) -> None:
        """Gives a node the concurrency group that it awaits. It holds the group until it ends."""
        node = self.nodes[number]
        if node.awaits_group:
            node.holds_group = True
            self._launch(node)

    def advance(self) -> None:
        """Takes every step that needs nothing from outside."""
        self._advance_call(self.nodes[0])

    # What a worker is given.

    def contexts(self, number: int) -> dict[str, Value]:
        """The contexts of a job whose needs are done."""
        node = self.nodes[number]
        return self._workflow_contexts(self._parent(node)) | {
            "github": {**self.context.github, "job": node.key},
            "needs": {key: needs.job_context(legs) for key, legs in self._needs(node).items()},
            "matrix": node.matrix,
            "strategy": node.strategy,
        }

    def secrets(self, number: int, run_secrets: Mapping[str, str]) -> dict[str, str]:
        """The secrets that the calls above a job hand down to it. Raises TemplateError."""
        token = find_key(run_secrets, "GITHUB_TOKEN")
        always = {token: run_secrets[token]} if token else {}
        secrets = dict(run_secrets)
        for call in reversed(list(self._ancestors(self.nodes[number]))):
            job = self._job(call) if call.key else None
            if isinstance(job, Call) and not job.inherits_secrets:
                scope = Scope({**self.contexts(call.number), "secrets": {**secrets}})
                secrets = always | {name: value.text(scope) for name, value in job.secrets.items()}
        return secrets

    # Advancing. Jobs are visited after their needs, so one pass reaches the fixed point.

    def _advance_call(self, call: Node) -> None:
        if not call.is_call or call.state is not JobState.RUNNING:
            return
        children = self._children[call.number]
        if "" in children:
            self._advance_wrapper(call, children[""][0])
            return
        unfinished: set[str] = set()
        for job in self._jobs_in_order(call):
            legs = children[job.key]
            if legs[0].waits_for is Wait.NEEDS:
                if awaited := [key for key in job.needs if key in unfinished]:
                    self._wait(legs[0], Wait.NEEDS, f"waiting for {needs.listing(awaited)}")
                else:
                    self._decide(legs[0], job)
            if not self._advance_legs(legs):
                unfinished.add(job.key)
        if not unfinished:
            self._complete(call)

    def _decide(self, node: Node, job: Job | Call) -> None:
        """Skips or expands a job whose needs are done."""
        call = self._parent(node)
        node.obstacle, node.after_failure = needs.ancestry(self._needs(node))
        scope = self._condition_scope(node)
        try:
            if job.condition.flag(scope):
                self._expand(node, job, scope)
            elif call.cancel_requested:
                self._end(node, JobState.CANCELLED, call.cancel_reason)
            else:
                self._end(node, JobState.SKIPPED, needs.skip_reason(job, node.obstacle))
        except TemplateError as error:
            self._fail(node, str(error))

    def _expand(self, first: Node, job: Job | Call, scope: Scope) -> None:
        call = self._parent(first)
        variants = expansion.wanted_variants(
            expansion.variants(job, scope), self.context.matrix, job, self._jobs_in_order(call)
        )
        if not variants:
            self._end(first, JobState.SKIPPED, expansion.NARROWED_AWAY)
            return
        if len(self.nodes) + len(variants) - 2 > MAX_JOBS:
            raise TemplateError(job.place, _TOO_MANY)
        names = expansion.leg_names(job, variants, scope)
        nodes = [first, *(self._add(replace(first, number=len(self.nodes))) for _ in names[1:])]
        for node, variant, name in zip(nodes, variants, names, strict=True):
            node.name = self._prefix(call) + name
            node.matrix, node.strategy = variant.matrix, variant.strategy
            limit = variant.strategy["max-parallel"]
            self._wait(node, Wait.SLOT, f"waiting for its turn: 'max-parallel' is {limit}")
            try:
                expansion.configure(node, job, variant.within(scope), self.workflows)
            except TemplateError as error:
                self._fail(node, str(error))

    def _advance_legs(self, legs: list[Node]) -> bool:
        """Returns whether all have ended."""
        live = [leg for leg in legs if not leg.state.is_final]
        if not live or live[0].waits_for is Wait.NEEDS:
            return not live
        for leg in live:
            self._advance_call(leg)
        strategy = live[0].strategy
        busy = sum(leg.waits_for is not Wait.SLOT and not leg.state.is_final for leg in live)
        failed = next((leg for leg in legs if leg.has_failed), None)
        for leg in live:
            if busy >= strategy["max-parallel"] or (failed and strategy["fail-fast"]):
                break
            if leg.waits_for is Wait.SLOT:
                self._enter_group(leg)
                self._advance_call(leg)
                busy += not leg.state.is_final
                failed = leg if leg.has_failed else failed
        if failed and strategy["fail-fast"]:
            for leg in live:
                if not leg.cancel_requested:
                    self._cancel(leg, f"'{failed.name}' failed, and 'fail-fast' is on", force=False)
                    self._advance_call(leg)
        return all(leg.state.is_final for leg in live)

    def _enter_group(self, node: Node) -> None:
        """A workflow has its jobs before it has its group, so that they can say why they wait."""
        jobs = [job for (job,) in self._children[node.number].values()]
        if node.group is None:
            self._launch(node)
        elif holder := next((n for n in self._ancestors(node) if n.group == node.group), None):
            for doomed in (*jobs, node):
                self._fail(
                    doomed,
                    f"it would wait forever for the concurrency group '{node.group}', which"
                    f" '{holder.name}' holds around it. Give the two different groups.",
                )
        else:
            reason = f"waiting for the concurrency group '{node.group}'"
            self._wait(node, Wait.GROUP, reason)
            for job in jobs:
                self._wait(job, Wait.NEEDS, reason)

    def _launch(self, node: Node) -> None:
        node.state = JobState.RUNNING if node.is_call else JobState.QUEUED
        node.waits_for = node.reason = None
        self.changed.add(node)
        if not node.is_call or not node.key:
            return
        callee = self.workflows[node.callee]
        if len(self.nodes) + len(callee.jobs) - 1 > MAX_JOBS:
            self._fail(node, _TOO_MANY)
        elif callee.concurrency:
            self._wrap(node, callee)
        else:
            self._add_jobs(node)

    def _wrap(self, call: Node, callee: Workflow) -> None:
        """A node has one group, but the calling job and the called workflow may each name one. So
        a workflow that does gets a node of its own, between the call and its jobs."""
        inner = Node(
            number=len(self.nodes),
            parent=call.number,
            key="",
            name=call.name,
            file=call.callee,
            is_call=True,
            callee=call.callee,
            inputs=call.inputs,
        )
        try:
            expansion.set_group(inner, callee.concurrency, Scope(self._workflow_contexts(inner)))
        except TemplateError as error:
            self._fail(call, str(error))
        else:
            self._add_jobs(self._add(inner))
            self._enter_group(inner)

    def _advance_wrapper(self, call: Node, inner: Node) -> None:
        self._advance_call(inner)
        if inner.state.is_final:
            self.finish(call.number, inner.state, inner.reason, inner.cause, inner.outputs)

    def _complete(self, call: Node) -> None:
        """Ends a call whose jobs have all ended."""
        children = self._children[call.number]
        nodes = [node for legs in children.values() for node in legs]
        state = needs.outcome(nodes)
        if call.parent is not None:
            jobs: Value = {key: needs.job_context(legs) for key, legs in children.items()}
            contexts = self._workflow_contexts(call) | {"jobs": jobs}
            try:
                call.outputs = expansion.call_outputs(self.workflows[call.callee], contexts)
            except TemplateError as error:
                if state is JobState.SUCCEEDED:  # otherwise it only follows from what went before
                    self._fail(call, str(error))
                    return
        if call.cancel_requested:
            self._end(call, JobState.CANCELLED)
        elif state in (JobState.FAILED, JobState.CANCELLED):
            culprits = (node for node in nodes if needs.outcome([node]) is state)
            first = min(culprits, key=lambda node: node.finish_order)
            # A call is not listed among the jobs, so its reason would be seen nowhere else.
            reason = first.reason if first.is_call else needs.ending(first.name, state)
            self._end(call, state, reason, first.cause)
        elif call.parent is not None:
            self._end(
                call, state, "all its jobs were skipped" if state is JobState.SKIPPED else None
            )
        elif unmet := unmet_narrowing([n.matrix for n in self.nodes.values()], self.context.matrix):
            self._fail(call, unmet)
        else:
            self._end(call, JobState.SUCCEEDED)

    # Cancelling.

    def _cancel(self, node: Node, reason: str, *, force: bool) -> None:
        if node.state.is_final:
            return
        node.cancels = max(node.cancels + 1, 2 if force else 1)
        node.cancel_reason = node.cancel_reason or reason
        self.changed.add(node)
        has_started = node.state in ON_HOST
        force = node.cancels > 1 or not has_started
        for legs in self._children[node.number].values():
            if force or not self._outlasts_cancel(legs):
                for leg in legs:
                    if force or not leg.cancel_requested:
                        self._cancel(leg, reason, force=force)
        if not has_started:
            self._end(node, JobState.CANCELLED)

    def _outlasts_cancel(self, legs: list[Node]) -> bool:
        """GitHub asks a job's `if` again. A job that still waits for its needs is asked later."""
        node = next((leg for leg in legs if not leg.state.is_final), None)
        if node is None or not node.key:
            return False
        if node.waits_for is Wait.NEEDS:
            return True
        try:
            return self._job(node).condition.flag(self._condition_scope(node))
        except TemplateError:
            return False

    # Changing nodes.

    def _index(self, node: Node) -> None:
        self.nodes[node.number] = node
        self._children[node.parent].setdefault(node.key, []).append(node)

    def _add(self, node: Node) -> Node:
        self._index(node)
        self.changed.add(node)
        return node

    def _add_jobs(self, call: Node) -> None:
        for job in self._jobs(call):
            node = Node(
                number=len(self.nodes),
                parent=call.number,
                key=job.key,
                name=self._prefix(call) + expansion.plain_name(job),
                file=call.callee,
                waits_for=Wait.NEEDS,
            )
            if isinstance(job, Call):
                node.is_call, node.callee = True, resolve_call(call.callee, job)
            self._add(node)

    def _wait(self, node: Node, wait: Wait, reason: str) -> None:
        if (node.waits_for, node.reason) != (wait, reason):
            node.waits_for, node.reason = wait, reason
            self.changed.add(node)

    def _fail(self, node: Node, reason: str) -> None:
        self._end(node, JobState.FAILED, reason, Cause.WORKFLOW)

    def _end(
        self, node: Node, state: JobState, reason: str | None = None, cause: Cause | None = None
    ) -> None:
        if state is JobState.CANCELLED:
            reason, cause = reason or node.cancel_reason, cause or Cause.CANCELLED
        if state is JobState.FAILED and node.continue_on_error:
            reason = f"allowed by 'continue-on-error': {reason or 'it failed'}"
        self._finished += 1
        node.state, node.reason, node.cause = state, reason, cause
        node.waits_for, node.holds_group, node.finish_order = None, False, self._finished
        self.changed.add(node)

    # Looking around.

    def _parent(self, node: Node) -> Node:
        return next(self._ancestors(node))

    def _ancestors(self, node: Node) -> Iterator[Node]:
        while node.parent is not None:
            node = self.nodes[node.parent]
            yield node

    def _prefix(self, call: Node) -> str:
        return "" if call.parent is None else f"{call.name} / "

    def _job(self, node: Node) -> Job | Call:
        return self.workflows[node.file].jobs[node.key]

    def _jobs(self, call: Node) -> list[Job | Call]:
        selection = self.context.jobs if call.parent is None else ()
        return needs.select_jobs(self.workflows[call.callee], selection)

    def _jobs_in_order(self, call: Node) -> list[Job | Call]:
        if call.callee not in self._ordered:
            self._ordered[call.callee] = needs.in_order(self._jobs(call))
        return self._ordered[call.callee]

    def _needs(self, node: Node) -> dict[str, list[Node]]:
        found = {key: self._children[node.parent][key] for key in self._job(node).needs}
        for key, (state, outputs) in self.context.needs.items() if node.parent == 0 else ():
            ended = Node(number=-1, parent=0, key=key, name=key, file=node.file, outputs=outputs)
            found[key] = [replace(ended, state=JobState(state))]
        return found

    def _workflow_contexts(self, call: Node) -> dict[str, Value]:
        return {"github": self.context.github, "vars": self.context.vars, "inputs": call.inputs}

    def _condition_scope(self, node: Node) -> Scope:
        is_cancelled = self._parent(node).cancel_requested
        functions = needs.status_functions(node, self._needs(node), is_cancelled)
        return Scope(self.contexts(node.number), functions)
