"""Hosts' metrics, and an index by which to measure the queue."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "host_metrics",
        sa.Column("host", sa.Text(), primary_key=True),
        sa.Column("stale_at", sa.Double(), nullable=False),
        sa.Column("telemetry", sa.JSON(), nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["host"], ["hosts.name"], ondelete="CASCADE"),
    )
    queued = sa.text("demand IS NOT NULL")
    op.create_index(
        "jobs_by_wait",
        "jobs",
        ["demand", "queued_at"],
        sqlite_where=queued,
        postgresql_where=queued,
    )
