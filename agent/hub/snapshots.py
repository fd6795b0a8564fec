"""Whether a run needs a snapshot of its submitter's working tree, and what must be in it."""

from collections.abc import Iterable
from typing import Any

from agent.workflow.expressions import to_text
from agent.workflow.model import Job, LocalAction, RemoteAction, UsesStep, Workflow
from agent.workflow.template import MappingTemplate


def snapshot_wanted(workflows: Iterable[Workflow], repository: str) -> dict[str, Any] | None:
    """Enough for every checkout of `repository` in the run. An expression may ask for anything."""
    steps = [
        step
        for workflow in workflows
        for job in workflow.jobs.values()
        if isinstance(job, Job)
        for step in job.steps
        if isinstance(step, UsesStep)
    ]
    checkouts = [step for step in steps if _checks_out(step, repository)]
    if not checkouts and not any(map(_may_hold_a_checkout, steps)):
        return None
    depths = [1, *map(_depth, checkouts)]
    return {
        "depth": min(depths) and max(depths),
        "submodules": any(_input(step, "submodules") not in ("", "false") for step in checkouts),
    }


def _checks_out(step: UsesStep, repository: str) -> bool:
    is_checkout = str(step.uses).lower().startswith("actions/checkout@")
    return is_checkout and _input(step, "repository") in ("", None, repository.lower())


def _may_hold_a_checkout(step: UsesStep) -> bool:
    """Any action may be a composite one, but none of GitHub's own checks out."""
    if isinstance(step.uses, RemoteAction):
        return not step.uses.repository.lower().startswith("actions/")
    return isinstance(step.uses, LocalAction)


def _depth(step: UsesStep) -> int:
    depth = _input(step, "fetch-depth")
    if depth is None or _input(step, "fetch-tags") not in ("", "false"):
        return 0  # only all of history comes with its tags
    return int(depth) if depth.isdecimal() and len(depth) < 10 else 0 if depth else 1


def _input(step: UsesStep, name: str) -> str | None:
    """In lower case. Empty if it is not given, and None if it is not known before the job runs."""
    if not isinstance(step.inputs, MappingTemplate):
        return None if step.inputs else ""
    for key, value in step.inputs.pairs:
        if not key.is_literal:
            return None
        if key.source.lower() == name:
            return to_text(value.literal).strip().lower() if value.is_literal else None
    return ""
