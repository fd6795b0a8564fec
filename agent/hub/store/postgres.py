"""PostgreSQL, which several hubs can share. They hear of each other's changes by NOTIFY."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from typing import Any

import asyncpg
import structlog
import tenacity
from sqlalchemy import Connection, make_url
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.asyncio import create_async_engine

from agent.hub import signals
from agent.hub.store.database import Database, T, Transaction
from agent.protocol.errors import UnreachableError
from agent.protocol.waiting import wait

log = structlog.get_logger()

CALL_SECONDS = 30
PING_SECONDS = 5
_PAYLOAD_BYTES = 7000  # the server takes 8,000
_DEADLOCK = "40P01"
# By SQLSTATE class: connection, resources, shutdown, system error.
_PASSING = ("08", "53", "57", "58")
_AWAY = (OSError, PoolTimeoutError, asyncpg.InterfaceError, asyncpg.PostgresError)


def _is_deadlock(error: BaseException) -> bool:
    return isinstance(error, DBAPIError) and getattr(error.orig, "sqlstate", None) == _DEADLOCK


class Postgres(Database):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._dsn = url
        self._name = make_url(url).render_as_string(hide_password=True).partition("?")[0]
        self._engine = create_async_engine(
            "postgresql+asyncpg://", async_creator=self._connect, pool_size=10, max_overflow=0
        )
        self._id = secrets.token_hex(4)
        self._topics: set[str] = set()
        self._letters: list[str] = []
        self._pending = asyncio.Event()
        self._arriving: dict[str, str] = {}  # by hub: the parts of a letter so far

    async def _connect(self) -> Any:
        # A commit that is lost with the server would make a job run twice, so commits stay durable.
        return await asyncpg.connect(
            self._dsn, timeout=10, command_timeout=CALL_SECONDS, server_settings=_SESSION
        )

    async def _transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        def transact(connection: Connection) -> tuple[T, set[str]]:
            tx = Transaction(connection)
            return work(tx), tx.topics

        @tenacity.retry(
            retry=tenacity.retry_if_exception(_is_deadlock),
            stop=tenacity.stop_after_attempt(5),
            reraise=True,
        )
        async def attempt() -> tuple[T, set[str]]:
            async with self._engine.begin() as connection:
                return await connection.run_sync(transact)

        try:
            result, topics = await attempt()
        except (
            asyncpg.InvalidAuthorizationSpecificationError,
            asyncpg.InvalidCatalogNameError,
        ) as e:
            raise UnreachableError(f"Cannot use {self._name}: {e}. Check hub.database.") from None
        except DBAPIError as error:
            state = getattr(error.orig, "sqlstate", None) or "08"
            if not (error.connection_invalidated or state.startswith(_PASSING)):
                raise
            raise self._away(error.orig) from error
        except _AWAY as error:
            raise self._away(error) from error
        self.signals.publish(topics)
        if shared := topics - {signals.QUEUE}:  # whoever changes the queue also serves it
            self._topics |= shared
            self._pending.set()
        return result

    def _away(self, error: BaseException | None) -> UnreachableError:
        return UnreachableError(f"The hub cannot reach its database: {error or 'no answer'}")

    def post(self, letter: bytes) -> None:
        text = base64.b64encode(letter).decode() + "."
        self._letters += (text[i : i + _PAYLOAD_BYTES] for i in range(0, len(text), _PAYLOAD_BYTES))
        self._pending.set()

    async def run(self) -> None:
        """Notifications go out after the commit, in batches: inside it, each would take a lock on
        the whole server. One that is lost only delays a waiter until its own timeout."""
        while True:
            try:
                connection = await self._connect()
                try:
                    await self._exchange(connection)
                finally:
                    connection.terminate()
            except _AWAY as error:
                log.warning("database_unreachable", database=self._name, error=str(error))
                await asyncio.sleep(1)

    async def _exchange(self, connection: Any) -> None:
        await connection.add_listener("fleet", self._heard)
        await connection.execute("SET synchronous_commit = off")
        connection.add_termination_listener(lambda _: self._pending.set())
        self._arriving.clear()
        self.signals.publish_all()  # for whatever we missed
        while True:
            await wait(self._pending, PING_SECONDS)
            self._pending.clear()
            topics, self._topics = sorted(self._topics), set()
            letters, self._letters = self._letters, []
            # The server drops equal payloads within one statement, so each has a number.
            payloads = [f"L {part}" for part in letters]
            payloads += [f"T {' '.join(topics[i : i + 50])}" for i in range(0, len(topics), 50)]
            numbered = [f"{self._id} {n} {payload}" for n, payload in enumerate(payloads)]
            await connection.execute("SELECT pg_notify('fleet', unnest($1::text[]))", numbered)

    def _heard(self, _connection: object, _pid: int, _channel: str, payload: str) -> None:
        hub, _, kind, text = payload.split(" ", 3)
        if hub == self._id:
            return
        if kind == "T":
            self.signals.publish(text.split())
        elif (text := self._arriving.pop(hub, "") + text).endswith("."):
            self.on_letter(base64.b64decode(text[:-1]))
        else:
            self._arriving[hub] = text

    async def close(self) -> None:
        await super().close()
        await self._engine.dispose()


# A hub that vanishes must not keep its locks from the others.
_SESSION = {"idle_in_transaction_session_timeout": f"{CALL_SECONDS}s", "jit": "off"}
