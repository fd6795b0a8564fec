"""How workflows refer to each other.

A *reference* names a workflow for a whole run: its path in the run's repository, or
`owner/repository/path@ref`.
"""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from agent.workflow.lint import MAX_CALL_DEPTH, check_call
from agent.workflow.model import Call, Problem, RemoteAction, Workflow
from agent.workflow.node import MAX_JOBS
from agent.workflow.problems import WorkflowError, quoted

MAX_CALLED_WORKFLOWS = 50  # different files

_REMOTE = re.compile(r"([^/]+/[^/]+)/(.+?\.ya?ml)@(.+)")


def remote_workflow(reference: str) -> RemoteAction | None:
    """Where to fetch a workflow from; None if it is in the run's repository."""
    match = _REMOTE.fullmatch(reference)
    return RemoteAction(*match.groups()) if match else None


def resolve_call(caller: str, call: Call) -> str:
    """The reference of the workflow that `call`, a job of the workflow `caller`, runs."""
    path = posixpath.normpath(call.uses.path)
    if path.startswith("../"):
        problem = f"{quoted(str(call.uses))} is outside the repository."
        raise WorkflowError([Problem(call.uses_place, problem)])
    origin = call.uses if isinstance(call.uses, RemoteAction) else remote_workflow(caller)
    return str(origin._replace(path=path)) if origin else path


def called_by(reference: str, workflow: Workflow) -> list[str]:
    """The workflows that this one calls directly, each once."""
    return list(dict.fromkeys(resolve_call(reference, call) for call in _calls(workflow)))


def check_calls(root: str, workflows: Mapping[str, Workflow]) -> None:
    """Raises WorkflowError for a cycle, a missing callee, a bad call, or a run past the limits."""
    _measure([root], workflows, {})


class _Extent(NamedTuple):
    depth: int
    jobs: int


def _measure(
    chain: list[str], workflows: Mapping[str, Workflow], measured: dict[str, _Extent]
) -> _Extent:
    """Checks the last workflow of a chain of calls. Each is visited once, however often called."""
    workflow = workflows[chain[-1]]
    depth, jobs = 1, len(workflow.jobs)
    for call in _calls(workflow):
        callee = resolve_call(chain[-1], call)
        if callee in chain:
            raise _refusal(call, f"Workflows call each other: {' -> '.join([*chain, callee])}.")
        if callee not in measured and len(measured) + len(chain) > MAX_CALLED_WORKFLOWS:
            raise _refusal(call, f"The run calls over {MAX_CALLED_WORKFLOWS} different workflows.")
        if callee not in workflows:
            raise _refusal(call, f"The called workflow {quoted(callee)} was not found.")
        if problems := check_call(call, workflows[callee]):
            raise WorkflowError(problems)
        below = measured.get(callee) or _measure([*chain, callee], workflows, measured)
        if len(chain) + below.depth > MAX_CALL_DEPTH:
            raise _refusal(call, f"Calls are nested over {MAX_CALL_DEPTH} workflows deep.")
        depth, jobs = max(depth, 1 + below.depth), jobs + below.jobs
        if jobs > MAX_JOBS:
            raise _refusal(call, f"With its calls, the run has over {MAX_JOBS:,} jobs.")
    measured[chain[-1]] = _Extent(depth, jobs)
    return measured[chain[-1]]


def _calls(workflow: Workflow) -> list[Call]:
    return [job for job in workflow.jobs.values() if isinstance(job, Call)]


def _refusal(call: Call, message: str) -> WorkflowError:
    return WorkflowError([Problem(call.uses_place, message)])
