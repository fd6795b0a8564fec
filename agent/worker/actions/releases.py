"""The releases of Node that the agent supplies, and the folder where a host keeps them."""

import asyncio
import hashlib
import os
import platform
import shutil
import tarfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import aiohttp

from agent.git.process import locked
from agent.protocol.errors import JobError

RETRY_SECONDS = 3600  # an offline host must not make each job wait for a timeout
MAX_DOWNLOAD_BYTES = 256 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=1800, connect=10, sock_read=30)
_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}


class Release(NamedTuple):
    version: str
    sha256: Mapping[str, str]  # of its .tar.gz, by architecture, as in its SHASUMS256.txt


RELEASES = {
    20: Release(
        "v20.20.2",
        {
            "x64": "19e56f0825510207dd904f087fe52faa0a4eb6b2aab5f0ea7a33830d04888b8b",
            "arm64": "47ef73d543ecf6eb19435f6c03a0ac4809b3bf0dd6b26c7c571efc2a6572a74d",
        },
    ),
    24: Release(
        "v24.19.0",
        {
            "x64": "f625d97cd707df4ff96254916fbc5ff014f09c09effe5a1e0ca8f6d41a8789d4",
            "arm64": "d28c8a5bf0a808f0ed434a1dce8c54ae98f0371c0bd86ac58abc613f73e6643f",
        },
    ),
}


class Downloads:
    """Shared by all workers. `ready`/VERSION/node is whole and checked, or is not there."""

    def __init__(self, folder: Path, base_url: str) -> None:
        self.ready = folder / "ready"
        self._folder = folder
        self._base_url = base_url.rstrip("/")

    def create_folder(self) -> None:
        self.ready.mkdir(parents=True, exist_ok=True)
        self.ready.chmod(0o755)

    async def get(self, release: Release, report: Callable[[str], None]) -> None:
        target = self.ready / release.version
        if target.exists():
            return
        if not (architecture := _ARCHITECTURES.get(platform.machine())):
            raise JobError(f"there is no download for {platform.machine()}")
        name = f"node-{release.version}-linux-{architecture}"
        url = f"{self._base_url}/{release.version}/{name}.tar.gz"
        failure = self._folder / f"failed-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        async with locked(self._folder / f"{release.version}.lock"):
            if target.exists():
                return
            with suppress(FileNotFoundError):
                if time.time() - failure.stat().st_mtime < RETRY_SECONDS:
                    raise JobError(f"{failure.read_text()}, when it was tried in the last hour")
            report(f"Downloading Node {release.version}")
            with TemporaryFile(dir=self._folder) as archive:
                try:
                    await _download(url, release.sha256[architecture], archive)
                except JobError as error:
                    failure.write_text(str(error))
                    raise
                draft = self._folder / f"{release.version}.draft"
                await asyncio.to_thread(_extract, archive, f"{name}/bin/node", draft)
                draft.rename(target)


async def _download(url: str, sha256: str, file: IO[bytes]) -> None:
    """Errors leave the URL out, since a mirror's may hold a password."""
    digest = hashlib.sha256()
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
            session.get(url) as response,
        ):
            if not response.ok:
                raise JobError(f"actions.node_url answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    break
    except (aiohttp.ClientError, TimeoutError) as error:
        raise JobError(f"actions.node_url cannot be reached ({type(error).__name__})") from None
    if digest.hexdigest() != sha256:
        raise JobError("the download from actions.node_url has the wrong checksum")


def _extract(archive: IO[bytes], member: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    archive.seek(0)
    with tarfile.open(fileobj=archive, mode="r|gz") as tar, (folder / "node").open("wb") as target:
        source = tar.extractfile(next(entry for entry in tar if entry.name == member))
        assert source
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
    for path in (folder, folder / "node"):
        path.chmod(0o755)
