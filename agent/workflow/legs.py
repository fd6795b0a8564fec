"""Turns a job whose needs are done into its legs, and evaluates where and how each one runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent.workflow.expressions import Scope, Value
from agent.workflow.inputs import call_inputs
from agent.workflow.matrix import Narrowing, Values, expand_matrix, narrow
from agent.workflow.model import Call, Job, Workflow
from agent.workflow.node import Node
from agent.workflow.sections import (
    evaluate_concurrency,
    evaluate_image,
    evaluate_labels,
    evaluate_strategy,
)
from agent.workflow.template import Template, TemplateError

MAX_NAME_LENGTH = 100
NARROWED_AWAY = "no leg of its matrix has the values that were asked for"


class Variant(NamedTuple):
    """What sets one leg apart from the others."""

    matrix: Values | None
    strategy: Values
    label: str

    def within(self, scope: Scope) -> Scope:
        return Scope({**scope.contexts, "matrix": self.matrix, "strategy": self.strategy})


def variants(job: Job | Call, scope: Scope) -> list[Variant]:
    """One for each leg. As on GitHub, a job whose matrix leaves none runs once, without it."""
    strategy = evaluate_strategy(job.strategy, scope)
    legs = expand_matrix(strategy.matrix, scope) if strategy.matrix else []
    shapes: Sequence[tuple[Values | None, str]] = legs or [(None, "")]
    return [
        Variant(
            matrix,
            {
                "fail-fast": strategy.fail_fast,
                "job-index": index,
                "job-total": len(shapes),
                "max-parallel": strategy.max_parallel or len(shapes),
            },
            label,
        )
        for index, (matrix, label) in enumerate(shapes)
    ]


def wanted_variants(
    every: list[Variant], narrowing: Narrowing, job: Job | Call, siblings: Sequence[Job | Call]
) -> list[Variant]:
    """Those that `narrowing` asks for. They keep their `job-index`, which picks a shard of tests.

    A job that has none of them still runs whole if another needs it: a build for one Python often
    serves the tests of all.
    """
    wanted = [every[position] for position in narrow([leg.matrix for leg in every], narrowing)]
    if not wanted and any(job.key in other.needs for other in siblings):
        return every
    return wanted


def plain_name(job: Job | Call) -> str:
    """The name for as long as nothing can be evaluated."""
    return (
        _one_line(job.name.text(Scope({})) if job.name and job.name.is_literal else "") or job.key
    )


def leg_names(job: Job | Call, legs: Sequence[Variant], scope: Scope) -> list[str]:
    """A name with an expression stands as it is, provided that it tells the legs apart."""
    names = [plain_name(job)] * len(legs)
    if job.name and not job.name.is_literal:
        computed = [_one_line(job.name.text(leg.within(scope))) for leg in legs]
        if all(computed) and (len(legs) == 1 or len(set(computed)) > 1):
            return computed
        names = [name or job.key for name in computed]
    return [
        _one_line(f"{name} ({leg.label})") if leg.label else name
        for name, leg in zip(names, legs, strict=True)
    ]


def _one_line(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 3] + "..."


def configure(node: Node, job: Job | Call, scope: Scope, workflows: Mapping[str, Workflow]) -> None:
    """Fills in a leg from its job. Raises TemplateError."""
    if isinstance(job, Call):
        node.inputs = call_inputs(job, workflows[node.callee], scope)
    else:
        node.continue_on_error = bool(job.continue_on_error and job.continue_on_error.flag(scope))
        check_supported(job)
        node.labels = list(evaluate_labels(job.runs_on, scope))
        node.image = evaluate_image(job.container, scope)
        timeout = job.timeout_minutes
        if timeout and timeout.text(scope) and (minutes := timeout.number(scope)) > 0:
            node.timeout_minutes = minutes
    set_group(node, job.concurrency, scope)


def check_supported(job: Job) -> None:
    if job.unsupported:
        raise TemplateError(*job.unsupported[0])


def set_group(node: Node, concurrency: Template | None, scope: Scope) -> None:
    if found := evaluate_concurrency(concurrency, scope):
        node.group, node.cancel_in_progress = found.group.lower(), found.cancel_in_progress


def call_outputs(callee: Workflow, contexts: Mapping[str, Value]) -> dict[str, str]:
    outputs = callee.events["workflow_call"].outputs
    return {name: value.text(Scope(contexts)) for name, value in outputs.items()}
