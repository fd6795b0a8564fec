"""One request to GitHub, and whether a refusal may pass."""

import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from agent import __version__
from agent.forges.errors import MAX_RETRY_AFTER_SECONDS, ForgeAwayError, ForgeError, retry_after
from agent.protocol.endpoint import is_loopback
from agent.protocol.errors import UsageError

FORGE = "github"
ANSWER_SECONDS = 20  # a worker waits a minute for its config, which can take several requests
RATE_LIMIT_SECONDS = 60  # where GitHub does not say how long
# In the official client's form.
_USER_AGENT = json.dumps({"system": "fleet-agent", "version": __version__, "kind": "scaleset"})


class GitHubError(ForgeError):
    def __init__(self, message: str, status: int, kind: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind  # the name of the service's exception


class Transport:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._quiet_until = 0.0  # a rate limit is the account's, so it holds back every caller

    async def send(
        self,
        method: str,
        url: URL,
        authorization: str,
        body: object = None,
        headers: Mapping[str, str] = {},
        seconds: float = ANSWER_SECONDS,
    ) -> Any:
        """The answer's JSON, or None if there is none."""
        if (left := self._quiet_until - time.monotonic()) > 0:
            raise ForgeAwayError(f"GitHub has asked us to wait another {left:.0f} s.", left)
        what = f"{method} {url.with_query(None)}"
        try:
            async with self._session.request(
                method,
                url,
                json=body,
                headers={"Authorization": authorization, **headers},
                proxy=_proxy(url),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as response:
                text = (await response.read()).decode("utf-8-sig", "replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ForgeAwayError(f"{what}: {str(error) or 'no answer'}") from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return _json(text)
        refusal = _refusal(what, response.status, response.headers, text)
        if isinstance(refusal, ForgeAwayError):
            self._quiet_until = max(self._quiet_until, time.monotonic() + refusal.retry_after)
        raise refusal


@asynccontextmanager
async def open_transport(ca_file: Path | None) -> AsyncIterator[Transport]:
    tls = ssl.create_default_context()
    try:
        if ca_file:
            tls.load_verify_locations(ca_file)
    except OSError as error:
        raise UsageError(f"Cannot use github.ca_file {ca_file}: {error.strerror}.") from None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls, limit=0),  # each profile holds a poll open
        headers={"User-Agent": _USER_AGENT, "Content-Type": "application/json"},
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Transport(session)


def _proxy(url: URL) -> str | None:
    """aiohttp's `trust_env` would also send a login from ~/.netrc."""
    host = url.host or ""
    return None if is_loopback(host) or proxy_bypass(host) else getproxies().get(url.scheme)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _refusal(what: str, status: int, headers: Mapping[str, str], text: str) -> ForgeError:
    body = _json(text)
    fields = {k.lower(): str(v) for k, v in body.items()} if isinstance(body, dict) else {}
    cause = " ".join(fields.get("message", text).split())[:300].rstrip(".")
    ids = ", ".join(filter(None, map(headers.get, ("ActivityId", "X-GitHub-Request-Id"))))
    message = f"{what}: HTTP {status} {cause}".rstrip() + (f" (request {ids})." if ids else ".")
    if (pause := rate_limit(status, headers, cause, time.time())) is not None:
        return ForgeAwayError(message, pause)
    kind = fields.get("typename", "")
    if status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED and "JobStillRunning" not in kind:
        return ForgeAwayError(message, retry_after(headers))
    return GitHubError(message, status, kind)


def rate_limit(status: int, headers: Mapping[str, str], cause: str, now: float) -> float | None:
    """How long to wait, if the answer is a rate limit."""
    if status not in (HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    if "Retry-After" in headers:
        return retry_after(headers)
    reset = headers.get("X-RateLimit-Reset", "")
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
        return min(max(1, int(reset) - now), MAX_RETRY_AFTER_SECONDS)
    is_limit = status == HTTPStatus.TOO_MANY_REQUESTS or "rate limit" in cause.lower()
    return RATE_LIMIT_SECONDS if is_limit else None
