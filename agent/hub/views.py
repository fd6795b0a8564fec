"""What clients are shown, as JSON. These shapes are public: fields are added, never changed."""

from typing import Any

from sqlalchemy import ColumnElement, func, select

from agent.hub.hosts import closed_because, find_host
from agent.hub.rows import Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, runs, waits
from agent.protocol.states import ON_HOST, UNFINISHED, JobState
from agent.protocol.views import host_view

Json = dict[str, Any]

MAX_WAITING_SHOWN = 200

_JOBS = (
    select(
        *jobs.c["id", "run", "name", "state", "host", "cause", "attempt", "log_size"],
        *jobs.c["queued_at", "started_at", "halted_until", "finished_at", "touched"],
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


def recent_jobs(tx: Transaction, limit: int, target: Target | None) -> list[Json]:
    query = _JOBS.where(target.rows) if target else _JOBS
    return [_job(row) for row in tx.execute(query.order_by(*_NEWEST_FIRST).limit(limit))][::-1]


def progress(tx: Transaction, target: Target) -> tuple[bool, list[Json]]:
    """Whether the run or job has ended, and its jobs."""
    ended = JobState(find_job(tx, target).state).is_final
    rows = tx.execute(_JOBS.where(target.rows).order_by(jobs.c.number))
    return ended, [_job(row) for row in rows]


def outcome(tx: Transaction, target: Target) -> Json:
    """How a run or job stands, with all that its jobs reported."""
    whole, place = find_job(tx, target), _places_in_graph(tx, target.run)
    rows = tx.execute(_JOBS.add_columns(jobs.c.result).where(target.rows))
    ordered = sorted(rows, key=lambda row: place[row.id])
    return {"state": whole.state, "reason": whole.reason, "jobs": [_job(row) for row in ordered]}


def _places_in_graph(tx: Transaction, run: int) -> dict[str, tuple[int, ...]]:
    """Sort keys that keep a matrix's legs together, and put a call's jobs where the call is."""
    places: dict[str, tuple[int, ...]] = {}
    first_legs: dict[tuple[int, str], int] = {}
    query = select(jobs.c.number, jobs.c.node).where(jobs.c.run == run).order_by(jobs.c.number)
    for number, node in tx.execute(query):
        first = first_legs.setdefault((node["parent"], node["key"]), number)
        places[f"{run}.{number}"] = (*places.get(f"{run}.{node['parent']}", ()), first, number)
    return places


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
    closed = closed_because(row)
    states = {"offline": not row.online, "drained": row.drained, "unready": closed, "ready": True}
    state = next(state for state, holds in states.items() if holds)
    return host_view(row.name, state, closed, row.registration, row.status)


def is_idle(tx: Transaction) -> bool:
    return not tx.execute(select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED)).limit(1)).first()
