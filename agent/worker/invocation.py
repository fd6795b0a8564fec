"""What one run of a step is given, and what it gives back."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.protocol.errors import JobError
from agent.protocol.messages import Annotation
from agent.worker.containers import JobContainers
from agent.worker.debug.halts import Halts
from agent.worker.site import Site
from agent.workflow.expressions import Scope
from agent.workflow.model import Action, Composite
from agent.workflow.template import Template


@dataclass
class Effects:
    """Filled in as the step runs, and applied even if it then fails."""

    env: dict[str, str] = field(default_factory=dict)
    path: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    annotations: list[Annotation] = field(default_factory=list)
    summary: str = ""
    refusal: JobError | None = None  # a bad workflow command fails the step once it has ended

    def clear(self) -> None:
        vars(self).update(vars(Effects()))


@dataclass(frozen=True, kw_only=True)
class Invocation:
    site: Site
    containers: JobContainers
    halts: Halts
    scope: Scope
    env: Mapping[str, str]  # all that the step's processes get on top of the image's variables
    inputs: Mapping[str, str]  # by lower-case name, with the action's defaults
    state: dict[str, str]  # shared by an action's pre, main and post
    effects: Effects


Stage = Callable[[Invocation], Awaitable[None]]  # raises JobError to fail the step


class Hook(NamedTuple):
    condition: Template
    run: Stage


@dataclass(frozen=True, kw_only=True)
class Handler:
    """An action that is ready to run."""

    main: Stage | Composite
    pre: Hook | None = None
    post: Hook | None = None
    action: Action | None = None  # None for those that have no action.yml
    path: str = ""  # the action's folder in the job
