"""A hub's parts, and its background loops."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import structlog
from sqlalchemy import insert, select

from agent.config import Settings
from agent.hub import hosts, reaper, retention, signals, views
from agent.hub.blobs import Blobs
from agent.hub.dispatcher import Dispatcher
from agent.hub.intake import Intake
from agent.hub.metrics import Metrics
from agent.hub.planning import Planner
from agent.hub.relay import Relay
from agent.hub.store.database import Database, Transaction
from agent.hub.store.migrate import migrate
from agent.hub.store.schema import facts
from agent.hub.store.sqlite import Sqlite
from agent.hub.tokens import Gate
from agent.hub.vault import Vault
from agent.protocol import places
from agent.protocol.errors import UnreachableError, UsageError
from agent.protocol.waiting import first_of, wait

log = structlog.get_logger()

RETRY_SECONDS = 1
# A hub can die between a change and the round that it calls for.
ROUND_SECONDS = 5
REGISTRATION_SECONDS = 10


class Hub:
    def __init__(self, settings: Settings, db: Database, own_host: str | None) -> None:
        """`own_host` is the name of the host that this hub is embedded in."""
        self.db = db
        self.settings = settings
        self.own_host = own_host
        self.blobs = Blobs.at(settings.hub.blobs or str(settings.state_dir / "blobs"))
        self.vault = Vault(settings.hub.key_file or settings.state_dir / "hub.key")
        self.planner = Planner(settings.profiles)
        self.intake = Intake(settings, db, self.blobs, self.vault, self.planner)
        self.relay = Relay(db, self.vault)
        self.gate = Gate(db)
        self.metrics = Metrics(db, settings.state_dir)
        self.is_alone = bool(own_host) and not (settings.hub.listen or settings.hub.database)
        self._dispatcher = Dispatcher(self.planner, self.is_alone)
        self._registered = asyncio.Event()
        self._clients = 0
        self.is_stopping = False

    async def run(self) -> None:
        try:
            await first_of(
                self._dispatch(),
                self.db.run(),
                self.gate.run(),
                reaper.watch(self.db, self.planner, self.settings.hub.host_timeout_seconds),
                retention.watch(self.db, self.blobs, self.settings),
            )
        finally:
            self.is_stopping = True  # the polls that are now cut off say nothing of their hosts

    async def _dispatch(self) -> None:
        with self.db.signals.watch(signals.QUEUE) as changed:
            while True:
                changed.clear()
                try:
                    await self.db.write(self._dispatcher.round)
                    await wait(changed, ROUND_SECONDS)
                except UnreachableError as error:
                    log.warning("dispatch_delayed", error=str(error))
                    await asyncio.sleep(RETRY_SECONDS)

    def host_registered(self, name: str) -> None:
        if name == self.own_host:
            self._registered.set()

    async def settled(self) -> None:
        """Just after a start, the embedded host has not yet said what it has."""
        if self.own_host:
            await wait(self._registered, REGISTRATION_SECONDS)

    @contextmanager
    def serving(self, counts: bool) -> Iterator[None]:
        self._clients += counts
        try:
            yield
        finally:
            self._clients -= counts

    async def is_idle(self) -> bool:
        return await self.db.read(views.is_idle) and not self._clients


@asynccontextmanager
async def open_hub(settings: Settings, own_host: str | None) -> AsyncIterator[Hub]:
    db: Database
    if settings.hub.database:
        from agent.hub.store.postgres import Postgres  # a single host starts faster without it

        db = Postgres(settings.hub.database)
    else:
        db = Sqlite(settings.state_dir / places.DATABASE)
    try:
        await db.write(migrate)
        hub = Hub(settings, db, own_host)
        if hub.is_alone:
            await db.write(hosts.forget_presence)
        if settings.hub.database:
            await _check_shared(hub)
        yield hub
    finally:
        await db.close()


async def _check_shared(hub: Hub) -> None:
    """Hubs that differ in these would each seem to work, and lose each other's logs and secrets."""
    if await hub.db.write(_first, "hub.key_file", hub.vault.fingerprint) != hub.vault.fingerprint:
        raise _differs("hub.key_file")
    # Hubs can reach one store by different paths, so it is known by a mark that the first leaves.
    await hub.blobs.put(ours := f"identity/{secrets.token_hex(8)}", b"")
    if (mark := await hub.db.write(_first, "hub.blobs", ours)) != ours:
        await hub.blobs.delete([ours])
        if mark not in await hub.blobs.list("identity"):
            raise _differs("hub.blobs")


def _first(tx: Transaction, name: str, ours: str) -> str:
    """The value that the first hub gave."""
    tx.lock("facts")
    if theirs := tx.execute(select(facts.c.value).where(facts.c.name == name)).scalar():
        return str(theirs)
    tx.execute(insert(facts).values(name=name, value=ours))
    return ours


def _differs(setting: str) -> UsageError:
    return UsageError(
        f"{setting} is not the one that this database has been used with. All its hubs need "
        f"the same. If the old one is lost: DELETE FROM facts WHERE name = '{setting}';"
    )
