"""What clients, hubs, daemons and workers say to each other.

The two sides can be of different versions, since a worker outlives an upgrade. So unknown fields
are ignored, and a field that is added needs a default.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from agent.protocol.callers import Role
from agent.protocol.devices import Inventory, Passthrough
from agent.protocol.grants import Grants
from agent.protocol.origins import REPOSITORY_PATTERN, Origin
from agent.protocol.states import Cause, DeviceState, JobState

HaltWhen = Literal["start", "failure"]
Action = Literal["halt", "continue", "retry", "extend", "cancel"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


# From a client to the hub


class Command(Message):
    """What `agent exec` runs."""

    argv: list[str] = Field(min_length=1)
    labels: list[str] = []
    image: str | None = None


class RunRequest(Message):
    """A workflow (`file`, which is a key of `files`) or a command."""

    file: str = ""
    files: dict[str, str] = {}
    command: Command | None = None
    checkout: dict[str, Any]
    snapshot: Name | None = None
    event: str | None = None
    payload: dict[str, Any] | None = None
    inputs: dict[str, str] = {}
    secrets: dict[str, str] = Field({}, repr=False)
    vars: dict[str, str] = {}
    jobs: list[str] = []
    matrix: dict[str, list[str]] = {}
    halt: list[HaltWhen] = []
    debug: bool = False
    dry_run: bool = False
    priority: int = Field(0, ge=-100, le=100)
    reruns: int = Field(0, ge=0, le=10)


class Follow(Message):
    offsets: dict[str, int] = {}  # how much of each job's log the client has
    follow: bool = False


class SessionRequest(Message):
    """An `action`; or else a process, which without `argv` is a shell."""

    action: Action | None = None
    minutes: float | None = Field(None, gt=0, lt=1e6)  # to extend by
    purpose: Literal["shell", "command", "copy", "forward", "control"] = "control"
    argv: list[str] | None = None
    size: tuple[int, int] | None = None  # rows and columns, for a terminal
    term: str = "xterm"
    if_halted: bool = False


class TokenRequest(Message):
    name: Annotated[str, Field(pattern=r"^[\w@.-]{0,100}$")] = ""
    role: Role
    seconds: float | None = Field(default=None, gt=0, lt=1e10)
    uses: int = Field(default=1, ge=1, le=100_000)  # of a join token
    repositories: list[Annotated[str, Field(pattern=f"^{REPOSITORY_PATTERN}$")]] = []


class Join(Message):
    name: Name


class DeviceChange(Message):
    device: str
    quarantine: str | None = None  # the reason; None releases


class Drain(Message):
    host: str | None = None  # by default, the caller's own
    reason: str | None = Field(default=None, min_length=1, max_length=500)  # None undrains


# From a daemon to the hub


class Phase(StrEnum):
    """Where a running job is, as its worker sees it."""

    WORKING = "working"
    FETCHING = "fetching"  # downloading, so its devices can serve another job
    READY = "ready"  # waiting for its lease
    HALTED = "halted"


class Progress(Message):
    phase: Phase = Phase.WORKING
    detail: str = ""  # for people
    until: float | None = None  # when a halt ends by itself
    repository: str | None = None  # said once, when a runner has learnt whose job it has


class DeviceStatus(Message):
    state: DeviceState
    job: str | None = None
    reason: str | None = None


class HostStatus(Message):
    """The whole truth each time, so that a lost or repeated report does no harm."""

    sequence: int = 0  # reports can overtake each other
    devices: dict[str, DeviceStatus] = {}
    attempts: dict[str, Progress] = {}  # by ticket
    refusing: str | None = None  # why it takes no jobs


class Registration(Message):
    name: str
    version: str
    labels: list[str]
    inventory: Inventory
    max_jobs: int
    default_image: str
    guarded: bool  # other people's jobs may run here: link-local is blocked, or that is waived
    status: HostStatus


class Poll(Message):
    attempts: dict[str, int]  # each ticket that the host has, and the cancels it has seen for it


class Annotation(Message):
    level: Literal["notice", "warning", "error"]
    message: str
    title: str | None = None
    file: str | None = None
    line: str | None = None


class Result(Message):
    state: Literal[JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED]
    cause: Cause | None = None
    reason: str | None = None
    exit_status: int | None = None  # of the step that failed
    outputs: dict[str, str] = {}
    annotations: list[Annotation] = []
    summary: str = ""
    peak_memory_bytes: int | None = None
    seconds: dict[str, float] = {}  # spent in each of pull, start, steps, halt and cleanup
    touched_by: list[str] = []  # who connected to it, or retried a step

    @classmethod
    def failure(cls, cause: Cause, reason: str) -> Self:
        return cls(state=JobState.FAILED, cause=cause, reason=reason)


class Finish(Message):
    result: Result
    status: HostStatus  # so that the devices are free by the time anyone hears of the result


# From the hub to a daemon


class Welcome(Message):
    """The answer to a registration."""

    images: list[str] = []  # of the profiles that the host could serve


class Resources(Message):
    """What a job's labels and profile come to."""

    profile: str | None = None
    devices: list[str] = []  # device requests
    image: str | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    grants: Grants = Grants()


class RunnerJob(Message):
    """In place of a workflow: GitHub's own runner takes one job. `runner.py` has the exchange."""

    scale_set: str


class Assignment(Message):
    """One attempt at a job. The workflow travels as text, which every version can read."""

    job: str
    attempt: int
    run: str
    name: str
    file: str = ""
    source: str = ""
    key: str = ""
    runner: RunnerJob | None = None
    origin: Origin | None = None  # if a forge sent it
    contexts: dict[str, Any]
    secrets: dict[str, str] = Field(default={}, repr=False)
    resources: Resources
    timeout_minutes: float
    max_grace_seconds: float = 3600  # after each of INT and TERM, whatever the host would give
    queued_seconds: float = 0
    log_start: int = 0  # the size of the job's log before this attempt
    snapshot: str | None = None
    halt: list[HaltWhen] = []
    debug: bool = False
    is_command: bool = False  # from `agent exec`: its output holds no workflow commands
    from_operator: bool = False  # submitted by the host's own user, so it needs no guard

    @property
    def ticket(self) -> str:
        return ticket(self.job, self.attempt)

    def home(self, base_url: str) -> str:
        """The server of the job's repository, and the only one that may see its token."""
        server = self.contexts["github"].get("server_url") if self.origin else None
        return str(server or base_url).rstrip("/")


def ticket(job: str, attempt: int) -> str:
    """Names one attempt at a job. The hub refuses what is sent under an earlier one."""
    return f"{job}-{attempt}"


class Cancel(Message):
    count: int  # a second request also stops the steps that run after a cancel
    reason: str
    cause: Cause = Cause.CANCELLED


class Session(Message):
    id: str
    user: str
    request: SessionRequest


class Orders(Message):
    start: list[Assignment] = []
    cancel: dict[str, Cancel] = {}  # by ticket
    sessions: list[tuple[str, Session]] = []  # each with its ticket


# From a daemon to a worker


class Lease(Message):
    devices: list[str]
    passthrough: Passthrough


class Instruction(Message):
    assignment: Assignment | None = None
    lease: Lease | None = None
    cancel: Cancel | None = None
    session: Session | None = None
