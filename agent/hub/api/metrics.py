"""The routes by which Prometheus reaches the fleet: the hub's metrics, and each host's."""

import gzip

from aiohttp import web

from agent.hub import host_metrics
from agent.hub.api.routing import Call, Routes
from agent.monitoring import HEADERS, render
from agent.protocol.callers import Role
from agent.protocol.metrics import MAX_REPORT_BYTES, MetricsReport
from agent.serving import validated

routes = Routes()


@routes.add("GET", "/metrics", Role.METRICS)
async def of_hub(call: Call) -> object:
    return web.Response(body=render(await call.hub.metrics.of_hub()), headers=HEADERS)


@routes.add("GET", "/metrics/targets", Role.METRICS)
async def targets(call: Call) -> object:
    """HTTP service discovery. Each host is at the address by which the caller has reached us."""
    return [
        {
            "targets": [call.request.host],
            "labels": {"instance": name, "__metrics_path__": f"/v1/hosts/{name}/metrics"},
        }
        for name in await call.hub.db.read(host_metrics.names)
    ]


@routes.add("GET", "/hosts/{host}/metrics", Role.METRICS)
async def of_host(call: Call) -> object:
    packed = await call.hub.db.read(host_metrics.packed, call.host)
    if "gzip" in call.request.headers.get("Accept-Encoding", ""):
        return web.Response(body=packed, headers=HEADERS | {"Content-Encoding": "gzip"})
    return web.Response(body=gzip.decompress(packed), headers=HEADERS)


@routes.add("PUT", "/hosts/{host}/metrics", Role.HOST)
async def receive(call: Call) -> None:
    name = call.host
    body = await call.request.clone(client_max_size=MAX_REPORT_BYTES).read()
    await call.hub.db.write(host_metrics.store, name, validated(MetricsReport, body))
