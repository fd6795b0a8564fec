"""Named pipes between the worker and a container, which spare a step the engine's round trips."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path

PIPE_BYTES = 1 << 20


class Fifo:
    """Our end of a pipe. The job sees its folder read-only, so it cannot swap it for a link."""

    def __init__(self, path: Path, flags: int) -> None:
        os.mkfifo(path)
        os.chmod(path, 0o666)  # for the image's user; the job's folder keeps the host's users out
        self.path = path
        self.wanted = asyncio.Event()  # set while the consumer of `chunks` waits for the next
        self._fd = os.open(path, flags | os.O_NONBLOCK)
        with suppress(PermissionError):  # a user's pipes have a quota, and a small pipe works too
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    async def chunks(self) -> AsyncIterator[bytes]:
        """What is written, until the last writer has gone."""
        loop = asyncio.get_running_loop()
        try:
            while True:
                # Wait first: before any writer has come, a read looks like the end.
                self.wanted.set()
                await self._ready(loop.add_reader, loop.remove_reader)
                self.wanted.clear()
                with suppress(BlockingIOError):
                    if not (chunk := os.read(self._fd, PIPE_BYTES)):
                        return
                    yield chunk
        finally:
            self.close()

    async def write(self, data: bytes) -> None:
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                await self._ready(loop.add_writer, loop.remove_writer)

    async def feed(self, chunks: AsyncIterable[bytes]) -> None:
        try:
            async for chunk in chunks:
                await self.write(chunk)
        finally:
            self.close()

    async def _ready(self, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
        ready, fd = asyncio.Event(), self._fd
        watch(fd, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(fd)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            self.path.unlink(missing_ok=True)
