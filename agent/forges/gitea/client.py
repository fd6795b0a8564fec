"""Speaks to the server: the runner protocol, as JSON over Connect, and plain requests."""

import io
import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from agent import __version__
from agent.config import Gitea
from agent.forges.errors import ForgeAwayError, ForgeError, retry_after
from agent.forges.gitea.messages import Result, Runner, Step, Task, Update, timestamp
from agent.protocol.errors import UsageError

Json = dict[str, Any]

NAME = "gitea"
VERSION = f"fleet-agent {__version__}"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
# Gitea gives every error as a 500 of the code "unknown", so only its words tell which are final.
_FINAL_WORDS = (
    *("registration token", "missing runner token", "invalid runner for task"),
    *("does not exist", "has been archived"),
)
_FINAL_CODES = ("invalid_argument", "already_exists", "not_found", "permission_denied")


class UnregisteredError(ForgeError):
    """The runner has been deleted there."""


def failure(status: int, body: bytes, headers: Mapping[str, str]) -> ForgeError:
    """What an RPC's answer amounts to. If in doubt it may pass, since giving up loses a job."""
    try:
        error = json.loads(body)
        code, message = str(error["code"]), str(error["message"])
    except (ValueError, LookupError, TypeError):
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return ForgeError("A proxy in front of Gitea refuses a request of this size.")
        # Some proxies answer 404 for as long as the server behind them restarts.
        why = f"The answer was HTTP {status}, and not from Gitea Actions."
        return ForgeAwayError(why, retry_after(headers))
    if "unregistered runner" in message or code == "unauthenticated":
        return UnregisteredError(f"Gitea says: {message}")
    if code in _FINAL_CODES or any(words in message for words in _FINAL_WORDS):
        return ForgeError(f"Gitea says: {message}")
    return ForgeAwayError(f"Gitea says: {message}", retry_after(headers))


def raise_if_away(response: aiohttp.ClientResponse) -> None:
    """For a plain request. A 500 is Gitea's own refusal, and those above it are a proxy's."""
    status = response.status
    if status > HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        raise ForgeAwayError(f"HTTP {status}", retry_after(response.headers))


def registration_token(file: Path | None) -> str:
    advice = "Save the token from Gitea's Actions settings, under Runners, in gitea.token_file."
    try:
        token = file.read_text("utf-8-sig", "replace").strip() if file else ""
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. {advice}") from None
    if not token:
        raise UsageError(f"There is no registration token. {advice}")
    return token


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        self._session = session

    @asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A redirect is not followed, as it would take our credentials along."""
        try:
            async with self._session.request(
                method, self.url + path, allow_redirects=False, **options
            ) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ForgeAwayError(f"Cannot reach Gitea: {str(error) or 'no answer'}") from None

    async def ping(self) -> None:
        await self._rpc("ping.v1.PingService/Ping", {"data": VERSION}, {})

    async def register(self, name: str, token: str, labels: Sequence[str]) -> Runner:
        request = {"name": name, "token": token, "version": VERSION, "labels": labels}
        return Runner(
            **(await self._rpc("runner.v1.RunnerService/Register", request, {}))["runner"]
        )

    async def declare(self, runner: Runner, labels: Sequence[str]) -> None:
        await self._call(runner, "Declare", {"version": VERSION, "labels": labels})

    async def fetch(self, runner: Runner, key: str) -> Task | None:
        """A claim. Forgejo repeats its answer to a repeated `key`; Gitea does not.

        Any `tasksVersion` but 0 lets the server skip its search, and so hide jobs that wait.
        """
        headers = {"x-runner-request-key": key}
        task = (await self._call(runner, "FetchTask", {"tasksVersion": 0}, headers)).get("task")
        return Task(**task) if task else None

    async def append_log(
        self, runner: Runner, task: int, index: int, rows: Sequence[Json], *, seal: bool = False
    ) -> int:
        """Returns how many rows the server has. A `seal` counts only along with a new row."""
        request = {"taskId": task, "index": index, "rows": rows, "noMore": seal}
        return int((await self._call(runner, "UpdateLog", request)).get("ackIndex", 0))

    async def update(
        self,
        runner: Runner,
        task: int,
        steps: Sequence[Step],
        result: Result | None = None,
        outputs: Mapping[str, str] = {},
    ) -> Update:
        """`steps` are all that have begun: one that is left out goes back to running."""
        state = {"id": task, "steps": [step.model_dump(exclude_none=True) for step in steps]}
        if result:
            state |= {"result": result, "stoppedAt": timestamp(time.time())}
        answer = await self._call(runner, "UpdateTask", {"state": state, "outputs": outputs})
        return Update(result=answer.get("state", {}).get("result"), **answer)

    async def _call(
        self, runner: Runner, method: str, request: Json, headers: Mapping[str, str] = {}
    ) -> Json:
        headers = {"x-runner-uuid": runner.uuid, "x-runner-token": runner.token, **headers}
        return await self._rpc(f"runner.v1.RunnerService/{method}", request, headers)

    async def _rpc(self, method: str, request: Json, headers: Mapping[str, str]) -> Json:
        # The server refuses a lone surrogate.
        data = io.BytesIO(json.dumps(request, ensure_ascii=False).encode(errors="replace"))
        headers = {"Content-Type": "application/json", **headers}
        async with self.request(
            "POST", f"/api/actions/{method}", data=data, headers=headers
        ) as response:
            if response.status != HTTPStatus.OK:
                raise failure(response.status, await response.read(), response.headers)
            answer: Json = await response.json()
            return answer


@asynccontextmanager
async def connect(settings: Gitea) -> AsyncIterator[Client]:
    assert settings.url
    try:
        tls = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise UsageError(f"Cannot use gitea.ca_file: {error.strerror}.") from None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls),
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Client(session, settings.url)
