"""Gives queued jobs to hosts, whenever the queue or a host's room changes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import structlog
from sqlalchemy import delete, func, insert, select, tuple_, update

from agent.hub import signals
from agent.hub.hosts import closed_because, room_changed
from agent.hub.matching import Host, Placement, Profiles, Tenant, Waiting, Wants, place
from agent.hub.planning import Planner
from agent.hub.rows import Target
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, waits
from agent.protocol.messages import HostStatus, Registration, Resources, Result, ticket
from agent.protocol.states import ON_HOST, Cause, JobState

log = structlog.get_logger()

PAGE = 64
_ORDER = jobs.c.rank, jobs.c.run, jobs.c.number


class Dispatcher:
    """The hosts are cached by version, since few of a large fleet change between two rounds."""

    def __init__(self, planner: Planner, alone: bool) -> None:
        self._planner = planner
        self._alone = alone  # no other host can join, so a job that fits none never will
        self._profiles: Profiles = {}
        self._hosts: dict[str, tuple[int, float, Host]] = {}

    def round(self, tx: Transaction) -> None:
        tx.lock("dispatch")
        heads = _heads(tx)
        placement = Placement()
        if heads:
            lines = (_line(tx, head) for head in heads)
            placement = place(lines, self._current_hosts(tx), self._profiles)
        # Rows are locked in the order that every transaction keeps: jobs by id, then hosts by name.
        for job, host, resources in sorted(placement.assigned, key=lambda each: each[0].order[1:]):
            _assign(tx, job.job, host.name, resources)
        for name in sorted({host.name for _, host, _ in placement.assigned}):
            room_changed(tx, name)
        for demand in placement.unservable if self._alone else ():
            reason = placement.waits.pop(demand)
            failure = Result.failure(Cause.NO_HOST, reason)
            for job_id in (
                tx.execute(select(jobs.c.id).where(jobs.c.demand == demand)).scalars().all()
            ):
                self._planner.finish(tx, Target.parse(job_id), failure)
        _record_waits(tx, placement.waits)

    def _current_hosts(self, tx: Transaction) -> list[Host]:
        if self._profiles is not self._planner.profiles:
            self._profiles, self._hosts = self._planner.profiles, {}
        known = select(hosts.c.name, hosts.c.version, hosts.c.registered_at)
        rows = tx.execute(known.where(hosts.c.online) if self._alone else known).all()
        stale = [name for name, *stamp in rows if self._hosts.get(name, ())[:2] != tuple(stamp)]
        # Hosts first: a job that ends in between must leave us with an old version, not a new one.
        changed = tx.execute(select(hosts).where(hosts.c.name.in_(stale))).all() if stale else ()
        tenants = _tenants(tx, stale) if stale else {}
        for row in changed:
            _, registered_at, old = self._hosts.get(row.name, (0, 0, None))
            same = old if registered_at == row.registered_at else None
            status = HostStatus.model_validate(row.status)
            host = Host(
                name=row.name,
                registration=same.registration if same else Registration(**row.registration),
                status=status,
                closed=closed_because(row),
                tenants=tenants[row.name],
                fits=same.fits if same and len(same.fits) < 1000 else {},
            )
            self._hosts[row.name] = row.version, row.registered_at, host
        return [self._hosts[row.name][2] for row in rows]


def _heads(tx: Transaction) -> Sequence[Record]:
    """The first job of each line. It skips along the index, so a long queue costs no more."""
    each = select(func.min(jobs.c.demand).label("demand")).cte(recursive=True)
    following = select(func.min(jobs.c.demand)).where(jobs.c.demand > each.c.demand)
    each = each.union_all(select(following.scalar_subquery()).where(each.c.demand.is_not(None)))
    first = select(jobs.c.id).where(jobs.c.demand == each.c.demand).order_by(*_ORDER).limit(1)
    ids = select(first.correlate(each).scalar_subquery()).select_from(each)
    return tx.execute(select(jobs.c.id, jobs.c.wants, *_ORDER).where(jobs.c.id.in_(ids))).all()


def _line(tx: Transaction, head: Record) -> Iterator[Waiting]:
    wants = Wants.from_json(head.wants)
    page: Sequence[Record] = [head]
    while page:
        for row in page:
            yield Waiting(order := (row.rank, row.run, row.number), row.id, wants)
        behind = select(jobs.c.id, *_ORDER).where(jobs.c.demand == wants.demand)
        page = tx.execute(behind.where(tuple_(*_ORDER) > order).order_by(*_ORDER).limit(PAGE)).all()


def _tenants(tx: Transaction, names: Sequence[str]) -> dict[str, list[Tenant]]:
    c, tenants = jobs.c, defaultdict(list)
    query = select(c.host, c.id, c.attempt, c.wants, c.resources)
    for row in tx.execute(query.where(c.state.in_(ON_HOST), c.host.in_(names))):
        wants, resources = Wants.from_json(row.wants), Resources(**row.resources)
        tenants[row.host].append(Tenant(ticket(row.id, row.attempt), wants, resources))
    return tenants


def _assign(tx: Transaction, job: str, host: str, resources: Resources) -> None:
    # Still queued? It may have been cancelled since we looked.
    claim = update(jobs).where(jobs.c.id == job, jobs.c.state == JobState.QUEUED)
    tx.execute(
        claim.values(
            state=JobState.RUNNING,
            reason=None,
            demand=None,
            host=host,
            resources=resources.model_dump(mode="json"),
            attempt=jobs.c.attempt + 1,
            begun=False,
            log_start=jobs.c.log_size,
            started_at=time.time(),
        )
    )
    tx.signal(signals.of_host(host), signals.of_run(Target.parse(job).run))
    log.info("job_assigned", job=job, host=host)


def _record_waits(tx: Transaction, reasons: dict[str, str]) -> None:
    if dict(tx.execute(select(waits)).all()) != reasons:
        tx.execute(delete(waits))
        if reasons:
            tx.execute(insert(waits), [{"demand": d, "reason": r} for d, r in reasons.items()])
        tx.signal(signals.WAITS)
