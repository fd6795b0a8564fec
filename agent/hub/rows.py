"""Finding a run, a job or an attempt by the name that a caller gave."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple, Self

from sqlalchemy import ColumnElement, bindparam, select, update

from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs
from agent.protocol.http import RefusedError
from agent.protocol.messages import HaltWhen, Message, RunnerJob
from agent.protocol.origins import Origin
from agent.protocol.states import ON_HOST

_JOB = select(jobs).where(jobs.c.id == bindparam("job"))
_LOCKED_JOB = _JOB.with_for_update()
_UPDATE_JOB = update(jobs).where(jobs.c.id == bindparam("job"))


class RunOptions(Message):
    """A run's `options` column."""

    halt: Sequence[HaltWhen] = ()
    debug: bool = False
    is_command: bool = False
    operator_of: str | None = None
    has_groups: bool = False
    priority: int = 0
    reruns: int = 0
    origin: Origin | None = None  # of a run that a forge sent
    runner: RunnerJob | None = None
    max_grace_seconds: float = 3600


class Target(NamedTuple):
    """A job, such as 7.2, or a whole run, such as 7, which is its node 0."""

    run: int
    number: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?", text)):
            raise RefusedError(
                HTTPStatus.NOT_FOUND,
                f"'{text}' is not an id. A run is like 7 and a job like 7.1; see `agent jobs`.",
            )
        return cls(int(match[1]), int(match[2] or 0))

    @property
    def id(self) -> str:
        return f"{self.run}.{self.number}"

    @property
    def rows(self) -> ColumnElement[bool]:
        return jobs.c.id == self.id if self.number else jobs.c.run == self.run

    def missing(self) -> RefusedError:
        what = f"job {self.id}" if self.number else f"run {self.run}"
        return RefusedError(HTTPStatus.NOT_FOUND, f"There is no {what}; see `agent jobs`.")


class Attempt(NamedTuple):
    job: Target
    number: int
    host: str | None  # the caller, if its credential is for one host

    @classmethod
    def parse(cls, ticket: str, host: str | None) -> Self:
        job, _, number = ticket.partition("-")
        return cls(
            Target.parse(job), int(number) if re.fullmatch("[0-9]{1,9}", number) else 0, host
        )

    @property
    def run(self) -> int:
        return self.job.run


def find_job(tx: Transaction, target: Target, *, lock: bool = False) -> Record:
    if (job := tx.execute(_LOCKED_JOB if lock else _JOB, {"job": target.id}).first()) is None:
        raise target.missing()
    return job


def update_job(tx: Transaction, id: str, **values: object) -> None:
    tx.execute(_UPDATE_JOB, values | {"job": id})


def current_attempt(tx: Transaction, attempt: Attempt, *, lock: bool = True) -> Record:
    """The job's row. This is the fence: whatever an attempt writes passes through here."""
    job = find_job(tx, attempt.job, lock=lock)
    if attempt.host not in (None, job.host):
        raise RefusedError(HTTPStatus.FORBIDDEN, f"Job {job.id} is not this host's.")
    if job.attempt != attempt.number or job.state not in ON_HOST:
        raise RefusedError(HTTPStatus.CONFLICT, f"That attempt at job {job.id} is over.")
    return job
