"""What the hub stores of a run, and from which the planner picks it up again."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agent.protocol.states import Cause, JobState

DEFAULT_TIMEOUT_MINUTES = 360.0
MAX_JOBS = 10_000  # in one run, with calls and matrices expanded


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What is fixed when a run is submitted."""

    file: str  # the reference of its workflow
    github: dict[str, Any] = field(default_factory=dict)
    vars: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    jobs: list[str] = field(default_factory=list)  # only these and what they need; empty for all
    matrix: dict[str, list[str]] = field(default_factory=dict)  # only legs with these values
    # The state and outputs of jobs that a forge has run apart, and that the workflow's job needs.
    needs: dict[str, tuple[JobState, dict[str, str]]] = field(default_factory=dict)


class Wait(StrEnum):
    """What a blocked node waits for, in the order in which it does."""

    NEEDS = "needs"
    SLOT = "slot"  # under `max-parallel`
    GROUP = "group"  # until the hub admits it to its concurrency group


@dataclass(kw_only=True, eq=False)
class Node:
    """A job, one leg of a job, or a call: a workflow that runs, with its jobs as children.

    The run itself is the call numbered 0. A call is RUNNING while its jobs are under way, but it
    is never queued and never on a host.
    """

    number: int
    parent: int | None
    key: str  # the job's; empty for a call that no job makes, such as the run itself
    name: str
    file: str  # the reference of the workflow that has the job
    is_call: bool = False

    state: JobState = JobState.BLOCKED
    waits_for: Wait | None = None
    reason: str | None = None
    cause: Cause | None = None
    cancels: int = 0  # a second request also stops what runs after a cancel
    cancel_reason: str | None = None
    finish_order: int = 0  # of two legs that set one output, the later wins
    outputs: dict[str, str] = field(default_factory=dict)

    # Known once its needs are done.
    obstacle: str | None = None  # why `success()` is false
    after_failure: bool = False  # `failure()`
    matrix: dict[str, Any] | None = None
    strategy: dict[str, Any] = field(default_factory=dict)
    group: str | None = None  # in lower case, as groups ignore case
    cancel_in_progress: bool = False
    holds_group: bool = False

    # Of a call.
    callee: str = ""  # the reference of the workflow that it runs
    inputs: dict[str, Any] = field(default_factory=dict)

    # Of a job that runs steps.
    labels: list[str] = field(default_factory=list)
    image: str | None = None
    timeout_minutes: float = DEFAULT_TIMEOUT_MINUTES
    continue_on_error: bool = False

    @property
    def awaits_group(self) -> bool:
        return self.waits_for is Wait.GROUP

    @property
    def cancel_requested(self) -> bool:
        return self.cancels > 0

    @property
    def has_failed(self) -> bool:
        """Whether it failed in a way that counts against the jobs around it."""
        return self.state is JobState.FAILED and not self.continue_on_error
