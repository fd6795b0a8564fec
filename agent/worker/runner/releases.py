"""Which release of GitHub's runner a host uses, and how it keeps that up to date."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

from pydantic import TypeAdapter, ValidationError

from agent.config import Settings
from agent.git.process import locked
from agent.protocol.errors import JobError
from agent.protocol.messages import Message
from agent.protocol.states import Cause
from agent.worker.downloads import Download, Shelf, architecture, fetch
from agent.worker.folder import write_whole

CHECK_SECONDS = 3600  # GitHub answers 60 anonymous requests an hour
RETRY_MINUTES = 5
WARN_SECONDS = 14 * 86400
OUTDATED_LIMIT_SECONDS = 30 * 86400  # GitHub then refuses it
MAX_LIST_BYTES = 16 << 20
_IN_USE = "runner/in-use.json"
_VERSION = r"[0-9]{1,6}\.[0-9]{1,6}\.[0-9]{1,6}"


class Published(Message):
    """A release, as GitHub's REST API lists it."""

    tag_name: str
    published_at: datetime | None = None
    prerelease: bool = False
    body: str | None = None

    @property
    def version(self) -> str:
        return self.tag_name.removeprefix("v")

    def sha256(self, platform: str) -> str | None:
        found = re.search(rf"<!-- BEGIN SHA {platform} -->([0-9a-f]{{64}})<", self.body or "")
        return found[1] if found else None


class _InUse(Message):
    outdated_since: float | None


class Installed(NamedTuple):
    folder: Path
    version: str
    outdated_since: float | None


def outdated_since(version: str, releases: Sequence[Published]) -> float | None:
    """GitHub counts from the first release that this one lacks."""
    newer = (r for r in releases if not r.prerelease and _numbers(r.version) > _numbers(version))
    return min((r.published_at.timestamp() for r in newer if r.published_at), default=None)


def warning(installed: Installed, now: float) -> str | None:
    if (since := installed.outdated_since) is None or now - since < WARN_SECONDS:
        return None
    day = time.strftime("%Y-%m-%d", time.gmtime(since + OUTDATED_LIMIT_SECONDS))
    return (
        f"Runner {installed.version} is out of date, and GitHub may refuse it from {day}. "
        'Set runner.version to a newer release or to "latest", and check that it downloads.'
    )


def outdated_seconds(state_dir: Path, now: float) -> float | None:
    """How long the runner last used has been behind. None if the host has used none."""
    try:
        since = _InUse.model_validate_json((state_dir / _IN_USE).read_bytes()).outdated_since
    except (OSError, ValidationError):
        return None
    return 0 if since is None else now - since


class Releases:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._wanted = settings.runner
        self._in_use = settings.state_dir / _IN_USE
        self._list = self._in_use.with_name("releases.json")
        self._lock = self._in_use.with_name("lock")
        self._shelf = Shelf(self._in_use.parent, "runner.download_url", RETRY_MINUTES)
        self._say = say
        self._held: int | None = None

    async def obtain(self) -> Installed:
        """No other worker removes the release until `close`."""
        self._shelf.create_folder()
        try:
            folder = self._wanted.folder
            installed = _local(folder) if folder else await self._downloaded()
        except JobError as error:
            raise JobError(f"Cannot get GitHub's runner: {error}.", Cause.RUNNER) from None
        in_use = _InUse(outdated_since=installed.outdated_since)
        async with locked(self._lock):
            write_whole(self._in_use, in_use.model_dump_json())
        return installed

    def refused(self) -> None:
        """There may be a release that we have not heard of, so the next job asks."""
        with suppress(FileNotFoundError):
            os.utime(self._list, (0, 0))

    def close(self) -> None:
        if self._held is not None:
            os.close(self._held)

    async def _downloaded(self) -> Installed:
        releases, trouble = await self._releases()
        try:
            version = self._choose(releases, trouble)
            await self._stock(version, releases, trouble)
        except JobError as error:
            kept = [folder.name for folder in self._shelf.ready.iterdir()]
            if self._wanted.version != "latest" or not kept:
                raise
            version = max(kept, key=_numbers)
            self._say(f"Staying on runner {version}: {error}.")
        self._held = os.open(folder := self._shelf.ready / version, os.O_RDONLY)
        fcntl.flock(self._held, fcntl.LOCK_SH)
        await asyncio.to_thread(self._remove_unused)
        return Installed(folder, version, outdated_since(version, releases))

    def _choose(self, releases: Sequence[Published], trouble: str | None) -> str:
        if self._wanted.version != "latest":
            return self._wanted.version
        if not (stable := [release.version for release in releases if not release.prerelease]):
            raise JobError(trouble or "runner.releases_url lists no release")
        return max(stable, key=_numbers)

    async def _stock(
        self, version: str, releases: Sequence[Published], trouble: str | None
    ) -> None:
        if (self._shelf.ready / version).exists():
            return
        platform = f"linux-{architecture()}"
        listed = next((r.sha256(platform) for r in releases if r.version == version), None)
        if not (sha256 := self._wanted.sha256.get(version, "").lower() or listed):
            cause = trouble or f"runner.releases_url has no checksum for {version}"
            raise JobError(f"{cause}. Set runner.version and runner.sha256")
        base = self._wanted.download_url.rstrip("/")
        url = f"{base}/v{version}/actions-runner-{platform}-{version}.tar.gz"
        await self._shelf.stock(Download("runner", version, url, sha256, _extract), self._say)

    async def _releases(self) -> tuple[list[Published], str | None]:
        """The last list that could be had, and why there is no newer one."""
        form, known, trouble = TypeAdapter(list[Published]), [], None
        async with locked(self._lock):
            with suppress(FileNotFoundError, ValidationError):
                known = form.validate_json(self._list.read_bytes())
                fresh = time.time() - self._list.stat().st_mtime < CHECK_SECONDS
                if fresh and (known or self._wanted.version in self._wanted.sha256):
                    return known, None
            chunks = fetch(self._wanted.releases_url, "runner.releases_url", MAX_LIST_BYTES)
            try:
                listed = form.validate_json(b"".join([chunk async for chunk in chunks]))
                known = [release for release in listed if re.fullmatch(_VERSION, release.version)]
            except ValidationError:
                trouble = "runner.releases_url did not answer with a list of releases"
            except JobError as error:
                trouble = str(error)
            write_whole(self._list, form.dump_json(known).decode())
        return known, trouble

    def _remove_unused(self) -> None:
        for folder in self._shelf.ready.iterdir():
            with suppress(OSError):  # a job is using it, or another worker has removed it
                handle = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder.rename(self._list.with_name(f"{folder.name}.old")))
                finally:
                    os.close(handle)


def _local(folder: Path) -> Installed:
    with suppress(OSError):
        about = (folder / "bin/Runner.Listener.deps.json").read_text()
        found = re.search(rf'"Runner.Listener/({_VERSION})"', about)
        if found and (folder / "externals").is_dir():
            return Installed(folder, found[1], None)
    raise JobError(f"runner.folder is {folder}, which holds no release. Unpack one there")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _extract(archive: IO[bytes], folder: Path) -> None:
    command = ["tar", "-xzf", "-", "--no-same-owner", "--same-permissions", "-C", str(folder)]
    done = subprocess.run(command, stdin=archive, capture_output=True, text=True, check=False)
    if done.returncode:
        raise JobError(f"it cannot be unpacked ({done.stderr.strip().splitlines()[0]})")
    os.sync()  # or a power cut could leave a release that looks whole
