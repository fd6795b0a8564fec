"""Puts the routes together behind the check of who is calling."""

import socket
from functools import partial
from http import HTTPStatus

from aiohttp import web

from agent.hub.api import clients, daemons, storage
from agent.hub.api.routing import MAX_BODY_BYTES, Call, Route, as_response, error_response
from agent.hub.callers import GROUP, Caller, Role, local_caller
from agent.hub.hub import Hub
from agent.protocol.errors import AgentError, UsageError
from agent.protocol.http import RefusedError

ROUTES = [*clients.routes, *daemons.routes, *storage.routes]


def application(hub: Hub) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.route(r.method, r.path, partial(_handle, hub, r)) for r in ROUTES)
    return app


async def _handle(hub: Hub, route: Route, request: web.Request) -> web.StreamResponse:
    try:
        caller = _identify(request)
        if caller.role not in route.roles:
            raise RefusedError(HTTPStatus.FORBIDDEN, _why_not(caller, route))
        with hub.serving(counts=Role.HOST not in route.roles):
            return as_response(await route.handler(Call(hub, caller, request)))
    except web.HTTPRequestEntityTooLarge:
        return error_response(UsageError(f"The request is over {MAX_BODY_BYTES >> 20} MiB."))
    except AgentError as error:
        return error_response(error)


def _identify(request: web.Request) -> Caller:
    peer: socket.socket = request.get_extra_info("socket")
    return local_caller(peer)


def _why_not(caller: Caller, route: Route) -> str:
    if caller.role is Role.GUEST and Role.USER in route.roles:
        return f"{caller.name} may only read status here. To run jobs, join the group '{GROUP}'."
    roles = " or ".join(sorted(route.roles))
    return f"This needs the role {roles}, and {caller.name} has the role {caller.role}."
