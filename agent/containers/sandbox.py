"""A running container, and the processes that we start in it."""

import asyncio
import itertools
import os
import struct
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from agent.containers import launcher
from agent.containers.engine import Engine, EngineError, Json, uninterrupted
from agent.containers.fifo import Fifo
from agent.containers.launcher import Process
from agent.protocol.errors import JobError

Consumer = Callable[[AsyncIterator[bytes]], Coroutine[Any, Any, None]]

START_SECONDS = 30
# After a process exits, something that it left in the background may still hold its output open.
# We wait this long for the end, then move on and go on reading.
LINGER_SECONDS = 0.25
_EXEC_HEADER = struct.Struct("!BxxxI")


class Grace(NamedTuple):
    """Seconds that processes get to exit after each signal."""

    interrupt: float
    terminate: float


class Sandbox:
    """Runs one process at a time. Cancelling `run` stops the process before it returns."""

    def __init__(self, engine: Engine, pipes: Path, grace: Grace) -> None:
        self.engine = engine
        self.container = ""
        self.env: dict[str, str] = {}  # what every process starts with
        self._pipes = pipes
        self._grace = grace
        self._numbers = itertools.count(1)
        self._requests = Fifo(pipes / "requests", os.O_RDWR)
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._readers: set[asyncio.Task[None]] = set()
        self._launcher_is_exact = False

    @classmethod
    async def start(
        cls, engine: Engine, name: str, config: Json, image: Json, pipes: Path, grace: Grace
    ) -> Self:
        """`config` must mount `pipes` at `launcher.PIPES` and start `launcher.ENTRYPOINT`."""
        self = cls(engine, pipes, grace)
        self._read(self._listen, Fifo(pipes / "replies", os.O_RDONLY).chunks())
        await self._requests.write(launcher.HELLO.encode())
        for variable in (*(image["Config"].get("Env") or ()), *config["Env"]):
            key, _, self.env[key] = variable.partition("=")
        try:
            self.container = await engine.start(name, config)
            setsid = await asyncio.wait_for(self._reply("ready"), START_SECONDS)
        except (EngineError, TimeoutError) as error:
            hint = " A job's image needs `sh` on its PATH." if '"sh"' in str(error) else ""
            cause = str(error) or "its `sh` did not answer."
            raise EngineError(f"Cannot start {config['Image']}: {cause}{hint}") from error
        self._launcher_is_exact = bool(setsid) and all(map(launcher.can_export, self.env))
        return self

    async def run(
        self,
        process: Process,
        output: Consumer,
        *,
        stdin: AsyncIterable[bytes] | None = None,
        stdout: Consumer | None = None,
    ) -> int:
        """`output` gets standard error, and standard output unless `stdout` does."""
        if any("\0" in text for text in (*process.argv, process.cwd, *process.env.values())):
            raise JobError("A variable or an argument holds a NUL byte, which no process can take.")
        exact = self._launcher_is_exact and all(map(launcher.can_export, process.env))
        try:
            return await (self._launch if exact else self._exec)(process, output, stdin, stdout)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def stop_all(self) -> None:
        await self._stop("all")

    async def close(self) -> None:
        """Call once the container is gone: takes in the last output."""
        self._requests.close()
        if self._readers:
            await asyncio.wait(self._readers, timeout=LINGER_SECONDS)
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _launch(
        self,
        process: Process,
        output: Consumer,
        stdin: AsyncIterable[bytes] | None,
        stdout: Consumer | None,
    ) -> int:
        number = next(self._numbers)
        log = Fifo(self._pipes / f"{number}.log", os.O_RDONLY)
        data = Fifo(self._pipes / f"{number}.out", os.O_RDONLY) if stdout else log
        source = Fifo(self._pipes / f"{number}.in", os.O_RDWR) if stdin else None
        request = launcher.request(
            process,
            stdin=source.path.name if source else None,
            stdout=data.path.name,
            stderr=log.path.name,
        )
        reader = self._read(output, log.chunks())

        async def begin() -> str:
            await self._requests.write(request.encode(errors="surrogateescape"))
            return await self._reply("pid")

        # Shielded, so that requests and replies stay in step whenever we are cancelled.
        started = asyncio.create_task(begin())
        ended = asyncio.create_task(self._exit_after(started))
        try:
            await asyncio.shield(started)
            async with asyncio.TaskGroup() as streams:
                feeder = streams.create_task(source.feed(stdin)) if source and stdin else None
                if stdout:
                    streams.create_task(stdout(data.chunks()))
                status = await asyncio.shield(ended)
                if feeder:
                    feeder.cancel()
        finally:
            if not ended.done():
                await uninterrupted(self._end(started, ended))
            await asyncio.wait([reader], timeout=LINGER_SECONDS)
        if reader.done():
            reader.result()
        return status

    async def _exit_after(self, started: asyncio.Task[str]) -> int:
        await started
        return int(await self._reply("exit"))

    async def _end(self, started: asyncio.Task[str], ended: asyncio.Task[int]) -> None:
        """Stop a launched process, or failing that the container."""
        with suppress(EngineError):
            try:
                await self._stop(await asyncio.wait_for(asyncio.shield(started), START_SECONDS))
                await asyncio.wait_for(ended, 5)
            except (EngineError, TimeoutError):
                await self.engine.call(self.engine.api.kill, self.container)

    async def _exec(
        self,
        process: Process,
        output: Consumer,
        stdin: AsyncIterable[bytes] | None,
        stdout: Consumer | None,
    ) -> int:
        exec_id = await self.engine.create_exec(
            self.container,
            list(process.argv),
            environment=dict(process.env),
            workdir=process.cwd,
            stdin=stdin is not None,
        )
        async with self.engine.start_exec(exec_id) as (reader, writer):
            # Its own task, so that what a process prints while it is being stopped is kept.
            relay = asyncio.create_task(_demultiplex(reader, output, stdout))
            try:
                if stdin:
                    await _send(stdin, writer)
                await asyncio.shield(relay)
                return await self.engine.exit_status(exec_id)
            except BaseException:
                with suppress(EngineError, OSError):
                    await uninterrupted(self._stop(await self.session_of(exec_id)))
                await asyncio.wait([relay], timeout=LINGER_SECONDS)
                relay.cancel()
                raise

    async def session_of(self, exec_id: str) -> str:
        """The engine gives the host's pid, and the kernel knows the container's number for it."""
        while not (state := await self.engine.call(self.engine.api.exec_inspect, exec_id))["Pid"]:
            if state["ExitCode"] is not None:
                raise ProcessLookupError
            await asyncio.sleep(0.01)
        status = Path(f"/proc/{state['Pid']}/status").read_bytes()
        return status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1].decode()

    async def _stop(self, scope: str) -> None:
        tenths = [str(round(seconds * 10)) for seconds in self._grace]
        argv = ["sh", "-c", launcher.STOP, "sh", scope, *tenths]
        exec_id = await self.engine.create_exec(self.container, argv, user="0", workdir="/")
        # The image's own `sh` and `sleep` run this, so it gets a deadline of ours too.
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(2 * sum(self._grace) + 10),
                self.engine.start_exec(exec_id) as (reader, _),
            ):
                while await reader.read(4096):
                    pass

    def _read(self, consumer: Consumer, chunks: AsyncIterator[bytes]) -> asyncio.Task[None]:
        task = asyncio.create_task(consumer(chunks))
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)
        return task

    async def _listen(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            # The job can open this pipe too, so take only so much, and expect nonsense.
            for line in chunk[-256:].decode(errors="replace").splitlines():
                if self._replies.qsize() < 16 and launcher.is_reply(line):
                    self._replies.put_nowait(line)
        self._replies.put_nowait(None)

    async def _reply(self, expected: str) -> str:
        while (line := await self._replies.get()) is not None:
            word, _, value = line.partition(" ")
            if word == expected:
                return value
        self._replies.put_nowait(None)
        raise EngineError("The job's container has stopped: it was killed, or Docker restarted.")


async def _send(chunks: AsyncIterable[bytes], writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):  # the process need not read all of it
        async for chunk in chunks:
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()


async def _demultiplex(
    reader: asyncio.StreamReader, output: Consumer, stdout: Consumer | None
) -> None:
    """Hand out the engine's stream, in which each piece says whether it is output or error."""
    errors: asyncio.Queue[bytes] = asyncio.Queue(4)
    data: asyncio.Queue[bytes] = asyncio.Queue(4) if stdout else errors

    async def chunks(queue: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
        while chunk := await queue.get():
            yield chunk

    async with asyncio.TaskGroup() as consumers:
        consumers.create_task(output(chunks(errors)))
        if stdout:
            consumers.create_task(stdout(chunks(data)))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                stream, size = _EXEC_HEADER.unpack(await reader.readexactly(_EXEC_HEADER.size))
                if size:
                    await (data if stream == 1 else errors).put(await reader.readexactly(size))
        for queue in {errors, data}:
            await queue.put(b"")
