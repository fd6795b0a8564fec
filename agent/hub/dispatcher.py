"""Gives queued jobs to hosts, whenever the queue or a host's room changes.

A round runs several times for each job, so its statements are built once.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import structlog
from sqlalchemy import Executable, bindparam, delete, func, insert, select, tuple_, update

from agent.hub import signals
from agent.hub.hosts import NEW_VERSION, closed_because
from agent.hub.matching import Profiles, Wants
from agent.hub.placing import Host, Placement, Room, Tenant, Waiting, place
from agent.hub.planning import Planner
from agent.hub.rows import Target
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, waits
from agent.protocol.messages import HostStatus, Registration, Resources, Result, ticket
from agent.protocol.states import ON_HOST, Cause, JobState

log = structlog.get_logger()

PAGE = 64
_ORDER = jobs.c.rank, jobs.c.run, jobs.c.number


def _first_of_each_line() -> Executable:
    """It skips along the index, so a long queue costs no more."""
    each = select(func.min(jobs.c.demand).label("demand")).cte(recursive=True)
    following = select(func.min(jobs.c.demand)).where(jobs.c.demand > each.c.demand)
    each = each.union_all(select(following.scalar_subquery()).where(each.c.demand.is_not(None)))
    first = select(jobs.c.id).where(jobs.c.demand == each.c.demand).order_by(*_ORDER).limit(1)
    ids = select(first.correlate(each).scalar_subquery()).select_from(each)
    return select(jobs.c.id, jobs.c.wants, *_ORDER).where(jobs.c.id.in_(ids))


_HEADS = _first_of_each_line()
_BEHIND = (
    select(jobs.c.id, *_ORDER)
    .where(jobs.c.demand == bindparam("demand"))
    .where(tuple_(*_ORDER) > tuple_(*(bindparam(c.name, type_=c.type) for c in _ORDER)))
    .order_by(*_ORDER)
    .limit(PAGE)
)
_STAMPS = select(*hosts.c["name", "registered_at", "version"])
_HOSTS = select(hosts).where(hosts.c.name.in_(bindparam("names")))
_TENANTS = (
    select(*jobs.c["host", "id", "attempt", "wants", "resources"])
    .where(jobs.c.state.in_(ON_HOST), jobs.c.host.in_(bindparam("names")))
    .order_by(jobs.c.started_at, *_ORDER)
)
_CLAIM = (
    update(jobs)
    .where(jobs.c.id == bindparam("job"), jobs.c.state == JobState.QUEUED)  # not since cancelled
    .values(
        state=JobState.RUNNING,
        reason=None,
        demand=None,
        attempt=jobs.c.attempt + 1,
        begun=False,
        log_start=jobs.c.log_size,
    )
)
_WAITS = select(waits)


class Dispatcher:
    def __init__(self, planner: Planner, alone: bool) -> None:
        self._planner = planner
        self._alone = alone  # no other host can join, so a job that fits none never will
        self._fleet = Fleet(planner.profiles, online_only=alone)

    def round(self, tx: Transaction) -> None:
        tx.lock("dispatch")
        if self._fleet.profiles is not self._planner.profiles:
            self._fleet = Fleet(self._planner.profiles, online_only=self._alone)
        placement = Placement()
        if heads := tx.execute(_HEADS).all():
            placement = place((_line(tx, head) for head in heads), self._fleet.rooms(tx))
        if placement.assigned:
            _assign(tx, placement.assigned)
        for demand in placement.unservable if self._alone else ():
            failure = Result.failure(Cause.NO_HOST, placement.waits.pop(demand))
            doomed = select(jobs.c.run, jobs.c.number).where(jobs.c.demand == demand)
            for run, number in tx.execute(doomed.order_by(*_ORDER)).all():
                self._planner.finish(tx, Target(run, number), failure)
        _record_waits(tx, placement.waits)


class Fleet:
    """The hosts' rooms, kept by version, since few of a large fleet change between two rounds."""

    def __init__(self, profiles: Profiles, online_only: bool) -> None:
        self.profiles = profiles
        self._stamps = _STAMPS.where(hosts.c.online) if online_only else _STAMPS
        self._rooms: dict[tuple[Any, ...], Room] = {}  # by stamp

    def rooms(self, tx: Transaction) -> Iterable[Room]:
        stamps = set(map(tuple, tx.execute(self._stamps).all()))
        outdated = {old[:2]: self._rooms.pop(old).host for old in self._rooms.keys() - stamps}
        if names := [name for name, *_ in stamps - self._rooms.keys()]:
            # Hosts first: a job that ends in between must leave us an old version, not a new one.
            rows = tx.execute(_HOSTS, {"names": names}).all()
            tenants = _tenants(tx, names)
            for row in rows:
                host = outdated.get((row.name, row.registered_at)) or Host(
                    Registration(**row.registration | {"name": row.name}), self.profiles
                )
                status = HostStatus(**row.status)
                room = Room.of(host, status, closed_because(row), tenants[row.name])
                self._rooms[row.name, row.registered_at, row.version] = room
        return self._rooms.values()


def vacancies(
    tx: Transaction, fleet: Fleet, wanted: Mapping[str, Wants], most: int
) -> dict[str, int]:
    """How many jobs of each kind a round would start, if they joined the end of the queue."""
    heads, rooms, counts = tx.execute(_HEADS).all(), fleet.rooms(tx), {}
    for name, wants in wanted.items():
        imagined = (Waiting((math.inf, 0, number), "", wants) for number in range(most))
        placement = place([*(_line(tx, head) for head in heads), imagined], rooms)
        counts[name] = sum(not job.job for job, _, _ in placement.assigned)
    return counts


def _line(tx: Transaction, head: Record) -> Iterator[Waiting]:
    wants = Wants.from_json(head.wants)
    page: Sequence[Record] = [head]
    while page:
        for row in page:
            yield Waiting((row.rank, row.run, row.number), row.id, wants)
        last = {"rank": row.rank, "run": row.run, "number": row.number}
        page = tx.execute(_BEHIND, last | {"demand": wants.demand}).all()


def _tenants(tx: Transaction, names: Sequence[str]) -> dict[str, list[Tenant]]:
    tenants = defaultdict(list)
    for row in tx.execute(_TENANTS, {"names": names}):
        wants, resources = Wants.from_json(row.wants), Resources(**row.resources)
        tenants[row.host].append(Tenant(row.id, ticket(row.id, row.attempt), wants, resources))
    return tenants


def _assign(tx: Transaction, assigned: Sequence[tuple[Waiting, str, Resources]]) -> None:
    """Rows are locked in the order that every transaction keeps: jobs by id, then hosts by name."""
    now, claims = time.time(), []
    for job, host, resources in sorted(assigned, key=lambda each: each[0].order[1:]):
        taken = resources.model_dump(mode="json")
        claims.append({"job": job.job, "host": host, "resources": taken, "started_at": now})
        tx.signal(signals.of_host(host), signals.of_run(job.order[1]))
        log.info("job_assigned", job=job.job, host=host)
    tx.execute(_CLAIM, claims)
    tx.execute(NEW_VERSION, [{"host": host} for host in sorted({h for _, h, _ in assigned})])


def _record_waits(tx: Transaction, reasons: dict[str, str]) -> None:
    if dict(tx.execute(_WAITS).all()) != reasons:
        tx.execute(delete(waits))
        if reasons:
            tx.execute(insert(waits), [{"demand": d, "reason": r} for d, r in reasons.items()])
        tx.signal(signals.WAITS)
