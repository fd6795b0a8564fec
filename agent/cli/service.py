"""Wires a daemon and a hub together in one process, and runs them until they are told to stop."""

import asyncio
import fcntl
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from agent.config import Settings, split_address
from agent.host import device_routes, local, metrics
from agent.host.daemon import Daemon, open_daemon
from agent.protocol import places
from agent.protocol.endpoint import is_loopback
from agent.protocol.errors import BusyError, UsageError
from agent.protocol.waiting import first_of
from agent.serving import listening
from agent.worker.spawner import Spawner

if TYPE_CHECKING:
    from agent.hub.hub import Hub

log = structlog.get_logger()

DEFAULT_HUB_ADDRESS = "127.0.0.1:8443"
IDLE_CHECK_SECONDS = 0.2


def run_daemon(settings: Settings) -> None:
    socket_path = settings.state_dir / places.SOCKET

    async def serve(spawner: Spawner) -> None:
        async with (
            open_daemon(settings, spawner) as daemon,
            listening(metrics.application(daemon), settings.metrics.listen),
        ):
            if settings.hub.url:
                (app := local.application(daemon)).add_routes(device_routes.routes(daemon))
                async with listening(app, socket_path):
                    await _until_stopped(daemon.run())
            else:
                async with _hub(settings, daemon, socket_path, settings.hub.listen) as hub:
                    await _until_stopped(hub.run(), daemon.run())

    _configure_logging()
    settings.hub_endpoint()  # read now, for the workers to inherit
    with _sole_owner(settings.state_dir):
        asyncio.run(serve(Spawner.start(settings)))


def run_hub(settings: Settings) -> None:
    async def serve() -> None:
        address = settings.hub.listen or DEFAULT_HUB_ADDRESS
        async with _hub(settings, None, settings.state_dir / places.SOCKET, address) as hub:
            log.info("listening", address=address)
            await _until_stopped(hub.run())

    _configure_logging()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each host takes two
    with _sole_owner(settings.state_dir):
        asyncio.run(serve())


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
        async with (
            open_daemon(settings, spawner) as daemon,
            _hub(settings, daemon, socket_path) as hub,
        ):
            await _until_stopped(hub.run(), daemon.run(), until_idle(hub, daemon))

    async def serve_archive(socket_path: Path) -> None:
        async with _hub(settings, None, socket_path):
            await released()

    if archive:
        _log_to(Path(os.devnull))
        asyncio.run(serve_archive(archive))
        return
    with _sole_owner(settings.state_dir):
        _log_to(settings.state_dir / "standalone.log")
        asyncio.run(serve(Spawner.start(settings)))


@asynccontextmanager
async def _hub(
    settings: Settings, daemon: Daemon | None, socket_path: Path, address: str | None = None
) -> AsyncIterator["Hub"]:
    # Imported once the spawner has forked, so that workers do not carry the hub's libraries.
    from agent.hub.api.app import application
    from agent.hub.hub import open_hub

    addresses = [socket_path, address] if address else [socket_path]
    tls = _tls(settings, address) if address else None
    async with open_hub(settings, daemon.name if daemon else None) as hub:
        app = application(hub)
        if daemon:
            app.add_routes(device_routes.routes(daemon))
        async with listening(app, *addresses, tls=tls):
            yield hub


def _tls(settings: Settings, address: str) -> ssl.SSLContext | None:
    hub = settings.hub
    if hub.tls_cert:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(hub.tls_cert, hub.tls_key)
        except OSError as error:
            raise UsageError(
                f"Cannot use hub.tls_cert and hub.tls_key: {error.strerror}."
            ) from None
        return context
    if not (hub.tls_proxy or is_loopback(split_address(address)[0])):
        raise UsageError(
            f"hub.listen is {address}, where tokens and secrets would cross the network in the "
            "clear. Set hub.tls_cert and hub.tls_key, or hub.tls_proxy if a proxy does the TLS."
        )
    return None


async def _until_stopped(*loops: Coroutine[Any, Any, None]) -> None:
    """By SIGTERM or SIGINT, or by the end of a loop: one that fails takes the process with it."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        await first_of(*loops, stop.wait())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    log.info("stopped")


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
