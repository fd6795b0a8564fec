"""Where an action's files come from: the job's workspace, a repository, or an override."""

import asyncio
import posixpath
import secrets
import tarfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

from agent.containers.launcher import Process
from agent.git import dotgit
from agent.git.mirror import Mirrors
from agent.git.process import CommandError, stream
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.containers import JobContainers
from agent.worker.folder import WORK
from agent.worker.once import Once
from agent.worker.site import Site
from agent.worker.tail import Tail
from agent.worker.transfer import unpack
from agent.workflow.model import RemoteAction

MAX_FILE_BYTES = 1 << 20  # of an action.yml or a Dockerfile
MAX_ARCHIVE_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20


class Source(Protocol):
    """A tree of files. Paths are normal, and relative to its root."""

    root: str  # where the job finds the tree, once it is installed

    async def read(self, path: str) -> bytes | None: ...

    async def archive(self, folder: str) -> tuple[Path, str]:
        """A tar on the host, and the path of `folder` in it."""

    async def install(self) -> None: ...


class Workspace:
    def __init__(self, site: Site, containers: JobContainers, root: str = "") -> None:
        self.root = root or site.workspace
        self._site = site
        self._containers = containers

    async def read(self, path: str) -> bytes | None:
        return self._site.folder.read(f"{self.root}/{path}", MAX_FILE_BYTES)

    async def archive(self, folder: str) -> tuple[Path, str]:
        """The job's own `tar` makes it, so no link leads to a file of the host."""
        file, complaint = _new_archive(self._site), Tail(self._site.log.masker)
        process = Process(["tar", "-cf", "-", "."], f"{self.root}/{folder}")
        if await self._containers.sandbox.run(
            process, complaint.take, stdout=lambda chunks: _save(chunks, file, folder), beside=True
        ):
            raise JobError(f"Cannot read ./{folder}: {complaint}")
        return file, "."

    async def install(self) -> None:
        """It is there already."""


class Package:
    """This job's own copy of a repository. What the job changes is a copy of that again."""

    def __init__(self, file: Path, root: str, containers: JobContainers) -> None:
        self.root = root
        self._file = file
        self._containers = containers
        self._installed = False

    async def read(self, path: str) -> bytes | None:
        return await asyncio.to_thread(read_member, self._file, path)

    async def archive(self, folder: str) -> tuple[Path, str]:
        return self._file, folder

    async def install(self) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            with self._file.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk

        if not self._installed:
            await unpack(self._containers, chunks(), self.root)
            self._installed = True


class Packages:
    """Fetches each repository once for each ref, however many of its actions the job uses."""

    def __init__(self, site: Site, containers: JobContainers) -> None:
        self._site = site
        self._containers = containers
        self._mirrors = Mirrors(site.settings.state_dir / "mirrors", site.settings.actions.base_url)
        self._fetched: Once[Package] = Once()

    async def get(self, uses: RemoteAction) -> Package:
        return await self._fetched.get((uses.repository, uses.ref), lambda: self._fetch(uses))

    async def _fetch(self, uses: RemoteAction) -> Package:
        site, name = self._site, f"{uses.repository}@{uses.ref}"
        if folder := find_override(uses, site.settings.actions.overrides):
            origin, tar = "this host's override", _tar_of(folder)
        else:
            server = site.settings.actions.base_url.rstrip("/")
            is_home = site.assignment.home(server) == server
            token = (is_home and site.assignment.secrets.get("GITHUB_TOKEN")) or None
            commit = await self._mirrors.resolve(uses.repository, uses.ref, token)
            origin, tar = f"commit {commit}", self._mirrors.archive(uses.repository, commit, token)
        async with aclosing(tar):
            await _save(tar, file := _new_archive(site), name)
        site.log.note(f"Fetched {name}: {origin}")
        return Package(file, f"{WORK}/_actions/{uses.repository}/{uses.ref}", self._containers)


def find_override(uses: RemoteAction, overrides: Mapping[str, Path]) -> Path | None:
    folders = {name.lower(): folder for name, folder in overrides.items()}
    repository = uses.repository.lower()
    return folders.get(f"{repository}@{uses.ref.lower()}") or folders.get(repository)


def read_member(archive: Path, path: str) -> bytes | None:
    """A link is followed within the archive, and nowhere else."""
    with tarfile.open(archive, "r:") as tar:
        member = next((m for m in tar if posixpath.normpath(m.name) == path), None)
        try:
            file = tar.extractfile(member) if member else None
        except (KeyError, RecursionError):
            return None
        content = file.read(MAX_FILE_BYTES + 1) if file else None
    if content and len(content) > MAX_FILE_BYTES:
        raise JobError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes.", Cause.WORKFLOW)
    return content


async def _tar_of(folder: Path) -> AsyncGenerator[bytes, None]:
    command = ["tar", "--create", "--hard-dereference", "--exclude=.git", "-C", str(folder), "."]
    try:
        async with aclosing(stream(command, dotgit.isolated_env())) as chunks:
            async for chunk in chunks:
                yield chunk
    except CommandError as error:
        raise JobError(f"Cannot read {folder}: {error}. Check actions.overrides.") from None


def _new_archive(site: Site) -> Path:
    return site.folder.path / f"{secrets.token_hex(8)}.tar"


async def _save(chunks: AsyncIterable[bytes], path: Path, name: str) -> None:
    with path.open("wb") as file:
        async for chunk in chunks:
            file.write(chunk)
            if file.tell() > MAX_ARCHIVE_BYTES:
                raise JobError(
                    f"The files of {name} are over the limit of {MAX_ARCHIVE_BYTES >> 30} GiB. "
                    "Give the action a smaller folder or repository of its own.",
                    Cause.WORKFLOW,
                )
