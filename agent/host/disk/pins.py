"""The images that the host keeps whatever it costs: its profiles', its probes' and the default."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus

import structlog

from agent.config import Settings
from agent.containers import images
from agent.containers.engine import Engine, EngineError
from agent.containers.owned import OwnImages
from agent.protocol.devices import Inventory
from agent.protocol.errors import AgentError

log = structlog.get_logger()

RETRY_SECONDS = 240  # registries count pulls, and a hub's list comes anew every five minutes


class Pins:
    def __init__(self, settings: Settings, engine: Engine, own: OwnImages) -> None:
        self._settings = settings
        self._engine = engine
        self._own = own
        self._wanted: list[str] | None = None  # until the hub has answered
        self._changed = asyncio.Event()
        self._pulled: set[str] = set()
        self._retry_at: dict[str, float] = {}

    def want(self, of_profiles: Iterable[str], inventory: Inventory) -> None:
        probes, vendors = self._settings.health.probes, {d.vendor for d in inventory.devices}
        of_probes = [probe.image for vendor, probe in probes.items() if vendor in vendors]
        self._wanted = list(dict.fromkeys(map(self._on_host, (*of_profiles, *of_probes))))
        self._changed.set()

    async def cover(self, id: str) -> bool:
        """Before the hub has named its profiles, any image may be one of theirs."""
        if self._wanted is None:
            return True
        for name in (*self._wanted, self._on_host(self._settings.containers.default_image)):
            try:
                if (details := await self._engine.find_image(name)) and details["Id"] == id:
                    return True
            except EngineError as error:
                if error.status != HTTPStatus.BAD_REQUEST:  # a misspelt name pins nothing
                    raise
        return False

    async def pull_ahead(self, lack_of_room: Callable[[], Awaitable[object]]) -> None:
        """One at a time, which leaves most of the network to the jobs."""
        while self._settings.containers.pull != "never":
            await self._changed.wait()
            self._changed.clear()
            for name in self._wanted or ():
                if time.monotonic() >= self._retry_at.get(name, 0) and not await lack_of_room():
                    await self._pull(name)

    async def _pull(self, name: str) -> None:
        may_be_stale = self._settings.containers.pull == "always" and name not in self._pulled
        try:
            if may_be_stale or not await self._engine.find_image(name):
                await self._own.pull(name, None, log.debug)
                self._pulled.add(name)
                log.info("image_pulled_ahead", image=name)
        except (AgentError, OSError) as error:
            self._retry_at[name] = time.monotonic() + RETRY_SECONDS
            log.warning("image_not_pulled_ahead", image=name, error=str(error))

    def _on_host(self, name: str) -> str:
        aliases = self._settings.containers.image_aliases
        return images.aliased(name.removeprefix("docker://"), aliases)
