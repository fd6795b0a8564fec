"""The graph of a workflow's jobs, and what a job learns from those that it needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from agent.protocol.errors import UsageError, did_you_mean
from agent.protocol.states import JobState
from agent.workflow.expressions import Value, to_text
from agent.workflow.expressions.values import find_key
from agent.workflow.model import Call, Job, Workflow
from agent.workflow.node import Node
from agent.workflow.problems import quoted
from agent.workflow.template import Condition

Legs = Sequence[Node]  # the nodes of one job

RESULTS = {
    JobState.SUCCEEDED: "success",
    JobState.FAILED: "failure",
    JobState.CANCELLED: "cancelled",
    JobState.SKIPPED: "skipped",
}
_ENDINGS = {
    JobState.FAILED: "failed",
    JobState.CANCELLED: "was cancelled",
    JobState.SKIPPED: "was skipped",
}


def select_jobs(workflow: Workflow, names: Collection[str] = ()) -> list[Job | Call]:
    """The named jobs and all that they need, in the file's order. No names means every job."""
    pending = [_job_key(workflow, name) for name in names] or list(workflow.jobs)
    chosen = set()
    while pending:
        if (key := pending.pop()) not in chosen:
            chosen.add(key)
            pending += workflow.jobs[key].needs
    return [job for key, job in workflow.jobs.items() if key in chosen]


def _job_key(workflow: Workflow, name: str) -> str:
    if key := find_key(workflow.jobs, name):
        return key
    hint = did_you_mean(name, workflow.jobs) or f" It has: {listing(list(workflow.jobs), 20)}."
    raise UsageError(f"{workflow.file} has no job {quoted(name)}.{hint}")


def in_order(jobs: Sequence[Job | Call]) -> list[Job | Call]:
    """Each job after those that it needs."""
    by_key = {job.key: job for job in jobs}
    sorter = TopologicalSorter[str](dict.fromkeys(by_key, ()))
    for job in jobs:
        sorter.add(job.key, *job.needs)
    return [by_key[key] for key in sorter.static_order()]


def outcome(legs: Legs) -> JobState:
    """How finished nodes count together. A failure under `continue-on-error` is a success."""
    if any(leg.has_failed for leg in legs):
        return JobState.FAILED
    states = {leg.state for leg in legs}
    if JobState.CANCELLED in states:
        return JobState.CANCELLED
    return JobState.SKIPPED if states == {JobState.SKIPPED} else JobState.SUCCEEDED


def job_context(legs: Legs) -> Value:
    """`needs.JOB` and `jobs.JOB`. Of each output, the last leg to give it a value decides;
    among calls, the last that succeeded."""
    outputs: dict[str, Value] = {}
    for leg in sorted(legs, key=lambda leg: (leg.is_call and not leg.has_failed, leg.finish_order)):
        outputs.update((name, value) for name, value in leg.outputs.items() if value)
    return {"result": RESULTS[outcome(legs)], "outputs": outputs}


class Ancestry(NamedTuple):
    """The state of all that a job needs, directly or not."""

    obstacle: str | None  # such as "'build' failed"
    has_failure: bool


def ancestry(needs: Mapping[str, Legs]) -> Ancestry:
    """Each node keeps its own ancestry, so that the direct needs tell the whole story."""
    found = []
    for key, legs in needs.items():
        state, inherited = outcome(legs), legs[0].obstacle
        own = ending(key, state) if state in _ENDINGS else None
        obstacle = own if state is JobState.FAILED else inherited or own
        found.append(Ancestry(obstacle, state is JobState.FAILED or legs[0].after_failure))
    worst_first = sorted(found, key=lambda need: (not need.has_failure, not need.obstacle))
    return worst_first[0] if found else Ancestry(None, False)


def status_functions(
    node: Node, needs: Mapping[str, Legs], is_cancelled: bool
) -> dict[str, Callable[..., Value]]:
    """For a job's `if`. With arguments, `success` and `failure` ask about those jobs alone."""

    def state_of(name: Value) -> JobState | None:
        key = find_key(needs, to_text(name))
        return outcome(needs[key]) if key else None

    def success(*names: Value) -> bool:
        if names:
            return not is_cancelled and {*map(state_of, names)} == {JobState.SUCCEEDED}
        return not is_cancelled and node.obstacle is None

    def failure(*names: Value) -> bool:
        has_failure = JobState.FAILED in map(state_of, names) if names else node.after_failure
        return has_failure and not is_cancelled

    return {
        "always": lambda: True,
        "cancelled": lambda: is_cancelled,
        "failure": failure,
        "success": success,
    }


def skip_reason(job: Job | Call, obstacle: str | None) -> str:
    condition = job.condition
    checks_status = isinstance(condition, Condition) and condition.checks_status
    if obstacle and not checks_status:
        return f"it needs every job before it to succeed, and {obstacle}"
    return f"its condition is false: {' '.join(condition.source.split())}"


def ending(name: str, state: JobState) -> str:
    return f"'{name}' {_ENDINGS[state]}"


def listing(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
