"""A running container, and the processes that we start in it."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from agent.containers import execs, launcher
from agent.containers.cgroup import MemoryGauge
from agent.containers.engine import Engine, EngineError, Json, uninterrupted
from agent.containers.execs import Exec, Size
from agent.containers.fifo import Fifo
from agent.containers.launcher import Process
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.protocol.waiting import first_of

Consumer = Callable[[AsyncIterator[bytes]], Coroutine[Any, Any, None]]

NO_SHELL = "a job's image needs `sh` on its PATH."
START_SECONDS = 30
# After a process exits, something that it left in the background may still hold its output open.
# We wait this long for the end, then move on and go on reading.
LINGER_SECONDS = 0.25


class Grace(NamedTuple):
    """Seconds that processes get to exit after each signal."""

    interrupt: float
    terminate: float


_HANG_UP_GRACE = Grace(1, 1)


class ContainerStoppedError(EngineError):
    def __init__(self) -> None:
        super().__init__("The job's container has stopped: it was killed, or Docker restarted.")
        self.cause = Cause.HOST_LOST


class Sandbox:
    """Runs one process at a time. Cancelling `run` stops the process before it returns."""

    def __init__(self, engine: Engine, pipes: Path, grace: Grace) -> None:
        self.engine = engine
        self.container = ""
        self.env: dict[str, str] = {}  # what every process starts with
        self.pipes = pipes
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
            async with asyncio.timeout(START_SECONDS):  # 3.11's `wait_for` can swallow a cancel
                setsid = await self._reply("ready")
        except (EngineError, TimeoutError) as error:
            cause = str(error) or "its `sh` did not answer."
            if '"sh"' in cause:  # the engine has no code for a missing program
                cause = NO_SHELL
            raise EngineError(f"Cannot start {config['Image']}: {cause}") from error
        self._launcher_is_exact = bool(setsid) and all(map(launcher.can_export, self.env))
        return self

    async def run(
        self,
        process: Process,
        output: Consumer,
        *,
        stdin: AsyncIterable[bytes] | None = None,
        stdout: Consumer | None = None,
        beside: bool = False,
    ) -> int:
        """`output` gets standard error, and standard output unless `stdout` does. Only a process
        that is run `beside` may overlap with another."""
        if any("\0" in text for text in (*process.argv, process.cwd, *process.env.values())):
            raise JobError("A variable or an argument holds a NUL byte, which no process can take.")
        exact = not beside and self._launcher_is_exact
        exact = exact and all(map(launcher.can_export, process.env))
        try:
            return await (self._launch if exact else self._exec)(process, output, stdin, stdout)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    @asynccontextmanager
    async def visit(self, process: Process, size: Size | None = None) -> AsyncIterator[Exec]:
        """A process beside the steps, with a terminal if it has a `size`. Leaving hangs it up."""
        async with execs.start(
            self.engine, self.container, process, stdin=True, size=size
        ) as running:
            try:
                yield running
            finally:
                await uninterrupted(self._stop_exec(running, "HUP"))

    async def gauge(self) -> MemoryGauge:
        details = await self.engine.call(self.engine.api.inspect_container, self.container)
        return MemoryGauge.of(details["State"]["Pid"])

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
        log = Fifo(self.pipes / f"{number}.log", os.O_RDONLY)
        data = Fifo(self.pipes / f"{number}.out", os.O_RDONLY) if stdout else log
        source = Fifo(self.pipes / f"{number}.in", os.O_RDWR) if stdin else None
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
            if not reader.done():  # a slow consumer may have left the end of the output in the pipe
                await first_of(log.wanted.wait(), asyncio.wait([reader]))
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
        async with execs.start(self.engine, self.container, process, stdin=bool(stdin)) as running:
            # Its own task, so that what a process prints while it is being stopped is kept.
            relay = asyncio.create_task(_hand_out(running, output, stdout))
            try:
                if stdin:
                    async for chunk in stdin:
                        if chunk:
                            await running.send(chunk)
                    await running.send(b"")
                await asyncio.shield(relay)
                return await running.status()
            except BaseException:
                if stdout:  # it may have no reader now, and the engine hangs on unread output
                    running.writer.transport.abort()
                await uninterrupted(self._stop_exec(running, "INT"))
                await asyncio.wait([relay], timeout=LINGER_SECONDS)
                relay.cancel()
                raise

    async def _stop_exec(self, running: Exec, signal: str) -> None:
        with suppress(EngineError):
            if session := await running.session():
                await self._stop(session, signal)

    async def _stop(self, scope: str, signal: str = "INT") -> None:
        grace = _HANG_UP_GRACE if signal == "HUP" else self._grace
        tenths = [str(round(seconds * 10)) for seconds in grace]
        process = Process(["sh", "-c", launcher.STOP, "sh", scope, signal, *tenths], "/")
        # The image's own `sh` and `sleep` run this, so it gets a deadline of ours too.
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(2 * sum(grace) + 10),
                execs.start(self.engine, self.container, process, user="0") as running,
            ):
                async for _ in running.output():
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
        raise ContainerStoppedError


async def _hand_out(running: Exec, output: Consumer, stdout: Consumer | None) -> None:
    errors: asyncio.Queue[bytes] = asyncio.Queue(4)
    data: asyncio.Queue[bytes] = asyncio.Queue(4) if stdout else errors

    async def chunks(queue: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
        while chunk := await queue.get():
            yield chunk

    async with asyncio.TaskGroup() as consumers:
        consumers.create_task(output(chunks(errors)))
        if stdout:
            consumers.create_task(stdout(chunks(data)))
        async for is_error, chunk in running.output():
            await (errors if is_error else data).put(chunk)
        for queue in {errors, data}:
            await queue.put(b"")
