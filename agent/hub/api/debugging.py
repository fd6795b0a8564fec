"""The routes through which people reach into running jobs."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import WSMsgType, web

from agent.hub import sessions
from agent.hub.api.routing import Call, Routes
from agent.hub.relay import Line
from agent.protocol.callers import Role
from agent.protocol.errors import AgentError, UnreachableError, UsageError
from agent.protocol.messages import SessionRequest
from agent.protocol.sessions import Tag, tagged
from agent.protocol.waiting import first_of
from agent.serving import validated
from agent.uplink import notice_loss

routes = Routes()

MAX_MESSAGE_BYTES = 1 << 20


@routes.add("GET", "/jobs/{id}/session", Role.USER)
async def client_end(call: Call) -> web.StreamResponse:
    link = await _accept(call)
    try:
        first = await link.receive(timeout=sessions.ANSWER_SECONDS)
        request = validated(SessionRequest, first.data if first.type is WSMsgType.BINARY else b"")
        async with _session(call, request) as (line, messages):
            await _splice(link, line, messages)
    except AgentError as error:
        ending = {"status": error.exit_status, "error": str(error)}
        with suppress(ConnectionError):
            await link.send_bytes(tagged(Tag.EXIT, json.dumps(ending).encode()))
    except TimeoutError:
        pass
    return link


@routes.add("GET", "/attempts/{ticket}/sessions/{session}", Role.HOST)
async def worker_end(call: Call) -> web.StreamResponse:
    id = call.request.match_info["session"]
    await call.hub.db.read(sessions.check, id, call.attempt)
    link = await _accept(call)
    with call.hub.relay.line(id, "worker") as line:
        await line.send(b"")  # we are here
        await _splice(link, line, line.messages())
    return link


@routes.add("POST", "/jobs/{id}/control", Role.USER)
async def control(call: Call) -> object:
    """A session that is one request and its answer."""
    request = await call.body(SessionRequest)
    if not request.action:
        raise UsageError("The request needs an 'action'.")
    async with _session(call, request) as (_, messages):
        if (answer := await anext(messages, None)) is None:
            raise UnreachableError("The job's host dropped the link. See `agent status`.")
    ending = json.loads(answer[1:])
    if "error" in ending:
        raise UsageError(ending["error"])
    return {"message": ending["message"]}


@routes.add("GET", "/jobs/{id}/sessions", Role.USER)
async def history(call: Call) -> object:
    return await call.hub.db.read(sessions.history, call.target)


@asynccontextmanager
async def _session(
    call: Call, request: SessionRequest
) -> AsyncIterator[tuple[Line, AsyncIterator[bytes]]]:
    """Yields once the worker is on the line."""
    id = secrets.token_hex(16)
    with call.hub.relay.line(id, "client") as line:
        await call.hub.db.write(sessions.request, id, call.target, call.caller, request)
        messages = line.messages()
        if await anext(messages, None) is None:
            raise UnreachableError("The job's host does not answer. See `agent status`.")
        yield line, messages


async def _accept(call: Call) -> web.WebSocketResponse:
    """With no heartbeat, whose answer would be stuck behind the data for a slow reader."""
    link = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
    if not link.can_prepare(call.request):
        raise UsageError("This route is a WebSocket. A proxy in between must pass upgrades on.")
    notice_loss(call.request.get_extra_info("socket"), may_stall=True)
    await link.prepare(call.request)
    return link


async def _splice(link: web.WebSocketResponse, line: Line, messages: AsyncIterator[bytes]) -> None:
    """Until either side closes."""

    async def inward() -> None:
        async for message in link:
            if message.type is WSMsgType.BINARY:
                await line.send(message.data)

    async def outward() -> None:
        with suppress(ConnectionError):
            async for message in messages:
                await link.send_bytes(message)

    await first_of(inward(), outward())
