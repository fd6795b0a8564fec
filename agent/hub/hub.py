"""A hub's parts, and its background loops."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import structlog

from agent.config import Settings
from agent.hub import hosts, signals, views
from agent.hub.blobs import Blobs
from agent.hub.dispatcher import Dispatcher
from agent.hub.intake import Intake
from agent.hub.planning import Planner
from agent.hub.store.database import Database
from agent.hub.store.migrate import migrate
from agent.hub.store.sqlite import Sqlite
from agent.hub.vault import Vault
from agent.protocol import places
from agent.protocol.errors import UnreachableError
from agent.protocol.waiting import wait

log = structlog.get_logger()

RETRY_SECONDS = 1
REGISTRATION_SECONDS = 10


class Hub:
    def __init__(self, settings: Settings, db: Database) -> None:
        self.db = db
        self.settings = settings
        self.own_host = settings.host.name
        self.blobs = Blobs.in_folder(settings.state_dir / "blobs")
        self.vault = Vault(settings.state_dir / "hub.key")
        self.planner = Planner(settings.profiles)
        self.intake = Intake(settings, db, self.blobs, self.vault, self.planner)
        self._dispatcher = Dispatcher(self.planner, alone=True)
        self._registered = asyncio.Event()
        self._clients = 0

    async def run(self) -> None:
        with self.db.signals.watch(signals.QUEUE) as changed:
            while True:
                changed.clear()
                try:
                    await self.db.write(self._dispatcher.round)
                    await changed.wait()
                except UnreachableError as error:
                    log.warning("dispatch_delayed", error=str(error))
                    await asyncio.sleep(RETRY_SECONDS)

    def host_registered(self) -> None:
        self._registered.set()

    async def settled(self) -> None:
        """Just after a start, the embedded host has not yet said what it has."""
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
async def open_hub(settings: Settings) -> AsyncIterator[Hub]:
    db = Sqlite(settings.state_dir / places.DATABASE)
    try:
        await db.write(migrate)
        await db.write(hosts.forget_presence)
        yield Hub(settings, db)
    finally:
        await db.close()
