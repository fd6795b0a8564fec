"""Makes room, least recently used first, and says when there is too little of it for a job."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.containers.owned import OwnImages
from agent.devices.reader import Reader
from agent.host.disk import downloads
from agent.host.disk.pins import Pins
from agent.host.disk.space import Marks, Space, engine_folder, marks, measure
from agent.protocol.units import size

log = structlog.get_logger()

ANSWER_SECONDS = 5


class Keeper:
    def __init__(
        self, settings: Settings, engine: Engine, has_jobs: Callable[[], bool], standalone: bool
    ) -> None:
        self._images = OwnImages(settings.state_dir, engine)
        self.pins = Pins(settings, engine, self._images)
        self._state_dir = settings.state_dir
        self._options = settings.disk
        self._engine_dir = settings.disk.engine_dir
        self._engine = engine
        self._has_jobs = has_jobs
        self._standalone = standalone
        self._reader = Reader(lambda: measure(filter(None, (self._state_dir, self._engine_dir))))

    async def refusal(self) -> str | None:
        """Why the host should take no jobs. It has no figure that changes, so it is news once."""
        for space in (await self._measure()).values():
            if space.free < (floor := self._marks(space).stop_below):
                return (
                    f"less than {size(floor)} is free in {space.folder}. "
                    "Free some space there, or lower disk.stop_below."
                )
        return None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if not self._standalone:
                tasks.create_task(self.pins.pull_ahead(self.refusal))
            while True:
                try:
                    await self.make_room()
                except (EngineError, OSError) as error:
                    log.warning("cleaning_failed", error=str(error))
                await asyncio.sleep(self._options.check_seconds)

    async def make_room(self) -> None:
        """The disks are measured after each removal: images share layers, so sizes do not tell."""
        spaces, images = await self._measure(), self._images.last_uses()
        if not any(space.free < self._marks(space).clean_below for space in spaces.values()):
            return
        folders = await asyncio.to_thread(downloads.last_uses, self._state_dir)
        uses: list[tuple[str | Path, float]] = [*folders.items(), *images.items()]
        for thing, used_at in sorted(uses, key=lambda use: use[1]):
            folder = self._state_dir if isinstance(thing, Path) else self._engine_dir
            space = spaces.get(folder) if folder else None
            if space and self._must_go(used_at, space) and (name := await self._remove(thing)):
                log.info("removed_for_room", what=name, folder=str(folder), free_bytes=space.free)
                spaces = await self._measure()

    def _must_go(self, used_at: float, space: Space) -> bool:
        # On a disk that others have filled, each job would otherwise download everything again.
        is_recent = time.time() - used_at < self._options.recent_minutes * 60
        limits = self._marks(space)
        return space.free < (limits.stop_below if is_recent else limits.clean_below)

    async def _remove(self, thing: str | Path) -> str | None:
        """What it was called, if it is gone."""
        if isinstance(thing, Path):
            if self._has_jobs():  # any of them may be reading it
                return None
            await downloads.remove(self._state_dir, thing)
            return str(thing)
        if await self.pins.cover(thing):
            return None
        try:
            return ", ".join(await self._images.remove(thing))
        except EngineError as error:  # which should not keep the next one from going
            log.warning("image_not_removed", image=thing, error=str(error))
            return None

    async def _measure(self) -> dict[Path, Space]:
        if not self._engine_dir:
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    self._engine_dir = engine_folder(await self._engine.call(self._engine.api.info))
        return await self._reader.read(ANSWER_SECONDS) or {}

    def _marks(self, space: Space) -> Marks:
        return marks(space.size, self._options, self._standalone)
