"""What clients are shown, as JSON. These shapes are public: fields are added, never changed."""

from typing import Any

from sqlalchemy import ColumnElement, Executable, func, select

from agent.hub.hosts import closed_because, find_host
from agent.hub.rows import Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, runs, waits
from agent.protocol.states import ON_HOST, UNFINISHED, JobState
from agent.protocol.views import MAX_WAITING_SHOWN, host_view

Json = dict[str, Any]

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


def _jobs(tx: Transaction, query: Executable) -> list[Json]:
    names = list((rows := tx.execute(query)).keys())  # Row._asdict would find them for each row
    return [dict(zip(names, row, strict=True), run=str(row.run)) for row in rows.all()]


def recent_jobs(tx: Transaction, limit: int, target: Target | None) -> list[Json]:
    query = _JOBS.where(target.rows) if target else _JOBS
    return _jobs(tx, query.order_by(*_NEWEST_FIRST).limit(limit))[::-1]


def progress(tx: Transaction, target: Target) -> tuple[bool, list[Json]]:
    """Whether the run or job has ended, and its jobs."""
    ended = JobState(find_job(tx, target).state).is_final
    return ended, _jobs(tx, _JOBS.where(target.rows).order_by(jobs.c.number))


def outcome(tx: Transaction, target: Target) -> Json:
    """How a run or job stands, with all that its jobs reported."""
    whole = find_job(tx, target)
    found = _jobs(tx, _JOBS.add_columns(jobs.c.result).where(target.rows))
    if len(found) > 1:
        place = _places_in_graph(tx, target.run)  # read second, so it has any job added meanwhile
        found.sort(key=lambda job: place[job["id"]])
    return {"state": whole.state, "reason": whole.reason, "jobs": found}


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
    """All that run, and the front of each kind of wait. `not_shown` counts the rest by state."""
    running = _JOBS.where(jobs.c.state.in_(ON_HOST), *on_host).order_by(jobs.c.started_at)
    shown, not_shown = _jobs(tx, running), {}
    for state in (JobState.QUEUED, JobState.BLOCKED):
        in_order = _JOBS.where(jobs.c.state == state).order_by(*jobs.c["rank", "run", "number"])
        front = _jobs(tx, in_order.limit(MAX_WAITING_SHOWN))
        shown += front
        not_shown[state] = _count(tx, state) - len(front) if len(front) == MAX_WAITING_SHOWN else 0
    return {"jobs": shown, "not_shown": not_shown}


def _count(tx: Transaction, state: JobState) -> int:
    """At least as many as are shown, though some may have started since."""
    count = select(func.count()).where(jobs.c.state == state, jobs.c.listed)
    return max(MAX_WAITING_SHOWN, tx.execute(count).scalar_one())


def host_state(row: Record) -> str:
    closed = closed_because(row)
    states = {"offline": not row.online, "drained": row.drained, "unready": closed, "ready": True}
    return next(state for state, holds in states.items() if holds)


def _host(row: Record) -> Json:
    return host_view(row.name, host_state(row), closed_because(row), row.registration, row.status)


def is_idle(tx: Transaction) -> bool:
    return not tx.execute(select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED)).limit(1)).first()
