"""The calls of the scale-set service. Each is tried once: the caller knows what a wait costs."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from yarl import URL

from agent.config import GitHub
from agent.forges.errors import ForgeError
from agent.forges.github import wire
from agent.forges.github.login import Access, Scope, log_in, read_credential
from agent.forges.github.transport import GitHubError, Transport, open_transport

API_VERSION = "6.0-preview"
DEFAULT_GROUP = 1
RENEW_SECONDS = 60  # before the service's token expires
POLL_SECONDS = 120  # GitHub holds a poll for about 50

_SETS = "_apis/runtime/runnerscalesets"
_RUNNERS = "_apis/distributedtask/pools/0/agents"


class Client:
    def __init__(self, transport: Transport, settings: GitHub) -> None:
        self.transport = transport
        self.scope = Scope.of(settings.url or "")
        self._settings = settings
        self._access: Access | None = None
        self._logging_in = asyncio.Lock()

    async def access(self, refused: Access | None = None) -> Access:
        async with self._logging_in:
            held = self._access
            if not held or held is refused or held.expires_at < time.time() + RENEW_SECONDS:
                self._access = held = await log_in(self.transport, self._settings)
            return held

    async def call(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        async def send(access: Access) -> Any:
            url = service_url(access.url, path).update_query(query)
            return await self.transport.send(method, url, f"Bearer {access.token}", body)

        try:
            return await send(access := await self.access())
        except GitHubError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
        return await send(await self.access(refused=access))

    async def group(self) -> int:
        if (name := self._settings.runner_group).lower() == "default":
            return DEFAULT_GROUP
        if found := await self._list("_apis/runtime/runnergroups/", groupName=name):
            return wire.read(wire.Named, found[0]).id
        raise ForgeError(
            f"{self.scope.name} has no runner group '{name}'. "
            "Create it under Settings > Actions, or correct github.runner_group."
        )

    async def find_set(self, group: int, name: str) -> wire.ScaleSet | None:
        found = await self._list(_SETS, runnerGroupId=group, name=name)
        return wire.read(wire.ScaleSet, found[0]) if found else None

    async def create_set(self, group: int, name: str, labels: Sequence[str]) -> wire.ScaleSet:
        body = {
            "name": name,
            "runnerGroupId": group,
            "labels": [{"type": "System", "name": label} for label in labels],
            "RunnerSetting": {"disableUpdate": True},
        }
        return wire.read(wire.ScaleSet, await self.call("POST", _SETS, body))

    async def open_session(self, scale_set: int, owner: str) -> "Session":
        opened = await self.call("POST", f"{_SETS}/{scale_set}/sessions", {"ownerName": owner})
        return Session(self, scale_set, wire.read(wire.Session, opened))

    async def close_session(self, scale_set: int, session: str) -> None:
        await self.call("DELETE", f"{_SETS}/{scale_set}/sessions/{session}")

    async def acquirable(self, scale_set: int) -> list[wire.Item]:
        """The official client no longer asks for these, so a server may not know the call."""
        try:
            found = await self._list(f"{_SETS}/{scale_set}/acquirablejobs")
        except GitHubError:
            return []
        return [wire.read(wire.Item, each) for each in found]

    async def register(self, scale_set: int, name: str) -> wire.Registration:
        path, body = f"{_SETS}/{scale_set}/generatejitconfig", {"name": name, "workFolder": "_work"}
        return wire.read(wire.Registration, await self.call("POST", path, body))

    async def remove(self, scale_set: int, name: str, id: int | None) -> bool:
        """False if the runner has a job. Without an `id`, it may never have been registered."""
        try:
            if id is None:
                named = (
                    wire.read(wire.Runner, r) for r in await self._list(_RUNNERS, agentName=name)
                )
                id = next((r.id for r in named if r.runner_scale_set_id == scale_set), None)
            if id is not None:
                await self.call("DELETE", f"{_RUNNERS}/{id}")
        except GitHubError as error:
            if "JobStillRunningException" in error.kind:
                return False
            if "AgentNotFoundException" not in error.kind and error.status != HTTPStatus.NOT_FOUND:
                raise
        return True

    async def _list(self, path: str, **query: str | int) -> list[Any]:
        return wire.read(wire.Listing, await self.call("GET", path, None, **query) or {}).value


class Session:
    """A scale set's queue of messages, which has a token of its own."""

    def __init__(self, client: Client, scale_set: int, opened: wire.Session) -> None:
        self.opened = opened
        self._client = client
        self._send = client.transport.send
        self._set = f"{_SETS}/{scale_set}"
        self._last_message = 0

    async def poll(self, capacity: int) -> wire.Envelope | None:
        query = {"lastMessageId": self._last_message} if self._last_message > 0 else {}
        headers = {
            "Accept": f"application/json; api-version={API_VERSION}",
            "X-ScaleSetMaxCapacity": str(capacity),
        }
        reply = await self._with_token(
            lambda queue, token: self._send(
                "GET", queue.update_query(query), token, None, headers, POLL_SECONDS
            )
        )
        return wire.read(wire.Envelope, reply) if reply else None

    async def acknowledge(self, message: int) -> None:
        try:
            await self._with_token(
                lambda queue, token: self._send("DELETE", _below(queue, str(message)), token)
            )
        except GitHubError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # as when only the answer was lost
                raise
        self._last_message = message

    async def acquire(self, requests: Sequence[int]) -> int:
        """How many we got."""
        url = service_url((await self._client.access()).url, f"{self._set}/acquirejobs")
        won = await self._with_token(lambda _, token: self._send("POST", url, token, requests))
        return len(wire.read(wire.Listing, won).value)

    async def _with_token(self, call: Callable[[URL, str], Awaitable[Any]]) -> Any:
        async def attempt() -> Any:
            queue, token = self.opened.message_queue_url, self.opened.message_queue_access_token
            if not (queue and token):
                raise ForgeError("GitHub opened a session that has no queue.")
            return await call(URL(queue, encoded=True), f"Bearer {token}")

        try:
            return await attempt()
        except GitHubError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
        path = f"{self._set}/sessions/{self.opened.session_id}"
        self.opened = wire.read(wire.Session, await self._client.call("PATCH", path))
        return await attempt()


@asynccontextmanager
async def connect(settings: GitHub) -> AsyncIterator[Client]:
    read_credential(settings)  # so that a wrong path is an error at the start
    async with open_transport(settings.ca_file) as transport:
        yield Client(transport, settings)


def service_url(base: URL, path: str) -> URL:
    version = base.query.get("api-version", API_VERSION)
    return _below(base, path).update_query({"api-version": version})


def _below(base: URL, path: str) -> URL:
    return base.with_path(f"{base.raw_path.rstrip('/')}/{path}", encoded=True, keep_query=True)
