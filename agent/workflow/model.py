"""Workflows and actions as typed, immutable values that remember their place.

A field that may hold an expression is a `Template`, or None where the file leaves it out. A
section that may be one whole expression (`runs-on`, `container`, `services`, `concurrency`,
`strategy`) is one `Template`, which `agent.workflow.sections` evaluates to a typed value.

Names keep the spelling of the file. They are unique ignoring case, and are looked up that way.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from agent.workflow.template import Place, Template

InputType = Literal["string", "boolean", "number", "choice", "environment"]


class Problem(NamedTuple):
    """An error or a warning about one place in a file."""

    place: Place
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class Input(NamedTuple):
    """An input of `workflow_dispatch` or `workflow_call`."""

    place: Place
    name: str
    type: InputType
    required: bool
    default: Template | None
    options: tuple[str, ...]  # of a choice
    description: str


class Secret(NamedTuple):
    """A secret that `workflow_call` declares."""

    place: Place
    name: str
    required: bool


class Event(NamedTuple):
    place: Place
    name: str
    filters: Mapping[str, tuple[str, ...]]  # types, branches, paths-ignore, cron, ...
    inputs: Mapping[str, Input]
    secrets: Mapping[str, Secret]
    outputs: Mapping[str, Template]


class Defaults(NamedTuple):
    """`defaults.run`."""

    shell: Template | None = None
    working_directory: Template | None = None


class LocalAction(NamedTuple):
    path: str  # as written: "./" is the workspace, and "$/" is not supported

    def __str__(self) -> str:
        return self.path


class RemoteAction(NamedTuple):
    repository: str  # owner/name
    path: str  # empty for the repository's root
    ref: str

    def __str__(self) -> str:
        return f"{self.repository}/{self.path}".rstrip("/") + f"@{self.ref}"


class DockerImage(NamedTuple):
    image: str  # without "docker://"

    def __str__(self) -> str:
        return f"docker://{self.image}"


Uses = LocalAction | RemoteAction | DockerImage


class RunStep(NamedTuple):
    place: Place
    id: str  # a generated one starts with "__", and stays out of the `steps` context
    name: Template | None
    condition: Template
    env: Template | None
    continue_on_error: Template | None
    timeout_minutes: Template | None
    run: Template
    shell: Template | None
    working_directory: Template | None


class UsesStep(NamedTuple):
    place: Place
    id: str
    name: Template | None
    condition: Template
    env: Template | None
    continue_on_error: Template | None
    timeout_minutes: Template | None
    uses: Uses
    inputs: Template | None  # `with`


Step = RunStep | UsesStep


class Job(NamedTuple):
    """A job that runs steps."""

    place: Place
    key: str
    name: Template | None
    needs: tuple[str, ...]  # keys of `Workflow.jobs`, spelled as they are there
    condition: Template
    strategy: Template | None
    concurrency: Template | None
    runs_on: Template
    container: Template | None
    services: Template | None
    env: Template | None
    defaults: Defaults
    outputs: Mapping[str, Template]
    timeout_minutes: Template | None
    continue_on_error: Template | None
    steps: tuple[Step, ...]
    unsupported: tuple[Problem, ...]  # valid, but beyond us: the job must fail with these


class Call(NamedTuple):
    """A job that calls a reusable workflow."""

    place: Place
    key: str
    name: Template | None
    needs: tuple[str, ...]
    condition: Template
    strategy: Template | None
    concurrency: Template | None
    uses: LocalAction | RemoteAction  # the path is that of the workflow file
    uses_place: Place
    inputs: Mapping[str, Template]  # `with`
    secrets: Mapping[str, Template]
    inherits_secrets: bool


class Workflow(NamedTuple):
    file: str
    name: str | None
    run_name: Template | None
    events: Mapping[str, Event]  # in the file's order
    env: Template | None
    defaults: Defaults
    concurrency: Template | None
    jobs: Mapping[str, Job | Call]  # in the file's order
    warnings: tuple[Problem, ...]  # what is valid, but beyond us


class ActionInput(NamedTuple):
    place: Place
    name: str
    default: Template | None
    required: bool
    deprecation: str | None


class Composite(NamedTuple):
    steps: tuple[Step, ...]


class JavaScript(NamedTuple):
    node: int  # the major version
    main: str
    pre: str | None
    pre_if: Template
    post: str | None
    post_if: Template


class Docker(NamedTuple):
    image: DockerImage | str  # a string is the path of a Dockerfile in the action's folder
    entrypoint: str | None
    args: Template | None
    env: Template | None
    pre_entrypoint: str | None
    pre_if: Template
    post_entrypoint: str | None
    post_if: Template


class Action(NamedTuple):
    file: str
    name: str | None
    inputs: Mapping[str, ActionInput]
    outputs: Mapping[str, Template]  # those with a `value`, which a composite action evaluates
    runs: Composite | JavaScript | Docker
    warnings: tuple[Problem, ...]
