"""SQLite, in WAL mode: one thread writes, and readers never wait for it.

A whole transaction runs on its thread. An async driver would cross threads several times for each
statement, which costs more than the statement.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import URL, create_engine, event
from sqlalchemy.exc import DatabaseError, OperationalError

from agent.hub.store.database import Database, T, Transaction
from agent.protocol.errors import UnreachableError

# With WAL, `synchronous=NORMAL` survives any crash of ours; a power cut can undo the last commits.
_PRAGMAS = "journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON", "secure_delete=FAST"


class Sqlite(Database):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file
        file.touch(mode=0o600)
        self._engine = create_engine(
            URL.create("sqlite", database=str(file)), connect_args={"timeout": 30}
        )
        self._writer = ThreadPoolExecutor(1, "sqlite-writer")
        self._readers = ThreadPoolExecutor(2, "sqlite-reader")
        event.listen(self._engine, "connect", _configure)

    async def _transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        def transact() -> tuple[T, set[str]]:
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                tx = Transaction(connection)
                return work(tx), tx.topics

        threads = self._writer if write else self._readers
        try:
            result, topics = await asyncio.wrap_future(threads.submit(transact))
        except OperationalError as error:
            raise UnreachableError(f"Cannot use {self._file}: {error.orig}.") from error
        except DatabaseError as error:
            if type(error.orig) is not sqlite3.DatabaseError:  # its subclasses are our own faults
                raise
            raise UnreachableError(
                f"Cannot use {self._file}: {error.orig}. Restore it from a backup, "
                "or remove it to start with no runs, hosts or tokens."
            ) from error
        self.signals.publish(topics)
        return result

    async def close(self) -> None:
        await super().close()
        self._writer.shutdown()
        self._readers.shutdown()
        self._engine.dispose()


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
