"""A task that is ours, as it is stored from its fetch until the server has its result."""

import time
from collections.abc import Sequence

from pydantic import BaseModel, Field

from agent.forges.gitea.messages import Runner, Task
from agent.hub.store.database import Record
from agent.protocol.frames import Kind
from agent.protocol.states import JobState


class Turn(BaseModel):
    """A stretch of one job's log. The last turn has no end yet."""

    job: str
    stop: int | None = None


class Note(BaseModel):
    """A line of the hub's own."""

    kind: Kind = Kind.NOTE
    text: str
    at: float = Field(default_factory=time.time)
    is_last: bool = False


class Claim(BaseModel):
    runner: Runner
    task: Task
    run: int | None = None  # None before it is planned, and if it cannot be
    steps: int = 0
    outputs: list[str] = []  # the names that the job declares
    # What the server's log is made of, in order. An entry is stored before its rows are sent.
    journal: list[Turn | Note] = []
    said_to_wait: list[str] = []  # jobs

    @property
    def is_closed(self) -> bool:
        return any(isinstance(entry, Note) and entry.is_last for entry in self.journal[-1:])


def next_job(unsent: Sequence[Record], current: Record | None) -> Record | None:
    """Which of the jobs with `unsent` log to show now, if any.

    A call's jobs share one log. So that it can be read, each is shown to its end before the next,
    except that a halt, which waits for a person, neither waits its turn nor holds the others up.
    """
    halted = [job for job in unsent if job.state == JobState.HALTED]
    own = [job for job in unsent if current and job.id == current.id]
    is_busy = current and current.state == JobState.RUNNING
    return next(iter([*halted, *own, *(() if is_busy else unsent)]), None)
