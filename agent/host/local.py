"""What a daemon that has joined a hub answers on its own socket, with the host's credential."""

import asyncio

from aiohttp import web

from agent.host.daemon import Daemon
from agent.protocol.callers import Role, local_caller, require
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Drain
from agent.protocol.views import Json, add_telemetry, host_view, telemetry_view
from agent.serving import errors_as_json, validated

HUB_SECONDS = 2


def application(daemon: Daemon) -> web.Application:
    hub = daemon.hub

    def with_telemetry(view: Json) -> web.Response:
        return web.json_response(add_telemetry(view, telemetry_view(daemon.exporter.telemetry())))

    async def status(_: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(HUB_SECONDS):
                view = await hub.call("GET", "/status", params={"host": daemon.name})
                return with_telemetry(view)
        except (UnreachableError, RefusedError, TimeoutError) as error:
            reason = str(error) or "The hub does not answer."
        registration = daemon.registration().model_dump(mode="json")
        view = host_view(daemon.name, "offline", reason, registration, registration["status"])
        return with_telemetry(view | {"jobs": daemon.jobs()})

    async def drain(request: web.Request) -> web.Response:
        require(local_caller(request.get_extra_info("socket")), {Role.ADMIN})
        asked = validated(Drain, await request.read())
        named = Drain(host=asked.host or daemon.name, reason=asked.reason)
        return web.json_response(await hub.call("POST", "/drain", named))

    app = web.Application(middlewares=[errors_as_json])
    app.add_routes([web.get("/v1/status", status), web.post("/v1/drain", drain)])
    return app
