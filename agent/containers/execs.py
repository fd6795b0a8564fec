"""A process under a real `docker exec`: a shell, or a step that the launcher cannot serve."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.containers.engine import Engine, EngineError, Json, frames
from agent.containers.launcher import Process

Size = tuple[int, int]  # of a terminal: rows and columns

# The engine reports a process that it could not start as if that had printed this.
_NOT_STARTED = re.compile(
    rb"OCI runtime exec failed: (?:.*container process(?: caused)?: )?(?:exec: )?"
    rb"(.*?)(?:: unknown)?\s*"
)
_NOT_FOUND = re.compile(rb'".*": (executable file not found|stat .* no such file)')


@dataclass
class Exec:
    engine: Engine
    id: str
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    is_terminal: bool
    _is_missing: bool = False  # its program is

    async def output(self) -> AsyncIterator[tuple[bool, bytes]]:
        """Each piece, and whether it is from standard error."""
        is_first = True
        async for is_error, data in self._pieces():
            refusal, is_first = is_first and _NOT_STARTED.fullmatch(data), False
            if refusal and await self._never_started():
                self._is_missing = bool(_NOT_FOUND.match(refusal[1]))
                newline = b"\r\n" if self.is_terminal else b"\n"
                yield True, b"Cannot start the command: " + refusal[1] + newline
            else:
                yield is_error, data

    async def _pieces(self) -> AsyncIterator[tuple[bool, bytes]]:
        with suppress(ConnectionError):
            while self.is_terminal and (data := await self.reader.read(64 << 10)):
                yield False, data
        if not self.is_terminal:
            async for frame in frames(self.reader):
                yield frame

    async def send(self, data: bytes) -> None:
        """No data ends the input, unless that is a terminal. The process need not read it all."""
        with suppress(OSError):
            if not data and not self.is_terminal:
                self.writer.write_eof()
            elif not self.writer.is_closing():
                self.writer.write(data)
                await self.writer.drain()

    async def resize(self, size: Size) -> None:
        with suppress(EngineError):  # it has ended
            await self.engine.call(self.engine.api.exec_resize, self.id, *size)

    async def status(self) -> int:
        """For a missing program it is 127, as in a shell, whatever the engine's version says."""
        return 127 if self._is_missing else await self.engine.exit_status(self.id)

    async def _never_started(self) -> bool:
        state = await self._state()
        return state["ExitCode"] is not None and not state["Pid"]

    async def _state(self) -> Json:
        return dict(await self.engine.call(self.engine.api.exec_inspect, self.id))

    async def session(self) -> str | None:
        """Its pid in the container, which is also its session's id. None once it has ended."""
        while (state := await self._state())["ExitCode"] is None:
            with suppress(OSError):  # the pid is 0 until it has started
                status = Path(f"/proc/{state['Pid']}/status").read_bytes()
                return status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1].decode()
            if state["Pid"]:
                break
            await asyncio.sleep(0.01)
        return None


@asynccontextmanager
async def start(
    engine: Engine,
    container: str,
    process: Process,
    *,
    stdin: bool = False,
    size: Size | None = None,
    user: str = "",
) -> AsyncIterator[Exec]:
    exec_id = await engine.create_exec(
        container,
        list(process.argv),
        environment=dict(process.env),
        workdir=process.cwd,
        stdin=stdin,
        tty=bool(size),
        user=user,
    )
    async with engine.start_exec(exec_id, tty=bool(size)) as (reader, writer):
        running = Exec(engine, exec_id, reader, writer, bool(size))
        if size:
            await running.resize(size)
        yield running
