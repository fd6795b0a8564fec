"""Declares routes with the roles that may call them, and turns errors into responses."""

from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from aiohttp import web
from pydantic import BaseModel

from agent.hub.hub import Hub
from agent.hub.rows import Attempt, Target
from agent.protocol.callers import Caller, Role
from agent.protocol.errors import AgentError, UsageError
from agent.protocol.http import RefusedError
from agent.serving import validated

M = TypeVar("M", bound=BaseModel)

MAX_BODY_BYTES = 32 << 20  # of a request that is read whole; uploads are streamed


@dataclass(frozen=True)
class Call:
    hub: Hub
    caller: Caller
    token: str
    request: web.Request

    async def body(self, model: type[M]) -> M:
        return validated(model, await self.request.read())

    def number(self, name: str, default: int) -> int:
        text = self.request.query.get(name, str(default))
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise UsageError(f"The request's '{name}' must be a whole number.")
        return int(text)

    @property
    def target(self) -> Target:
        return Target.parse(self.request.match_info["id"])

    @property
    def attempt(self) -> Attempt:
        return Attempt.parse(self.request.match_info["ticket"], self.caller.host)

    @property
    def host(self) -> str:
        self.host_named(name := self.request.match_info["host"])
        return name

    def host_named(self, name: str | None) -> str | None:
        """Without a name: the caller's own host, or else the hub's."""
        if name is None:
            return self.caller.host or self.hub.own_host
        if self.caller.host not in (None, name):
            raise RefusedError(
                HTTPStatus.FORBIDDEN,
                f"This credential is for the host '{self.caller.name}', not '{name}'. "
                "Set host.name to match, or join again.",
            )
        return name

    async def stream(self, chunks: AsyncIterable[bytes]) -> web.StreamResponse:
        """An error that comes before the first chunk is still an ordinary error response."""
        response = web.StreamResponse()
        try:
            async for chunk in chunks:
                await response.prepare(self.request)
                await response.write(chunk)
        except (AgentError, ConnectionError):
            if not response.prepared:
                raise
            if self.request.transport:
                self.request.transport.abort()  # so that it is not taken for the whole
        return response


Handler = Callable[[Call], Awaitable[object]]  # returns a response, or what to send as JSON


class Route(NamedTuple):
    method: str
    path: str
    roles: frozenset[Role]
    handler: Handler


class Routes(list[Route]):
    def add(self, method: str, path: str, *roles: Role) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, f"/v1{path}", frozenset({*roles, Role.ADMIN}), handler))
            return handler

        return register


def as_response(result: object) -> web.StreamResponse:
    match result:
        case web.StreamResponse():
            return result
        case BaseModel():
            return web.json_response(text=result.model_dump_json())
    return web.json_response({} if result is None else result)
