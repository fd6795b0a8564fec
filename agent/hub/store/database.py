"""Transactions. Each is a plain function, so none can be held open across a wait.

On PostgreSQL each statement sees what was committed before it, and locks are taken in one order:
"dispatch", a host's, a run's, jobs' rows by run and number, and hosts' rows by name. The few
transactions that span runs can still deadlock, and are then run again.

To build a statement costs as much as to run it, so those that every job needs are constants.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, CursorResult, Executable, Row, bindparam, func, select

from agent.hub.signals import Signals

T = TypeVar("T")
P = ParamSpec("P")
Record = Row[*tuple[Any, ...]]

_LOCK = select(func.pg_advisory_xact_lock(func.hashtext(bindparam("name"))))


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.topics: set[str] = set()
        self._locks: set[str] = set()

    def execute(
        self, statement: Executable, values: Mapping[str, Any] | Sequence[Mapping[str, Any]] = {}
    ) -> CursorResult[*tuple[Any, ...]]:
        return self.connection.execute(statement, values)

    def signal(self, *topics: str) -> None:
        """Wake the watchers of these topics, on every hub, once this has been committed."""
        self.topics.update(topics)

    def lock(self, name: str) -> None:
        """Until the commit. SQLite has one writer at a time, which is lock enough."""
        if self.connection.dialect.name == "postgresql" and name not in self._locks:
            self.execute(_LOCK, {"name": name})
            self._locks.add(name)


class Database(ABC):
    def __init__(self) -> None:
        self.signals = Signals()
        self.on_letter: Callable[[bytes], None] = lambda _: None  # from another hub's `post`
        self._running: set[asyncio.Task[Any]] = set()

    async def read(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._complete(lambda tx: work(tx, *args, **kwargs), write=False)

    async def write(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._complete(lambda tx: work(tx, *args, **kwargs), write=True)

    async def _complete(self, work: Callable[[Transaction], T], write: bool) -> T:
        """A caller that hangs up must not come between a commit and its signals."""
        task = asyncio.create_task(self._transact(work, write))
        self._running.add(task)
        task.add_done_callback(self._ended)
        return await asyncio.shield(task)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # which asyncio would report as lost, if the caller has hung up

    @abstractmethod
    async def _transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        """Raises UnreachableError if the database is away."""

    def post(self, letter: bytes) -> None:  # noqa: B027
        """Send to the other hubs, in order and unreliably. SQLite has none."""

    async def run(self) -> None:
        """Keep in touch with the other hubs."""
        await asyncio.Future()

    async def close(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)
