"""Moves trees of files into and out of a job's container.

The job's own `find` and `tar` do the work, so files are read and made as its user, and no link
leads out of the container. They may be GNU's or BusyBox's.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence

from agent.containers.launcher import Process
from agent.containers.sandbox import Consumer
from agent.protocol.errors import JobError
from agent.worker import tars
from agent.worker.containers import JobContainers
from agent.workflow.globs import Globs

MAX_PATHS = 2_000_000  # that patterns may match; what is in a cached folder does not count

Sink = Callable[[bytes], Awaitable[None]]

_NOT_FOUND = 127
_CHANGED = 1  # GNU tar: a file changed while it was read
_BATCH = 500
_HARMLESS = (b"No such file or directory", b"Not a directory", b"File system loop detected")
# Build tools compare times to the nanosecond, which only this format keeps.
_EXACT_TIMES = ["--format=posix", "--pax-option=delete=atime,delete=ctime"]


async def shell(
    containers: JobContainers,
    failure: str,
    script: str,
    *arguments: str,
    stdin: AsyncIterable[bytes] | None = None,
) -> str:
    """The end of a script's output. If it fails, the error starts with `failure`."""
    process = Process(["sh", "-c", script, "sh", *arguments], "/")
    status, said = await containers.capture(process, stdin=stdin)
    if status:
        raise JobError(f"{failure}: {said or f'exit status {status}'}")
    return said


async def unpack(
    containers: JobContainers, tar: AsyncIterable[bytes], folder: str, *, fresh: bool = False
) -> None:
    """With `fresh`, files get the present time. If the image has no `tar`, the engine unpacks."""
    failure = f"Cannot unpack into {folder}"
    probe = 'mkdir -p "$1" && if command -v tar >/dev/null; then echo tar; else id -u; id -g; fi'
    if (said := await shell(containers, failure, probe, folder)).endswith("tar"):
        # tar stops at its end mark. What follows tells whether the stream was whole.
        script = f'tar -xo{"m" * fresh}f - -C "$1" && exec cat >/dev/null'
        await shell(containers, failure, script, folder, stdin=tar)
        return

    uid, gid = map(int, said.split()[-2:])
    with tempfile.TemporaryFile(dir=containers.sandbox.pipes) as file:
        async for chunk in tar:
            file.write(chunk)
        mtime = int(time.time()) if fresh else None
        # The engine would make these folders root's.
        omitted = sorted(await asyncio.to_thread(tars.adopt, file, uid, gid, mtime))
        for start in range(0, len(omitted), _BATCH):
            script = 'cd "$1" && shift && mkdir -p -- "$@"'
            await shell(containers, failure, script, folder, *omitted[start : start + _BATCH])
        engine = containers.sandbox.engine
        await engine.call(engine.api.put_archive, containers.sandbox.container, folder, file)


async def search(
    containers: JobContainers, globs: Globs, *, folders: bool, hidden: bool = True
) -> list[str]:
    """The paths that match, through links, each folder before what is in it.

    Without `folders`, only regular files count.
    """
    found: list[str] = []

    async def collect(chunks: AsyncIterator[bytes]) -> None:
        held, previous, matched = b"", "", False
        async for chunk in chunks:
            *records, held = (held + chunk).split(b"\0")
            for path in map(os.fsdecode, records):
                is_folder = path == previous  # `find` names a folder twice, to say that it is one
                if not (is_folder and matched):
                    matched = globs.matches(path, is_folder=is_folder)
                    found.extend([path] * matched)
                previous = path
            if max(len(found), len(held)) > MAX_PATHS:
                raise JobError(f"Over {MAX_PATHS:,} paths match. Put them in an archive first.")

    for root in globs.roots:
        argv = _find_command(globs, root, folders, hidden)
        status, complaints = await _run(containers, argv, "/", collect)
        if status and not complaints.only_harmless:
            raise JobError(f"Cannot search {root}: {complaints}")
    return found


def _find_command(globs: Globs, root: str, folders: bool, hidden: bool) -> list[str]:
    """Debian's BusyBox has no -printf."""
    argv = ["find", "-L", root]
    if (depth := globs.depth(root)) is not None:
        argv += ["-maxdepth", str(depth)]
    argv += [word for outline in globs.outlines(root) for word in ("!", "-path", outline)]
    argv += ["-prune", "-o"] if hidden else ["-prune", "-o", "-name", ".*", "-prune", "-o"]
    if folders:
        return [*argv, "!", "-type", "l", "-print0", "-type", "d", "-print0"]
    return [*argv, "-type", "f", "-print0"]


async def pack(
    containers: JobContainers, folder: str, paths: Sequence[str], sink: Sink, *, faithful: bool
) -> None:
    """Writes a tar of the paths, which are named in it as they are seen from `folder`.

    A `faithful` one keeps links and exact times, and fails if a file changes meanwhile. Any other
    holds what the links lead to.
    """
    _, version = await containers.capture(Process(["sh", "-c", "tar --version"], "/"))
    is_gnu = "GNU tar" in version
    if is_gnu:
        argv = ["tar", "-cf", "-", "-b", "512", "--numeric-owner", "--no-unquote"]
        argv += _EXACT_TIMES if faithful else ["--format=gnu", "-h", "--hard-dereference"]
        argv += ["--null", "-T", "-"]
    else:  # not every BusyBox has -T
        argv = ["xargs", "-0", "tar", "-cf" if faithful else "-chf", "-"]

    async def listing() -> AsyncIterator[bytes]:
        cut = len(folder.rstrip("/"))
        for start in range(0, len(paths), _BATCH):
            yield os.fsencode("".join(f".{path[cut:]}\0" for path in paths[start : start + _BATCH]))

    async def forward(chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks if is_gnu else tars.joined(chunks):
            await sink(chunk)

    status, complaints = await _run(containers, argv, folder, forward, listing())
    if status and not (is_gnu and status == _CHANGED and not faithful):
        raise JobError(f"Cannot pack the files: {complaints}")


class _Complaints:
    """A program's standard error, of which the first lines that matter are kept."""

    def __init__(self) -> None:
        self._serious: list[bytes] = []
        self._harmless: list[bytes] = []

    async def read(self, chunks: AsyncIterator[bytes]) -> None:
        held = b""
        async for chunk in chunks:
            *lines, held = (held[-4096:] + chunk).split(b"\n")
            for line in lines:
                kept = self._harmless if any(h in line for h in _HARMLESS) else self._serious
                if len(kept) < 3:
                    kept.append(line[:1000])

    @property
    def only_harmless(self) -> bool:
        return bool(self._harmless) and not self._serious

    def __str__(self) -> str:
        lines = [*self._harmless, *self._serious] or [b"it was killed"]
        return b"; ".join(lines).decode(errors="replace")


async def _run(
    containers: JobContainers,
    argv: list[str],
    cwd: str,
    stdout: Consumer,
    stdin: AsyncIterable[bytes] | None = None,
) -> tuple[int, _Complaints]:
    complaints = _Complaints()
    process = Process(["sh", "-c", '"$@"', "sh", *argv], cwd, {"LC_ALL": "C"})
    status = await containers.sandbox.run(process, complaints.read, stdin=stdin, stdout=stdout)
    if status == _NOT_FOUND:
        raise JobError(
            f"Saving files needs `find` and `tar` in the job's image ({complaints}). "
            "Install them in an earlier step, or use another image."
        )
    return status, complaints
