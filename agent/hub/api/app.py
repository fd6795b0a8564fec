"""Puts the routes together behind the check of who is calling."""

import socket
from contextlib import nullcontext
from functools import partial

from aiohttp import web
from sqlalchemy import literal, select

from agent.hub.api import clients, daemons, debugging, metrics, operators, runners, storage
from agent.hub.api.routing import MAX_BODY_BYTES, Call, Route, as_response
from agent.hub.hub import Hub
from agent.protocol.callers import Role, local_caller, require
from agent.serving import errors_as_json

_MODULES = clients, debugging, operators, daemons, runners, storage, metrics
ROUTES = [route for module in _MODULES for route in module.routes]


def application(hub: Hub) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        await hub.db.read(lambda tx: tx.execute(select(literal(1))).one())
        return await healthz(request)

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[errors_as_json])
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    app.add_routes(web.route(r.method, r.path, partial(_handle, hub, r)) for r in ROUTES)
    return app


async def _handle(hub: Hub, route: Route, request: web.Request) -> web.StreamResponse:
    peer: socket.socket = request.get_extra_info("socket")
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    is_local = peer is not None and peer.family == socket.AF_UNIX
    caller = local_caller(peer) if is_local else await hub.gate.identify(token)
    if not hub.own_host:  # whoever runs this hub is no host's own user
        caller = caller._replace(is_operator=False)
    require(caller, route.roles)
    from_client = Role.USER in route.roles
    with hub.serving(from_client), nullcontext() if is_local else hub.gate.serving(token):
        return as_response(await route.handler(Call(hub, caller, token, request)))
