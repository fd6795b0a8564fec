"""Each host's latest metrics, where any hub can serve them."""

from sqlalchemy import JSON, Column, Double, ForeignKey, Index, LargeBinary, Table

from agent.hub.store.schema import Text, jobs, metadata

host_metrics = Table(
    "host_metrics",
    metadata,
    Column("host", Text, ForeignKey("hosts.name", ondelete="CASCADE"), primary_key=True),
    Column("stale_at", Double, nullable=False),
    Column("telemetry", JSON, nullable=False),
    Column("packed", LargeBinary, nullable=False),
)

# A scrape measures the queue from this alone, without reading the jobs' rows.
_QUEUED = jobs.c.demand.is_not(None)
Index(
    "jobs_by_wait", jobs.c.demand, jobs.c.queued_at, sqlite_where=_QUEUED, postgresql_where=_QUEUED
)
