"""The images that this agent has pulled, which are the only ones that it may remove.

Each has a file, named by its id, that lists the names it was pulled by. The file's time is the
image's last use, and a worker that needs the image has a shared lock on it until it exits.
"""

import asyncio
import fcntl
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from agent.containers import images
from agent.containers.engine import Engine, EngineError, Json

LOCK_POLL_SECONDS = 0.1


class OwnImages:
    def __init__(self, state_dir: Path, engine: Engine) -> None:
        self._folder = state_dir / "images"
        self._engine = engine

    async def use(self, name: str) -> Json | None:
        """The image, if the host has it. It is then kept for as long as this process lives."""
        while details := await self._engine.find_image(name):
            try:
                file = os.open(self._folder / details["Id"], os.O_RDONLY)
            except FileNotFoundError:
                break
            if _try_lock(file, fcntl.LOCK_SH) and os.fstat(file).st_nlink:
                os.utime(file)
                break
            os.close(file)  # it is being removed
            await asyncio.sleep(LOCK_POLL_SECONDS)
        return details

    async def pull(
        self, name: str, login: Mapping[str, str] | None, report: Callable[[str], None]
    ) -> None:
        """A name or an image that someone else had put on the host stays theirs."""
        engine, short = self._engine, images.short_name(name)
        earlier = await engine.find_image(name)
        is_our_name = not earlier or short in self._names(earlier["Id"])
        theirs = set(await engine.call(engine.api.images, quiet=True)) - self.last_uses().keys()
        await images.pull(engine, name, login, report)
        if is_our_name and (new := await engine.find_image(name)) and new["Id"] not in theirs:
            self._folder.mkdir(exist_ok=True)
            if short not in self._names(new["Id"]):
                with (self._folder / new["Id"]).open("a") as file:
                    file.write(f"{short}\n")

    def last_uses(self) -> dict[str, float]:
        """By id. One that a worker holds is in use now, however long ago its job began."""
        found = {}
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError), path.open() as file:
                if not _try_lock(file.fileno(), fcntl.LOCK_EX):
                    os.utime(path)
                found[path.name] = path.stat().st_mtime
        return found

    async def remove(self, id: str) -> list[str]:
        """Its names; none if a job or container uses it, or if someone else has named it too."""
        engine, path = self._engine, self._folder / id
        with path.open() as file:
            if not _try_lock(file.fileno(), fcntl.LOCK_EX):
                return []
            if not (details := await engine.find_image(id)):
                path.unlink()
                return []
            names, tags = self._names(id), details["RepoTags"] or []
            containers = await engine.call(engine.api.containers, all=True)
            if {*map(images.short_name, tags)} - names or any(
                c["ImageID"] == id for c in containers
            ):
                return []
            for reference in (*tags, *(details["RepoDigests"] or ()), id):
                try:  # never by force, so the engine too refuses what is in use
                    await engine.call(engine.api.remove_image, reference)
                except EngineError as error:
                    if error.status != HTTPStatus.NOT_FOUND:
                        raise
            path.unlink()
            return sorted(names)

    def _names(self, id: str) -> set[str]:
        try:
            return set((self._folder / id).read_text().split())
        except FileNotFoundError:
            return set()


def _try_lock(file: int, mode: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, mode | fcntl.LOCK_NB)
        return True
    return False
