"""A host's connection to its hub. The daemon has one, and so has each worker."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import structlog
import tenacity
from pydantic import BaseModel

from agent.config import Settings
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError, error_for
from agent.protocol.places import SOCKET, socket_address

T = TypeVar("T")
log = structlog.get_logger()

# Longer than the hub holds a poll, so only a dead link is this quiet.
SILENCE_SECONDS = 60
PROBE_SECONDS = 10
PROBES = 2
UNANSWERED_SECONDS = 30
PING_SECONDS = 20


class Uplink:
    def __init__(self, session: aiohttp.ClientSession, base: str) -> None:
        self._session = session
        self._base = f"{base}/v1"

    @asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response to stream. Raises `RefusedError`, or `UnreachableError` if it may pass."""
        try:
            async with self._session.request(method, self._base + path, **options) as response:
                if not response.ok:
                    raise error_for(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnreachableError(f"Cannot reach the hub: {str(error) or 'no answer'}") from error

    @asynccontextmanager
    async def websocket(self, path: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """The other end may stop reading for as long as it likes, as a pager does."""
        try:
            async with self._session.ws_connect(self._base + path) as link:
                notice_loss(link.get_extra_info("socket"), may_stall=True)
                pinging = asyncio.create_task(_keep_proxies_open(link))
                try:
                    yield link
                finally:
                    pinging.cancel()
        except aiohttp.ClientError as error:
            raise UnreachableError(f"Cannot reach the hub: {error}") from error

    async def call(
        self, method: str, path: str, message: BaseModel | None = None, **options: Any
    ) -> Any:
        if message:
            options["data"] = message.model_dump_json()
        async with self.request(method, path, **options) as response:
            return await response.json()


async def _keep_proxies_open(link: aiohttp.ClientWebSocketResponse) -> None:
    """No answer is awaited, since it can be stuck behind data that is not being read."""
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(PING_SECONDS)
            await link.ping()


def notice_loss(link: socket.socket | None, *, may_stall: bool) -> None:
    """A machine that has vanished sends no reset, and the kernel would wait 15 minutes or more.

    The limit on data that is not taken also ends a link whose reader has only paused.
    """
    if link is None or link.family == socket.AF_UNIX:
        return
    limit_ms = 0 if may_stall else UNANSWERED_SECONDS * 1000
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, PROBES)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)


def _wary_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    notice_loss(link := socket.socket(*address[:3]), may_stall=False)
    return link


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[Uplink]:
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS)
    async with AsyncExitStack() as stack:
        connector: aiohttp.BaseConnector
        if remote := settings.hub_endpoint():
            connector = aiohttp.TCPConnector(
                ssl=remote.tls or True, limit=0, socket_factory=_wary_socket
            )
        else:
            address = stack.enter_context(socket_address(settings.state_dir / SOCKET))
            connector = aiohttp.UnixConnector(address, limit=0)
        session = aiohttp.ClientSession(
            connector=connector, timeout=timeout, headers=remote.headers if remote else None
        )
        yield Uplink(
            await stack.enter_async_context(session), remote.url if remote else "http://hub"
        )


def _may_pass(error: BaseException) -> bool:
    """An operator can mend a credential, so being turned away is no reason to drop a log."""
    return isinstance(error, UnreachableError) or (
        isinstance(error, RefusedError) and error.status == HTTPStatus.UNAUTHORIZED
    )


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Retry for as long as the hub is away: giving up would cost a job its log or its result."""

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("hub_unreachable", error=str(state.outcome.exception()))

    async def attempt() -> T:
        return await call()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=3),
        before_sleep=warn_once,
    )
    return await retrying(attempt)
