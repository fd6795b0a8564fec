"""The calls that we make to the engine, with its errors put in our own terms."""

import asyncio
import os
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.errors import APIError, DockerException, NotFound

from agent.protocol.errors import JobError, UnreachableError
from agent.protocol.states import Cause

T = TypeVar("T")
Json = dict[str, Any]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
# Removing a container that wrote a hundred gigabytes takes minutes.
CALL_TIMEOUT = 600
GONE = "The container engine stopped answering. Check Docker."
_FRAME_HEADER = struct.Struct("!BxxxI")


class EngineError(JobError):
    """The engine refused a call, or went away."""

    def __init__(self, message: str, status: int | None = None) -> None:
        # What the engine refuses, it would refuse on any host.
        super().__init__(message, Cause.HOST_LOST if GONE in message else Cause.WORKFLOW)
        self.status = status


def _api_version(address: str) -> str:
    """The SDK would ask /version, for which the engine runs two programs."""
    with docker.APIClient(address, version=MINIMUM_DOCKER_API_VERSION) as api:
        return api.get(f"{api.base_url}/_ping", timeout=10).headers["Api-Version"]


class Engine:
    def __init__(self, address: str, api: docker.APIClient) -> None:
        self.api = api
        self.address = urlsplit(address)
        self._threads = ThreadPoolExecutor(8, "engine")

    @classmethod
    def connect(cls) -> Self:
        address = os.environ.get("DOCKER_HOST") or DEFAULT_ADDRESS
        if not address.startswith(("unix://", "tcp://127.", "tcp://localhost")):
            raise UnreachableError(
                f"DOCKER_HOST is {address}, but jobs use this machine's devices and folders. "
                "Point it at an engine on this machine, or unset it."
            )
        try:
            api = docker.APIClient(address, version=_api_version(address), timeout=CALL_TIMEOUT)
        except (DockerException, OSError, KeyError) as error:
            remedy = "Install and start Docker, or set DOCKER_HOST."
            if os.path.exists(path := urlsplit(address).path) and not os.access(path, os.W_OK):
                remedy = "This user may not use it: join the group 'docker', then log in again."
            raise UnreachableError(f"Cannot reach the engine at {address}. {remedy}") from error
        return cls(address, api)

    async def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run one of the SDK's blocking calls off the event loop."""
        try:
            return await asyncio.wrap_future(self._threads.submit(function, *args, **kwargs))
        except APIError as error:
            raise EngineError(str(error.explanation), error.status_code) from error
        except DockerException as error:
            raise EngineError(str(error)) from error
        except OSError as error:
            raise EngineError(GONE) from error

    async def find_image(self, name: str) -> Json | None:
        try:
            return dict(await self.call(self.api.inspect_image, name))
        except EngineError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def create(self, name: str, config: Json) -> str:
        created = await uninterrupted(
            self.call(self.api.create_container_from_config, config, name)
        )
        return str(created["Id"])

    async def start(self, name: str, config: Json) -> str:
        container = await self.create(name, config)
        await uninterrupted(self.call(self.api.start, container))
        return container

    async def create_network(self, name: str, bridge: str, labels: Mapping[str, str]) -> None:
        options = {"com.docker.network.bridge.name": bridge}
        await uninterrupted(
            self.call(self.api.create_network, name, options=options, labels=labels)
        )

    async def create_volume(self, name: str, labels: Mapping[str, str], **options: str) -> None:
        await uninterrupted(
            self.call(self.api.create_volume, name, driver_opts=options, labels=labels)
        )

    async def create_exec(self, container: str, argv: list[str], **options: Any) -> str:
        created = await self.call(self.api.exec_create, container, argv, **options)
        return str(created["Id"])

    def start_exec(
        self, exec_id: str, *, tty: bool = False
    ) -> AbstractAsyncContextManager[Streams]:
        return self._streams(f"exec/{exec_id}/start", '{"Tty": true}' if tty else "{}")

    def attach(self, container: str) -> AbstractAsyncContextManager[Streams]:
        return self._streams(f"containers/{container}/attach?stream=1&stdout=1&stderr=1", "")

    @asynccontextmanager
    async def _streams(self, path: str, body: str) -> AsyncIterator[Streams]:
        """The SDK drops output that comes with the headers (docker-py#3332)."""
        address = self.address
        try:
            if address.scheme == "unix":
                reader, writer = await asyncio.open_unix_connection(address.path, limit=1 << 20)
            else:
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.write(
                f"POST /v{self.api.api_version}/{path} HTTP/1.1\r\nHost: docker\r\n"
                "Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        except (OSError, asyncio.IncompleteReadError) as error:
            raise EngineError(GONE) from error
        try:
            if status not in (101, 200):
                raise EngineError(f"The engine would not start a process (HTTP {status}).", status)
            yield reader, writer
        finally:
            writer.close()

    async def exit_status(self, exec_id: str) -> int:
        """Wait for an exec's status, which can lag its streams."""
        delay = 0.002
        while (state := await self.call(self.api.exec_inspect, exec_id))["ExitCode"] is None or (
            state["Running"]
        ):
            await asyncio.sleep(delay := min(delay * 2, 0.5))
        return int(state["ExitCode"])

    async def label_values(self, having: Mapping[str, str], label: str) -> set[str]:
        """The values of `label` on all that matches `having`."""
        found = await self.call(self._labelled, having)
        return {
            item["Labels"][label] for items in found for item in items if label in item["Labels"]
        }

    async def remove(self, labels: Mapping[str, str]) -> None:
        """Remove what carries these labels. A failed call may have taken effect, so we ask."""

        def remove_all() -> None:
            containers, networks, volumes, images = self._labelled(labels)
            for container in containers:
                with suppress(NotFound):
                    self.api.remove_container(container["Id"], v=True, force=True)
            for network in networks:
                with suppress(NotFound):
                    self.api.remove_network(network["Id"])
            for volume in volumes:
                with suppress(NotFound):
                    self.api.remove_volume(volume["Name"])
            for image in images:
                with suppress(NotFound):
                    self.api.remove_image(image["Id"], force=True)

        await self.call(remove_all)

    def _labelled(self, labels: Mapping[str, str]) -> tuple[list[Json], ...]:
        filters: Json = {"label": [f"{name}={value}" for name, value in labels.items()]}
        return (
            self.api.containers(all=True, filters=filters),
            self.api.networks(filters=filters),
            self.api.volumes(filters=filters)["Volumes"] or [],
            self.api.images(filters=filters),
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.api.close()


async def frames(reader: asyncio.StreamReader) -> AsyncIterator[tuple[bool, bytes]]:
    """The pieces of a process's output, and whether each is from standard error."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            stream, size = _FRAME_HEADER.unpack(await reader.readexactly(_FRAME_HEADER.size))
            if size:
                yield stream == 2, await reader.readexactly(size)


async def uninterrupted(work: Awaitable[T]) -> T:
    """Let `work` end before a cancellation takes effect, so it cannot land after the clean-up."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(task)
        raise
