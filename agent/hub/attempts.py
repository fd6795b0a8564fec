"""An attempt at a job, from the hub's side: ordered, begun, and ended or tried again."""

from collections.abc import Collection, Sequence
from http import HTTPStatus

import structlog
from sqlalchemy import bindparam, select, update

from agent.hub import hosts, logs, sessions, signals
from agent.hub.matching import Fit, Wants, fit
from agent.hub.planning import Planner
from agent.hub.plans import lock_run
from agent.hub.rows import Attempt, RunOptions, Target, current_attempt, find_job, update_job
from agent.hub.store import schema
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs, runs
from agent.hub.vault import Vault
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Cancel, Finish, Orders, Poll, Registration, Result, ticket
from agent.protocol.states import INFRASTRUCTURE, ON_HOST, Cause, JobState

log = structlog.get_logger()

MAX_FALSE_STARTS = 5  # attempts that ended before any step began
# These would most likely happen again on the same host.
_HOST_BOUND = (Cause.IMAGE_PULL, Cause.DISK)
_SUPERSEDED = Cancel(count=2, reason="the hub no longer counts on this attempt")
_ON_HOST = (
    select(jobs)
    .where(jobs.c.host == bindparam("host"), jobs.c.state.in_(ON_HOST))
    .order_by(jobs.c.rank, jobs.c.run, jobs.c.number)
)


def on_host(tx: Transaction, host: str) -> Sequence[Record]:
    return tx.execute(_ON_HOST, {"host": host}).all()


def orders(tx: Transaction, planner: Planner, vault: Vault, host: str, poll: Poll) -> Orders:
    """What would bring the host's attempts in line with the hub's."""
    ours = {ticket(job.id, job.attempt): job for job in on_host(tx, host)}
    start = []
    cancel = {t: _SUPERSEDED for t, seen in poll.attempts.items() if t not in ours and seen < 2}
    for name, job in ours.items():
        if name in poll.attempts:
            if job.cancels > poll.attempts[name]:
                cancel[name] = Cancel(count=job.cancels, reason=job.cancel_reason)
        elif job.cancels or job.begun or job.log_size > job.log_start:
            if name not in _acknowledged(tx, host):  # or else the poll is older than the attempt
                lost = Result.failure(Cause.HOST_LOST, f"{host} has lost track of it")
                end(tx, planner, job, lost)
        else:
            try:
                start.append(planner.assignment(tx, job, vault))
            except UsageError as error:
                end(tx, planner, job, Result.failure(Cause.WORKFLOW, str(error)))
    return Orders(start=start, cancel=cancel, sessions=sessions.take_pending(tx, host))


def _acknowledged(tx: Transaction, host: str) -> Collection[str]:
    return set(hosts.find_host(tx, host).status["attempts"])


def begin(tx: Transaction, attempt: Attempt) -> None:
    job = current_attempt(tx, attempt)
    update_job(tx, job.id, begun=True)


def finish(tx: Transaction, planner: Planner, attempt: Attempt, report: Finish) -> None:
    job = current_attempt(tx, attempt, lock=False)
    hosts.lock_host(tx, job.host)
    end(tx, planner, job, report.result)
    hosts.store_status(tx, job.host, report.status)


def host_left(tx: Transaction, planner: Planner, host: str, last_poll: float) -> None:
    """What it was given but has not acknowledged goes to another host at once."""
    tx.lock("dispatch")  # so that no job is on its way there
    if not hosts.is_last_poll(tx, host, last_poll):
        return
    acknowledged = _acknowledged(tx, host)
    for job in on_host(tx, host):
        if ticket(job.id, job.attempt) not in acknowledged:
            result = Result.failure(Cause.HOST_LOST, f"{host} went offline")
            end(tx, planner, job, result, unless_begun=True)
    hosts.go_offline(tx, host, last_poll)


def end(
    tx: Transaction, planner: Planner, seen: Record, result: Result, *, unless_begun: bool = False
) -> None:
    """End the attempt that the row `seen` shows, and with it the job, unless that is retried."""
    run, target = lock_run(tx, seen.run), Target(seen.run, seen.number)
    job = find_job(tx, target, lock=True)
    if job.attempt != seen.attempt or job.state not in ON_HOST or (unless_begun and job.begun):
        return
    if job.cancels and result.cause in INFRASTRUCTURE:
        result = Result(state=JobState.CANCELLED, cause=Cause.CANCELLED, reason=job.cancel_reason)
    if result.cause not in INFRASTRUCTURE:
        planner.finish(tx, target, result)
        return

    wants = Wants.from_json(job.wants)
    if result.cause in _HOST_BOUND:
        wants = wants._replace(avoid=(*wants.avoid, job.host))
    profile = planner.profiles.get(job.resources["profile"])
    options = RunOptions(**run.options)
    # A forge owns the reruns of its jobs.
    allowed = 0 if options.origin else max(options.reruns, profile.reruns if profile else 0)
    within = job.reruns < allowed if job.begun else job.attempt - job.reruns < MAX_FALSE_STARTS
    if within and _has_a_host(tx, planner, wants):
        _queue_again(tx, job, wants, result)
    else:
        planner.finish(tx, target, result)


def _has_a_host(tx: Transaction, planner: Planner, wants: Wants) -> bool:
    c = schema.hosts.c
    others = tx.execute(select(c.registration).where(c.name.not_in(wants.avoid))).scalars()
    return any(
        isinstance(fit(wants, Registration(**h), planner.profiles, suggest=False), Fit)
        for h in others
    )


def _queue_again(tx: Transaction, job: Record, wants: Wants, result: Result) -> None:
    """It keeps its rank, so it goes to the front."""
    reason = (result.reason or "").rstrip(".")
    logs.add_note(tx, job, f"Attempt {job.attempt} failed: {reason}. The job is queued again.")
    tx.execute(
        update(jobs).where(jobs.c.id == job.id),
        {
            "state": JobState.QUEUED,
            "reason": None,
            "halted_until": None,
            "host": None,
            "wants": wants,
            "demand": wants.demand,
            "reruns": job.reruns + job.begun,
        },
    )
    hosts.room_changed(tx, job.host)
    tx.signal(signals.of_host(job.host))
    log.warning("job_queued_again", job=job.id, host=job.host, cause=result.cause)


def snapshot_of(tx: Transaction, attempt: Attempt) -> str:
    current_attempt(tx, attempt, lock=False)
    if not (name := tx.execute(select(runs.c.snapshot).where(runs.c.id == attempt.run)).scalar()):
        raise RefusedError(HTTPStatus.NOT_FOUND, "The run has no snapshot of a working tree.")
    return f"snapshots/{name}"
