"""Wires a daemon and a hub together in one process, and runs them until they are told to stop."""

import asyncio
import os
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from agent.cli import service_log
from agent.cli.lifetime import Loader, Loop, as_service, sole_owner, until_stopped
from agent.config import Settings, split_address
from agent.host import device_routes, local
from agent.host.daemon import Daemon, open_daemon
from agent.protocol import places
from agent.protocol.endpoint import is_loopback
from agent.protocol.errors import UsageError
from agent.protocol.states import DeviceState
from agent.serving import listening
from agent.systemd import claim, scope
from agent.worker.spawner import Spawner

if TYPE_CHECKING:
    from agent.hub.hub import Hub

log = structlog.get_logger()

DEFAULT_HUB_ADDRESS = "127.0.0.1:8443"
IDLE_CHECK_SECONDS = 0.2


def run_daemon(load: Loader, unit: str | None) -> None:
    """`unit` is the systemd service that we are, and that workers are to outlive."""
    settings = load()
    socket_path = settings.state_dir / places.SOCKET

    async def serve(spawner: Spawner) -> None:
        async with AsyncExitStack() as stack:
            enter, hub = stack.enter_async_context, None
            daemon = await enter(open_daemon(settings, spawner))
            if settings.hub.url:
                (app := local.application(daemon)).add_routes(device_routes.routes(daemon))
                await enter(listening(app, socket_path))
            else:
                hub = await enter(_hub(settings, daemon, socket_path, settings.hub.listen))
            metrics = daemon.exporter.application(hub.metrics.of_fleet if hub else None)
            await enter(listening(metrics, settings.metrics.listen))

            def reload(new: Settings) -> None:
                daemon.reload(new)
                if hub:
                    _reload_hub(hub, new)

            loops = _hub_loops(hub) if hub else []
            await until_stopped(
                *loops,
                daemon.run(),
                _see_jobs_out(settings, daemon, spawner),
                as_service(
                    settings, load, reload, lambda: _status_line(daemon), lambda: daemon.ticked_at
                ),
            )
        os._exit(0)  # Python would wait for threads, which a hung engine or driver never lets go

    service_log.to_standard_error()
    settings.hub_endpoint()  # read now, for the workers to inherit
    with sole_owner(settings.state_dir):
        spawner = Spawner.start(settings)
        if unit:
            claim.stake(settings.state_dir, unit)
            scope.move_out(spawner.pid, unit)
        asyncio.run(serve(spawner))


def run_hub(load: Loader) -> None:
    settings = load()

    async def serve() -> None:
        address = settings.hub.listen or DEFAULT_HUB_ADDRESS
        # The default port is the daemon's, which may be on this machine too.
        metrics = [settings.metrics.listen] if "listen" in settings.metrics.model_fields_set else []
        async with (
            _hub(settings, None, settings.state_dir / places.SOCKET, address) as hub,
            listening(hub.metrics.application(), *metrics),
        ):
            log.info("listening", address=address)
            await until_stopped(
                *_hub_loops(hub),
                as_service(
                    settings,
                    load,
                    lambda new: _reload_hub(hub, new),
                    lambda: f"Listening on {address}; profiles: {len(hub.planner.profiles)}",
                ),
            )

    service_log.to_standard_error()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each host takes two
    with sole_owner(settings.state_dir):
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
            open_daemon(settings, spawner, standalone=True) as daemon,
            _hub(settings, daemon, socket_path) as hub,
        ):
            await until_stopped(hub.run(), daemon.run(), until_idle(hub, daemon))

    async def serve_archive(socket_path: Path) -> None:
        async with _hub(settings, None, socket_path):
            await released()

    if archive:
        service_log.to_file(Path(os.devnull))
        asyncio.run(serve_archive(archive))
        return
    claim.respect(settings.state_dir)
    with sole_owner(settings.state_dir):
        service_log.to_file(settings.state_dir / "standalone.log")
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
            hub.metrics.live[daemon.name] = daemon.exporter.telemetry
        async with listening(app, *addresses, tls=tls):
            yield hub


def _hub_loops(hub: "Hub") -> list[Loop]:
    from agent.forges import connectors

    return [hub.run(), *connectors.loops(hub)]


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


def _reload_hub(hub: "Hub", settings: Settings) -> None:
    from agent.hub import signals

    hub.planner.profiles = settings.profiles
    hub.db.signals.publish([signals.QUEUE])


async def _see_jobs_out(settings: Settings, daemon: Daemon, spawner: Spawner) -> None:
    """Ends only if the host shuts down, once the hub knows what became of the jobs."""
    await spawner.shutting_down.wait()
    log.warning("host_shutting_down", jobs=len(daemon.supervisor.attempts))
    full = settings.host.model_copy(update={"labels": daemon.registration().labels, "max_jobs": 0})
    daemon.reload(settings.model_copy(update={"host": full}))
    with suppress(TimeoutError):
        async with asyncio.timeout(scope.STOP_SECONDS - 5):
            while daemon.supervisor.attempts:
                await asyncio.sleep(IDLE_CHECK_SECONDS)


def _status_line(daemon: Daemon) -> str:
    status = daemon.status()
    states = [device.state for device in status.devices.values()]
    counts = [f"{states.count(state)} {state}" for state in DeviceState if state in states]
    parts = [f"Jobs: {len(status.attempts)}", f"devices: {', '.join(counts) or 'none'}"]
    if status.refusing:
        parts.append(f"taking no jobs: {status.refusing}")
    if not daemon.registered.is_set():
        parts.append("waiting for the hub")
    return "; ".join(parts)
