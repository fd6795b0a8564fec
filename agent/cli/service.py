"""Wires a daemon and a hub together in one process, and runs them until they are told to stop."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from aiohttp import web

from agent import uplink
from agent.config import Settings, split_address
from agent.containers.engine import Engine
from agent.devices.discovery import discover
from agent.host import metrics
from agent.host.daemon import Daemon
from agent.protocol import places
from agent.protocol.errors import BusyError, UsageError
from agent.worker.spawner import Spawner

if TYPE_CHECKING:
    from agent.hub.hub import Hub

log = structlog.get_logger()

IDLE_CHECK_SECONDS = 0.2


def run_daemon(settings: Settings) -> None:
    async def serve(spawner: Spawner) -> None:
        async with AsyncExitStack() as stack:
            daemon = await stack.enter_async_context(_daemon(settings, spawner))
            app = metrics.application(
                daemon.leases.inventory, daemon.status, daemon.registered.is_set
            )
            await stack.enter_async_context(_listening(app, settings.metrics.listen))
            hub = await stack.enter_async_context(
                _hub(settings, settings.state_dir / places.SOCKET)
            )
            await _until_one_ends(daemon.run(), hub.run())

    _configure_logging()
    with _sole_owner(settings.state_dir):
        asyncio.run(serve(Spawner.start(settings)))


def run_standalone(settings: Settings, lifeline: socket.socket, archive: Path | None) -> None:
    """Serve the command at the other end of `lifeline`, and then whatever work is left."""

    async def released() -> None:
        lifeline.sendall(b"null\n")
        lifeline.setblocking(False)
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_recv(lifeline, 1)

    async def until_idle(hub: "Hub", daemon: Daemon) -> None:
        await released()
        while not await hub.is_idle():
            lifeline.close()
            await asyncio.sleep(IDLE_CHECK_SECONDS)
        while daemon.status().attempts:
            await asyncio.sleep(0.005)

    async def serve(spawner: Spawner) -> None:
        socket_path = settings.state_dir / places.SOCKET
        async with _daemon(settings, spawner) as daemon, _hub(settings, socket_path) as hub:
            await _until_one_ends(daemon.run(), hub.run(), until_idle(hub, daemon))

    async def serve_archive(socket_path: Path) -> None:
        async with _hub(settings, socket_path):
            await released()

    if archive:
        _log_to(settings.state_dir / "standalone.log")
        asyncio.run(serve_archive(archive))
        return
    with _sole_owner(settings.state_dir):
        _log_to(settings.state_dir / "standalone.log")
        asyncio.run(serve(Spawner.start(settings)))


@asynccontextmanager
async def _daemon(settings: Settings, spawner: Spawner) -> AsyncIterator[Daemon]:
    with closing(Engine.connect()) as engine:
        inventory = discover(settings.host.root, settings.devices)
        async with uplink.connect(settings) as hub:
            yield Daemon(settings, inventory, engine, hub, spawner)


@asynccontextmanager
async def _hub(settings: Settings, socket_path: Path) -> AsyncIterator["Hub"]:
    # Imported once the spawner has forked, so that workers do not carry the hub's libraries.
    from agent.hub.api.app import application
    from agent.hub.hub import open_hub

    async with open_hub(settings) as hub, _listening(application(hub), socket_path):
        yield hub


@asynccontextmanager
async def _listening(app: web.Application, *addresses: str | Path) -> AsyncIterator[None]:
    # Long polls and log streams do not end by themselves, and their clients come back.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        for address in addresses:
            try:
                if isinstance(address, Path):
                    address.unlink(missing_ok=True)
                    await web.UnixSite(
                        runner, stack.enter_context(places.socket_address(address))
                    ).start()
                    address.chmod(0o666)  # the caller's uid decides what it may do
                    stack.callback(address.unlink, missing_ok=True)
                else:
                    await web.TCPSite(runner, *split_address(address)).start()
            except OSError as error:
                raise UsageError(
                    f"Cannot listen on {address}: {os.strerror(error.errno or 0)}. "
                    "Choose another address in the settings."
                ) from None
        yield


async def _until_one_ends(*loops: Coroutine[Any, Any, None]) -> None:
    """Or until SIGTERM or SIGINT. A loop that fails takes the process down with it."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tasks = [asyncio.create_task(loop) for loop in (*loops, stop.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    log.info("stopped")
    try:
        done.pop().result()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


@contextmanager
def _sole_owner(state_dir: Path) -> Iterator[None]:
    try:
        state_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
        lock = os.open(state_dir / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(
            f"Cannot use {state_dir}: {error.strerror}. Set state_dir to a folder of this user's."
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(
                f"Another agent is using {state_dir}. Stop it, or set state_dir to another folder."
            ) from None
        yield
    finally:
        os.close(lock)


def _log_to(file: Path) -> None:
    with (
        open(os.devnull) as nothing,
        open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) as out,
    ):
        for stream, source in enumerate((nothing, out, out)):
            os.dup2(source.fileno(), stream)
    _configure_logging()


def _configure_logging() -> None:
    """For people at a terminal, and otherwise one JSON object a line."""
    processors = structlog.processors
    at_terminal = sys.stderr.isatty()
    structlog.configure(
        processors=[
            processors.add_log_level,
            processors.TimeStamper("iso"),
            processors.format_exc_info,
            structlog.dev.ConsoleRenderer() if at_terminal else processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
