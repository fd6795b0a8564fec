"""PostgreSQL, which several hubs can share. They hear of each other's changes by NOTIFY."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from typing import Any

import asyncpg
import structlog
import tenacity
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from agent.hub import signals
from agent.hub.store.database import Database, T, Transaction
from agent.protocol.errors import UnreachableError, UsageError
from agent.protocol.waiting import wait

log = structlog.get_logger()

CALL_SECONDS = 30
PING_SECONDS = 5
_PAYLOAD_BYTES = 7000  # the server takes 8,000
_DEADLOCK, _NOT_ALLOWED = "40P01", "42501"
# By SQLSTATE: connection, a standby, rolled back, resources, shutdown, system error.
_PASSING = ("08", "25006", "40", "53", "57", "58")
_AWAY = (OSError, PoolTimeoutError, asyncpg.InterfaceError, asyncpg.PostgresError)
_MISCONFIGURED = (
    asyncpg.ClientConfigurationError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
)
# A hub that vanishes must not keep its locks from the others.
_SESSION = {"idle_in_transaction_session_timeout": f"{CALL_SECONDS}s", "jit": "off"}


def _state(error: DBAPIError) -> str:
    return getattr(error.orig, "sqlstate", None) or "08"


def _away(error: BaseException | None) -> UnreachableError:
    return UnreachableError(f"The hub cannot reach its database: {str(error) or 'no answer'}")


class Postgres(Database):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._dsn = url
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
        try:
            return await asyncpg.connect(
                self._dsn, timeout=10, command_timeout=CALL_SECONDS, server_settings=_SESSION
            )
        except _MISCONFIGURED as error:
            raise UnreachableError(f"Cannot use hub.database: {error}.") from None
        except ValueError:  # whose text can hold part of a password
            raise UsageError(
                "hub.database must be like postgresql://USER:PASSWORD@HOST:5432/NAME, "
                "with any punctuation in the password percent-encoded."
            ) from None

    async def _transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        committing = False

        def transact() -> tuple[T, set[str]]:
            """On one greenlet: the async engine would start one for each stage, and a task."""
            nonlocal committing
            with self._engine.sync_engine.begin() as connection:
                result = work(tx := Transaction(connection))
                committing = True
            return result, tx.topics

        def had_no_effect(error: BaseException) -> bool:
            """A pooled connection may be from before the server's last restart."""
            if committing or not isinstance(error, DBAPIError):
                return False
            return error.connection_invalidated or _state(error) == _DEADLOCK

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(had_no_effect),
            stop=tenacity.stop_after_attempt(5),
            reraise=True,
        )
        try:
            done: tuple[T, set[str]] = await retrying(greenlet_spawn, transact)
        except DBAPIError as error:
            if _state(error) == _NOT_ALLOWED:
                raise UnreachableError(
                    f"The user in hub.database must own its database: {error.orig}"
                ) from None
            if error.connection_invalidated or _state(error).startswith(_PASSING):
                raise _away(error.orig) from error
            raise
        except _AWAY as error:
            raise _away(error) from error
        result, topics = done
        self.signals.publish(topics)
        if shared := topics - {signals.QUEUE}:  # whoever changes the queue also serves it
            self._topics |= shared
            self._pending.set()
        return result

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
            except (UnreachableError, *_AWAY) as error:
                log.warning("database_unreachable", error=str(error))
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
