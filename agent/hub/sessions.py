"""Who may open a session with a job, and the record of each that did."""

import time
from http import HTTPStatus
from typing import Any

import structlog
from sqlalchemy import bindparam, insert, select, update

from agent.hub import signals
from agent.hub.planning import check_owner
from agent.hub.rows import Attempt, Target, current_attempt, find_job
from agent.hub.store.database import Transaction
from agent.hub.store.schema import jobs, runs, sessions
from agent.protocol.callers import Caller
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Session, SessionRequest, ticket
from agent.protocol.states import ON_HOST

log = structlog.get_logger()

ANSWER_SECONDS = 20

_PENDING = select(sessions).where(sessions.c.pending_on == bindparam("host"))


def request(
    tx: Transaction, id: str, target: Target, caller: Caller, asked: SessionRequest
) -> None:
    """Record a session, and have the job's host dial in for it."""
    job = find_job(tx, target if target.number else _only_job(tx, target))
    check_owner(tx.execute(select(runs).where(runs.c.id == job.run)).one(), caller, "connect to")
    if job.state not in ON_HOST or job.host is None:
        raise UsageError(f"Job {job.id} is {job.state}, and has no container to connect to.")
    row = {
        "id": id,
        "job": job.id,
        "ticket": ticket(job.id, job.attempt),
        "pending_on": job.host,
        "user": caller.name,
        "purpose": asked.action or asked.purpose,
        "request": asked.model_dump(mode="json"),
        "at": time.time(),
    }
    tx.execute(insert(sessions), row)
    tx.signal(signals.of_host(job.host))
    log.info("session_requested", job=job.id, user=caller.name, purpose=row["purpose"])


def _only_job(tx: Transaction, run: Target) -> Target:
    """A run's id will do where it can mean only one job."""
    find_job(tx, run)
    running = jobs.c.run == run.run, jobs.c.state.in_(ON_HOST), jobs.c.host.is_not(None)
    found = tx.execute(select(jobs.c.id).where(*running).order_by(jobs.c.number)).scalars().all()
    if len(found) != 1:
        raise UsageError(f"Name one job. Run {run.run} has {', '.join(found) or 'none'} running.")
    return Target.parse(found[0])


def take_pending(tx: Transaction, host: str) -> list[tuple[str, Session]]:
    """Each is ordered once, and its command line, which may hold anything, is not kept."""
    rows = tx.execute(_PENDING, {"host": host}).all()
    if rows:
        taken = update(sessions).where(sessions.c.id.in_([row.id for row in rows]))
        tx.execute(taken.values(pending_on=None, request=None))
    return [
        (row.ticket, Session(id=row.id, user=row.user, request=row.request))
        for row in rows
        if row.at > time.time() - ANSWER_SECONDS
    ]


def check(tx: Transaction, id: str, attempt: Attempt) -> None:
    job = current_attempt(tx, attempt, lock=False)
    if tx.execute(select(sessions.c.job).where(sessions.c.id == id)).scalar() != job.id:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"Job {job.id} has no such session.")


def history(tx: Transaction, target: Target) -> list[dict[str, Any]]:
    find_job(tx, target)
    query = select(*sessions.c["job", "user", "purpose", "at"]).join(jobs).where(target.rows)
    return [row._asdict() for row in tx.execute(query.order_by(sessions.c.at))]
