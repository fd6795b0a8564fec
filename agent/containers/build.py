"""Building an image: the context that the engine is sent, and the call."""

import json
import posixpath
import tarfile
from collections.abc import AsyncIterator, Mapping
from io import BytesIO
from pathlib import PurePosixPath
from typing import IO

import aiohttp
from docker.utils.build import PatternMatcher

from agent.containers.engine import GONE, Engine, EngineError
from agent.containers.sandbox import Consumer
from agent.protocol.errors import JobError

MAX_CONTEXT_BYTES = 1 << 30
MAX_CONTEXT_FILES = 200_000
_DOCKERFILE = ".fleet.Dockerfile"
_CPU_PERIOD = 100_000


def write_context(
    source: tarfile.TarFile, folder: str, dockerfile: str, ignore: str, target: IO[bytes]
) -> None:
    """Copies `folder` from one tar to another. Links stay links, and nothing touches our disk."""
    lines = (line.strip() for line in ignore.splitlines())
    ignored = PatternMatcher([line for line in lines if line and not line.startswith("#")])

    def inside(name: str) -> str | None:
        path = PurePosixPath(posixpath.normpath(name))
        if path.is_absolute() or ".." in path.parts or not path.is_relative_to(folder):
            return None
        relative = str(path.relative_to(folder))
        left_out = relative == "." or ignored.matches(relative)  # type: ignore[arg-type]
        return None if left_out else relative

    with tarfile.open(fileobj=target, mode="w") as context:
        for count, member in enumerate(source):
            if count >= MAX_CONTEXT_FILES or target.tell() + member.size > MAX_CONTEXT_BYTES:
                raise JobError(
                    f"An action's build context may hold {MAX_CONTEXT_FILES:,} files and "
                    f"{MAX_CONTEXT_BYTES >> 30} GiB. Move its Dockerfile to a smaller folder."
                )
            if member.isdev() or not (name := inside(member.name)):
                continue
            entry = tarfile.TarInfo(name)
            entry.mode, entry.mtime = member.mode, member.mtime
            if member.isdir() or member.issym():
                entry.type, entry.linkname = member.type, member.linkname
                context.addfile(entry)
            elif content := source.extractfile(member):  # also of a hard link
                entry.size = content.seek(0, 2)
                content.seek(0)
                context.addfile(entry, content)
        # Last, so that they replace any of the context's. The engine hides what is listed here.
        for name, text in ((_DOCKERFILE, dockerfile), (".dockerignore", _HIDDEN)):
            (entry := tarfile.TarInfo(name)).size = len(data := text.encode())
            context.addfile(entry, BytesIO(data))


_HIDDEN = f"{_DOCKERFILE}\n.dockerignore\n"


async def build(
    engine: Engine,
    context: IO[bytes],
    output: Consumer,
    *,
    network: str,
    cpus: float | None,
    memory_bytes: int | None,
) -> str:
    """The new image's id. Cancelling closes the connection, which ends the build."""
    query: Mapping[str, str | int] = {
        "version": 1,  # BuildKit cannot join a network of ours
        "nocache": 1,  # a layer that another job built may have had other things behind its names
        "forcerm": 1,
        "dockerfile": _DOCKERFILE,
        "networkmode": network,
        "memory": memory_bytes or 0,
        "memswap": memory_bytes or 0,
        "cpuperiod": _CPU_PERIOD,
        "cpuquota": round((cpus or 0) * _CPU_PERIOD),
    }
    image = ""

    async def follow(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        nonlocal image
        async for line in response.content:
            match json.loads(line):
                case {"error": problem} | {"message": problem}:
                    raise EngineError(problem)
                case {"stream": text}:
                    yield text.encode(errors="replace")
                case {"aux": {"ID": built}}:
                    image = built

    local = engine.address.scheme == "unix"
    connector = aiohttp.UnixConnector(engine.address.path) if local else None
    url = f"http://{'docker' if local else engine.address.netloc}/v{engine.api.api_version}/build"
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 20
            ) as session,
            session.post(
                url, params=query, data=context, headers={"Content-Type": "application/x-tar"}
            ) as response,
        ):
            await output(follow(response))
    except aiohttp.ClientError as error:
        raise EngineError(GONE) from error
    return image
