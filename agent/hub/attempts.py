"""An attempt at a job, from the hub's side: ordered, begun, and finished or lost."""

from http import HTTPStatus

from sqlalchemy import select, update

from agent.hub import hosts
from agent.hub.planning import Planner, lock_run
from agent.hub.rows import Attempt, Target, current_attempt
from agent.hub.store.database import Transaction
from agent.hub.store.schema import jobs, runs
from agent.hub.vault import Vault
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Cancel, Finish, Orders, Poll, Result, ticket
from agent.protocol.states import ON_HOST, Cause, JobState

_SUPERSEDED = Cancel(count=2, reason="the hub no longer counts on this attempt")


def orders(tx: Transaction, planner: Planner, vault: Vault, host: str, poll: Poll) -> Orders:
    """What would bring the host's attempts in line with the hub's."""
    rows = tx.execute(select(jobs).where(jobs.c.host == host, jobs.c.state.in_(ON_HOST)))
    ours = {ticket(job.id, job.attempt): job for job in rows}
    start = []
    cancel = {t: _SUPERSEDED for t, seen in poll.attempts.items() if t not in ours and seen < 2}
    for name, job in ours.items():
        target = Target(job.run, job.number)
        if name in poll.attempts:
            if job.cancels > poll.attempts[name]:
                cancel[name] = Cancel(count=job.cancels, reason=job.cancel_reason)
        elif job.cancels:
            stopped = Result(
                state=JobState.CANCELLED, cause=Cause.CANCELLED, reason=job.cancel_reason
            )
            planner.finish(tx, target, stopped)
        elif job.begun or job.log_size > job.log_start:
            planner.finish(tx, target, Result.failure(Cause.HOST_LOST, f"{host} lost track of it"))
        else:
            try:
                start.append(planner.assignment(tx, job, vault))
            except UsageError as error:
                planner.finish(tx, target, Result.failure(Cause.WORKFLOW, str(error)))
    return Orders(start=start, cancel=cancel)


def begin(tx: Transaction, attempt: Attempt) -> None:
    job = current_attempt(tx, attempt)
    tx.execute(update(jobs).where(jobs.c.id == job.id).values(begun=True))


def finish(tx: Transaction, planner: Planner, attempt: Attempt, report: Finish) -> None:
    lock_run(tx, attempt.run)
    job = current_attempt(tx, attempt)
    planner.finish(tx, attempt.job, report.result)
    hosts.report(tx, job.host, report.status)


def snapshot_of(tx: Transaction, attempt: Attempt) -> str:
    current_attempt(tx, attempt, lock=False)
    options = tx.execute(select(runs.c.options).where(runs.c.id == attempt.run)).scalar_one()
    if not options["snapshot"]:
        raise RefusedError(HTTPStatus.NOT_FOUND, "The run has no snapshot of a working tree.")
    return f"snapshots/{options['snapshot']}"
