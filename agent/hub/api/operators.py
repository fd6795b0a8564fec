"""The routes that manage a fleet: tokens, joining and draining."""

import time

from agent.hub import hosts, tokens
from agent.hub.api.routing import Call, Routes
from agent.protocol.callers import Role
from agent.protocol.errors import UsageError
from agent.protocol.messages import Drain, Join, TokenRequest

routes = Routes()


@routes.add("POST", "/tokens")
async def create_token(call: Call) -> object:
    request = await call.body(TokenRequest)
    if request.role is Role.GUEST or not (request.name or request.role is Role.JOIN):
        raise UsageError("A token needs a name, and the role user, admin, host or metrics.")
    made = await call.hub.db.write(tokens.create, request, call.caller.name)
    return made | {"url": call.hub.settings.hub.public_url}


@routes.add("GET", "/tokens")
async def list_tokens(call: Call) -> object:
    return await call.hub.db.read(tokens.listed)


@routes.add("DELETE", "/tokens/{which}")
async def revoke_token(call: Call) -> object:
    count = await call.hub.db.write(tokens.revoke, call.request.match_info["which"])
    await call.hub.gate.sweep()  # the other hubs do so when the signal reaches them
    return {"revoked": count}


@routes.add("POST", "/join", Role.JOIN)
async def join(call: Call) -> object:
    if call.caller.role is not Role.JOIN:
        raise UsageError("That is not a join token. Make one with `agent token join`.")
    name = (await call.body(Join)).name
    return await call.hub.db.write(tokens.join, call.token, name, call.hub.own_host)


@routes.add("GET", "/whoami", Role.GUEST, Role.USER, Role.HOST, Role.METRICS)
async def whoami(call: Call) -> object:
    return {"name": call.caller.name, "role": call.caller.role, "time": time.time()}


@routes.add("POST", "/drain", Role.HOST)
async def drain(call: Call) -> object:
    await call.hub.settled()
    request = await call.body(Drain)
    if (name := call.host_named(request.host)) is None:
        raise UsageError("Say which host, with --host; see `agent status --fleet`.")
    await call.hub.db.write(hosts.drain, name, request.reason)
    return {"host": name}


@routes.add("DELETE", "/hosts/{host}")
async def forget_host(call: Call) -> None:
    await call.hub.db.write(hosts.forget, call.host)
