"""Connectors' leaders and state, a forge's name for a run, and tokens' rights by repository."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "forge_leaders",
        sa.Column("forge", sa.Text(), primary_key=True),
        sa.Column("hub", sa.Text(), nullable=False),
        sa.Column("term", sa.Text(), nullable=False),
        sa.Column("beat", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "forge_state",
        sa.Column("forge", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("value", sa.LargeBinary(), nullable=False),
    )
    op.add_column("runs", sa.Column("forge_run", sa.Text()))
    op.create_index("runs_by_forge_run", "runs", ["forge_run"])
    op.add_column("tokens", sa.Column("repositories", sa.JSON()))
