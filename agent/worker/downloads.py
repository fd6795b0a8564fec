"""Programs that a host downloads once, checks, and lends to its jobs."""

import asyncio
import hashlib
import platform
import shutil
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import aiohttp

from agent.containers.engine import uninterrupted
from agent.git.process import locked
from agent.protocol.errors import JobError

MAX_DOWNLOAD_BYTES = 1 << 30
_TIMEOUT = aiohttp.ClientTimeout(total=1800, connect=10, sock_read=30)
_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}


class Download(NamedTuple):
    title: str
    version: str
    url: str
    sha256: str
    unpack: Callable[[IO[bytes], Path], None]  # into an empty folder


class Shelf:
    """Shared by all workers. `ready`/VERSION is whole and checked, or is not there."""

    def __init__(self, folder: Path, setting: str, retry_minutes: int) -> None:
        self.ready = folder / "ready"
        self._folder = folder
        self._setting = setting  # the one that holds the address
        self._retry_minutes = retry_minutes  # or each job of an offline host waits for a timeout

    def create_folder(self) -> None:
        self.ready.mkdir(parents=True, exist_ok=True)
        self.ready.chmod(0o755)

    async def stock(self, wanted: Download, report: Callable[[str], None]) -> None:
        if (target := self.ready / wanted.version).exists():
            return
        key = hashlib.sha256(f"{wanted.url} {wanted.sha256}".encode()).hexdigest()[:16]
        failure, minutes = self._folder / f"failed-{key}", self._retry_minutes
        async with locked(self._folder / f"{wanted.version}.lock"):
            if target.exists():
                return
            with suppress(FileNotFoundError):
                if time.time() - failure.stat().st_mtime < minutes * 60:
                    raise JobError(f"{failure.read_text()}, within the last {minutes} minutes")
            report(f"Downloading {wanted.title} {wanted.version}")
            with TemporaryFile(dir=self._folder) as archive:
                try:
                    await self._download(wanted, archive)
                except JobError as error:
                    failure.write_text(str(error))
                    raise
                await uninterrupted(asyncio.to_thread(self._unpack, wanted, archive))

    async def _download(self, wanted: Download, file: IO[bytes]) -> None:
        digest = hashlib.sha256()
        async with aclosing(fetch(wanted.url, self._setting, MAX_DOWNLOAD_BYTES)) as chunks:
            async for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != wanted.sha256:
            raise JobError(f"the download from {self._setting} has the wrong checksum")

    def _unpack(self, wanted: Download, archive: IO[bytes]) -> None:
        shutil.rmtree(draft := self._folder / f"{wanted.version}.draft", ignore_errors=True)
        draft.mkdir()
        archive.seek(0)
        wanted.unpack(archive, draft)
        draft.chmod(0o755)
        draft.rename(self.ready / wanted.version)


def architecture() -> str:
    if not (name := _ARCHITECTURES.get(platform.machine())):
        raise JobError(f"there is no download for {platform.machine()}")
    return name


async def fetch(url: str, setting: str, limit: int) -> AsyncGenerator[bytes, None]:
    """Errors name the setting and leave the URL out, since a mirror's may hold a password."""
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
            session.get(url) as response,
        ):
            if not response.ok:
                raise JobError(f"{setting} answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                if response.content.total_bytes > limit:
                    raise JobError(f"{setting} sent more than {limit:,} bytes")
                yield chunk
    except (aiohttp.ClientError, TimeoutError) as error:
        raise JobError(f"{setting} cannot be reached ({type(error).__name__})") from None
