"""The fleet's metrics: the queue and the hosts, from the database, and this hub's own counters."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Metric
from sqlalchemy import func, select

from agent import monitoring
from agent.hub import host_metrics
from agent.hub.matching import Wants
from agent.hub.store.database import Database, Transaction
from agent.hub.store.schema import hosts, jobs, waits
from agent.hub.views import host_state
from agent.monitoring import OTHER, gauge, label
from agent.protocol.health import Telemetry
from agent.protocol.states import Cause
from agent.protocol.views import NOWHERE, Json, add_telemetry, telemetry_view

MAX_REQUESTS = 100  # the deepest queues are named
HOST_STATES = ("ready", "unready", "drained", "offline")
_SAYS_NOTHING = {"self-hosted", "linux"}

# What this process counts. Whatever is registered here is served.
REGISTRY = CollectorRegistry()
LOST_JOBS = Counter("fleet_lost_jobs", "Jobs taken back from a silent host.", registry=REGISTRY)
UNSTARTED_JOBS = Counter(
    "fleet_unstarted_jobs",
    "Jobs that failed or were cancelled while no host had them.",
    ["cause"],
    registry=REGISTRY,
)
for _cause in (Cause.CANCELLED, Cause.NO_HOST, Cause.WORKFLOW):
    UNSTARTED_JOBS.labels(_cause)  # Prometheus sees no increase in a series that begins at 1


class Metrics:
    def __init__(self, db: Database, state_dir: Path) -> None:
        # An embedded hub can show its own host's devices as they are now, not as last sent.
        self.live: dict[str, Callable[[], Mapping[str, Telemetry]]] = {}
        self._db = db
        self._disks = monitoring.Disks(state=state_dir)

    async def of_fleet(self) -> list[Metric]:
        return [*await self._db.read(_from_database), *REGISTRY.collect()]

    async def of_hub(self) -> list[Metric]:
        await self._disks.refresh()
        return [monitoring.build_info(), *self._disks.collect(), *await self.of_fleet()]

    async def with_telemetry(self, status: Json) -> Json:
        """`status` is of one host, or of the fleet."""
        views = {view["host"]["name"]: view for view in status.get("hosts", [status])}
        for name in views.keys() & self.live:
            add_telemetry(views.pop(name), telemetry_view(self.live[name]()))
        if views:
            await self._db.read(host_metrics.show_telemetry, list(views.values()))
        return status

    def application(self) -> web.Application:
        async def problem() -> None:
            await self._db.read(lambda tx: tx.execute(select(1)).one())

        return monitoring.application(self.of_hub, problem)


class Line(NamedTuple):
    """The queued jobs that have one demand."""

    labels: Iterable[str]
    jobs: int
    since: float
    unservable: bool


@dataclass
class _Queue:
    jobs: int = 0
    unservable: int = 0
    waited: float = 0


def queue_metrics(lines: Iterable[Line], now: float) -> Iterator[Metric]:
    queues: dict[tuple[str, ...], _Queue] = {}
    for line in sorted(lines, key=lambda line: -line.jobs):
        request = ",".join(sorted({each.lower() for each in line.labels} - _SAYS_NOTHING))
        key = (label(request or "self-hosted"),)
        if key not in queues and len(queues) >= MAX_REQUESTS:
            key = (OTHER,)
        queue = queues.setdefault(key, _Queue())
        queue.jobs += line.jobs
        queue.unservable += line.jobs * line.unservable
        queue.waited = max(queue.waited, now - line.since)
    for field, name, about in (
        ("jobs", "fleet_queue_jobs", "Jobs that wait for a host."),
        ("unservable", "fleet_queue_unservable_jobs", "Queued jobs that no host can run."),
        ("waited", "fleet_queue_oldest_wait_seconds", "The longest wait of a queued job."),
    ):
        yield gauge(name, about, ["request"], {k: getattr(q, field) for k, q in queues.items()})


def _from_database(tx: Transaction) -> list[Metric]:
    return [*queue_metrics(_lines(tx), time.time()), *_host_metrics(tx)]


def _lines(tx: Transaction) -> Iterator[Line]:
    c = jobs.c
    depth = select(c.demand, func.count().label("jobs"), func.min(c.queued_at).label("since"))
    lines = depth.where(c.demand.is_not(None)).group_by(c.demand).subquery()
    wanted = select(c.wants).where(c.demand == lines.c.demand).limit(1).scalar_subquery()
    query = select(wanted, lines.c.jobs, lines.c.since, waits.c.reason).select_from(
        lines.outerjoin(waits, waits.c.demand == lines.c.demand)
    )
    for wants, count, since, reason in tx.execute(query):
        yield Line(Wants.from_json(wants).labels, count, since, (reason or "").startswith(NOWHERE))


def _host_metrics(tx: Transaction) -> Iterator[Metric]:
    rows = tx.execute(select(*hosts.c["name", "online", "drained", "status"])).all()
    states = [host_state(row) for row in rows]
    counts = {(state,): states.count(state) for state in HOST_STATES}
    drained = {(row.name,): 1 for row in rows if row.drained}
    yield gauge("fleet_hosts", "Hosts that have joined.", ["state"], counts)
    yield gauge("fleet_host_drained", "1 for a drained host, even if offline.", ["host"], drained)
