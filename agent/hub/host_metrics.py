"""Keeps what each host last sent of its metrics, for Prometheus and for `agent status`."""

import time
from collections.abc import Sequence

from sqlalchemy import bindparam, insert, select, update

from agent.hub.hosts import find_host, lock_host
from agent.hub.store.database import Transaction
from agent.hub.store.metrics_schema import host_metrics
from agent.hub.store.schema import hosts
from agent.protocol.errors import UnreachableError
from agent.protocol.metrics import MetricsReport
from agent.protocol.views import Json, add_telemetry, telemetry_view

# A report is served until the second one after it is this late, or until its host goes offline.
GRACE_SECONDS = 5

_c = host_metrics.c
_OF_HOST = _c.host == bindparam("name")
_REPLACE = update(host_metrics).where(_OF_HOST)
_FRESH = select().select_from(host_metrics.join(hosts))
_FRESH = _FRESH.where(hosts.c.online, _c.stale_at > bindparam("now"))
_PACKED = _FRESH.add_columns(_c.packed).where(_OF_HOST)


def store(tx: Transaction, name: str, report: MetricsReport) -> None:
    values = {
        "stale_at": time.time() + 2 * report.next_in_seconds + GRACE_SECONDS,
        "telemetry": telemetry_view(report.telemetry),
        "packed": report.packed,
    }
    if not tx.execute(_REPLACE, values | {"name": name}).rowcount:
        lock_host(tx, name)
        find_host(tx, name)
        tx.execute(insert(host_metrics).values(host=name, **values))


def packed(tx: Transaction, name: str) -> bytes:
    """Old figures would pass for new ones, so they are an error, which Prometheus shows as down."""
    found: bytes | None = tx.execute(_PACKED, {"name": name, "now": time.time()}).scalar()
    if found is None:
        state = "has sent no metrics lately" if find_host(tx, name).online else "is offline"
        raise UnreachableError(f"{name} {state}.")
    return found


def names(tx: Transaction) -> Sequence[str]:
    return tx.execute(select(hosts.c.name).order_by(hosts.c.name)).scalars().all()


def show_telemetry(tx: Transaction, views: Sequence[Json]) -> None:
    query = _FRESH.add_columns(_c.host, _c.telemetry)
    if len(views) == 1:
        query = query.where(_c.host == views[0]["host"]["name"])
    latest = dict(tx.execute(query, {"now": time.time()}).all())
    for view in views:
        add_telemetry(view, latest.get(view["host"]["name"], {}))
