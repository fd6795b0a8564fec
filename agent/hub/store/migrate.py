"""Brings a database up to this version's schema."""

from pathlib import Path

from sqlalchemy import inspect, text

from agent.hub.store.database import Transaction
from agent.protocol.errors import UsageError

MIGRATIONS = Path(__file__).with_name("migrations")


def migrate(tx: Transaction) -> None:
    known = sorted(file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/*_*.py"))
    tx.lock("migrate")
    if inspect(tx.connection).has_table("alembic_version"):
        current = tx.execute(text("SELECT version_num FROM alembic_version")).scalar()
        if current == known[-1]:
            return  # and spare a start the import of Alembic
        if current not in known:
            raise UsageError(
                f"The database has format {current}, from a later Fleet Agent. Upgrade this one."
            )

    from alembic import command, config

    settings = config.Config(attributes={"connection": tx.connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
