"""Quarantine and release. The host keeps these itself, so they work while the hub is away."""

import socket
from functools import partial

from aiohttp import web

from agent.host.daemon import Daemon
from agent.protocol.callers import Role, local_caller, require
from agent.protocol.messages import DeviceChange
from agent.serving import validated


def routes(daemon: Daemon) -> list[web.RouteDef]:
    return [web.post("/v1/local/devices", partial(_change, daemon))]


async def _change(daemon: Daemon, request: web.Request) -> web.Response:
    peer = request.get_extra_info("socket")
    if peer.family != socket.AF_UNIX:  # an embedded hub may listen on the network too
        raise web.HTTPNotFound
    require(local_caller(peer), {Role.ADMIN})
    change, devices = validated(DeviceChange, await request.read()), daemon.devices
    if change.quarantine is None:
        status = await devices.release(change.device)
    else:
        status = await devices.quarantine(change.device, change.quarantine)
    await daemon.flush()
    return web.json_response(status and status.model_dump(mode="json"))
