"""What clients are shown, as JSON. These shapes are public: fields are added, never changed."""

from typing import Any

from sqlalchemy import ColumnElement, func, select

from agent.hub.hosts import closed_because, find_host
from agent.hub.rows import Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, runs, waits
from agent.protocol.states import ON_HOST, UNFINISHED, JobState

Json = dict[str, Any]

MAX_WAITING_SHOWN = 200

_JOBS = (
    select(
        *jobs.c["id", "run", "name", "state", "host", "cause", "attempt", "log_size"],
        *jobs.c["queued_at", "started_at", "finished_at"],
        func.coalesce(waits.c.reason, jobs.c.reason).label("reason"),
        *runs.c["repository", "submitter"],
        runs.c.name.label("workflow"),
    )
    .select_from(jobs.join(runs).outerjoin(waits, waits.c.demand == jobs.c.demand))
    .where(jobs.c.listed)
)
_NEWEST_FIRST = jobs.c.run.desc(), jobs.c.number.desc()


def _job(row: Record) -> Json:
    return row._asdict() | {"run": str(row.run)}


def _within(target: Target) -> ColumnElement[bool]:
    return jobs.c.id == target.id if target.number else jobs.c.run == target.run


def recent_jobs(tx: Transaction, limit: int, target: Target | None) -> list[Json]:
    query = _JOBS.where(_within(target)) if target else _JOBS
    return [_job(row) for row in tx.execute(query.order_by(*_NEWEST_FIRST).limit(limit))][::-1]


def progress(tx: Transaction, target: Target) -> tuple[bool, list[Json]]:
    """Whether the run or job has ended, and its jobs."""
    ended = JobState(find_job(tx, target).state).is_final
    rows = tx.execute(_JOBS.where(_within(target)).order_by(jobs.c.number))
    return ended, [_job(row) for row in rows]


def outcome(tx: Transaction, target: Target) -> Json:
    """How a run or job stands, with all that its jobs reported."""
    whole = find_job(tx, target)
    rows = tx.execute(
        _JOBS.add_columns(jobs.c.result).where(_within(target)).order_by(jobs.c.number)
    )
    return {"state": whole.state, "reason": whole.reason, "jobs": [_job(row) for row in rows]}


def host_status(tx: Transaction, name: str) -> Json:
    return _host(find_host(tx, name)) | _active_jobs(tx, jobs.c.host == name)


def fleet_status(tx: Transaction) -> Json:
    rows = tx.execute(select(hosts).order_by(hosts.c.name))
    return {"hosts": [_host(row) for row in rows]} | _active_jobs(tx)


def _active_jobs(tx: Transaction, *on_host: ColumnElement[bool]) -> Json:
    running = tx.execute(
        _JOBS.where(jobs.c.state.in_(ON_HOST), *on_host).order_by(jobs.c.started_at)
    )
    shown = [_job(row) for row in running]
    for state in (JobState.QUEUED, JobState.BLOCKED):
        query = _JOBS.where(jobs.c.state == state).order_by(jobs.c.run, jobs.c.number)
        shown += [_job(row) for row in tx.execute(query.limit(MAX_WAITING_SHOWN))]
    return {"jobs": shown}


def _host(row: Record) -> Json:
    registration = row.registration
    inventory = dict(registration["inventory"])
    devices = inventory.pop("devices")
    closed = closed_because(row)
    state = "offline" if not row.online else "drained" if row.drained else "ready"
    about = {
        "name": row.name,
        "state": "unready" if closed and state == "ready" else state,
        "reason": closed,
        "seen_at": row.seen_at,
        **{key: registration[key] for key in ("version", "labels", "max_jobs")},
    }
    statuses = row.status["devices"]
    return {"host": about | inventory, "devices": [d | statuses.get(d["id"], {}) for d in devices]}


def is_idle(tx: Transaction) -> bool:
    return not tx.execute(select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED)).limit(1)).first()
