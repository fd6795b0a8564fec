"""The job's socket, where hook.js brings the runner's requests.

A request is one line of JSON. The answer is frames of a tag, a length and data: output, and last
an ending. A hook that stops sending, or dies, cancels its request.
"""

import asyncio
import json
import os
import struct
import sys
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NamedTuple

from agent.containers.engine import Json
from agent.containers.sandbox import Consumer
from agent.protocol.errors import AgentError
from agent.protocol.frames import Kind
from agent.protocol.places import socket_address
from agent.protocol.waiting import first_of
from agent.worker.masking import Masker
from agent.worker.runner.requests import MAX_REQUEST_BYTES, Request, parse_request
from agent.worker.spool import Spool

MAX_CONNECTIONS = 8
MAX_UNSENT_BYTES = 1 << 20
_HEADER = struct.Struct("!BI")
_OUTPUT, _ENDING = 1, 2
_COMMANDS = {Kind.WARNING: b"::warning::", Kind.ERROR: b"::error::"}


class Ending(NamedTuple):
    status: int = 0
    response: Json | None = None  # for the runner's response file


class StepLog(Spool):
    """Goes to the step's log on GitHub, and never to ours: only the runner knows the job's secrets,
    so only it can mask them. What is said between steps waits for the next."""

    def __init__(self) -> None:
        super().__init__(Path(os.devnull), Masker(), sys.maxsize, lambda: None)
        self._hook: asyncio.StreamWriter | None = None
        self._waiting: deque[bytes] = deque(maxlen=100)

    def turn_to(self, hook: asyncio.StreamWriter) -> None:
        self._hook = hook
        while self._waiting:
            _send(hook, _OUTPUT, self._waiting.popleft())

    def consumer(self) -> Consumer:
        """For a process of this step. What it prints once the step has ended is dropped."""
        hook = self._hook
        assert hook

        async def consume(chunks: AsyncIterator[bytes]) -> None:
            async for chunk in chunks:
                _send(hook, _OUTPUT, chunk)
                with suppress(ConnectionError):
                    await hook.drain()

        return consume

    def _append(self, kind: Kind, data: bytes) -> None:
        hook, line = self._hook, _line(kind, data)
        if hook is None or hook.is_closing():
            self._waiting.append(line)
        elif hook.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
            _send(hook, _OUTPUT, line)


class HookServer:
    """Serves one request at a time, which is how the runner makes them."""

    def __init__(self, handle: Callable[[Request], Awaitable[Ending]], log: StepLog) -> None:
        self._handle = handle
        self._log = log
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self, path: Path) -> AsyncIterator[None]:
        with socket_address(path) as address:
            server = await asyncio.start_unix_server(self._accept, address, limit=MAX_REQUEST_BYTES)
        path.chmod(0o666)  # only the runner's container has it, and its user may be anyone
        try:
            yield
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._tasks) >= MAX_CONNECTIONS:
            writer.close()
            return
        self._tasks.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            try:
                line = await reader.readuntil()
            except asyncio.LimitOverrunError:
                _refuse(writer, f"A hook's request may hold {MAX_REQUEST_BYTES:,} bytes.")
            else:
                await first_of(self._answer(line, writer), reader.read(1))

    async def _answer(self, line: bytes, writer: asyncio.StreamWriter) -> None:
        async with self._turn:
            self._log.turn_to(writer)
            try:
                ending = await self._handle(parse_request(line))
            except AgentError as error:
                _refuse(writer, str(error))
            except Exception as error:
                traceback.print_tb(error.__traceback__)  # its message might quote a secret
                _refuse(writer, f"Fleet Agent's worker failed: {error!r}")
            else:
                _end(writer, ending)


def _line(kind: Kind, text: bytes) -> bytes:
    """Only the first line is an annotation: the runner masks a secret as it is, not escaped."""
    return _COMMANDS.get(kind, b"") + text + b"\n"


def _refuse(hook: asyncio.StreamWriter, why: str) -> None:
    _send(hook, _OUTPUT, _line(Kind.ERROR, why.encode(errors="replace")))
    _end(hook, Ending(1))


def _end(hook: asyncio.StreamWriter, ending: Ending) -> None:
    _send(hook, _ENDING, json.dumps(ending._asdict()).encode())
    hook.close()


def _send(hook: asyncio.StreamWriter, tag: int, data: bytes) -> None:
    if not hook.is_closing():
        hook.write(_HEADER.pack(tag, len(data)) + data)
