"""The host's `/metrics`, `/healthz` and `/readyz`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from agent import __version__
from agent.host.attempt import Record
from agent.protocol.health import Usage
from agent.protocol.messages import Result
from agent.protocol.states import DeviceState

if TYPE_CHECKING:
    from agent.host.daemon import Daemon

_REGISTRY = CollectorRegistry()
_JOBS = Counter("fleet_jobs", "Jobs that ended here.", ["result", "cause"], registry=_REGISTRY)
_DURATION = Histogram(
    "fleet_job_duration_seconds",
    "Time from a job's arrival on the host to its end.",
    buckets=(1, 5, 15, 60, 300, 900, 1800, 3600, 7200, 14400, 28800),
    registry=_REGISTRY,
)


def job_ended(record: Record, result: Result, usage: Usage, now: float) -> None:
    _JOBS.labels(result.state, result.cause or "").inc()
    _DURATION.observe(now - record.started)


class _HostCollector(Collector):
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    def collect(self) -> Iterator[Metric]:
        status = self._daemon.status()
        build = GaugeMetricFamily("fleet_build_info", "The agent's version.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield GaugeMetricFamily("fleet_jobs_running", "Jobs on this host.", len(status.attempts))
        states = GaugeMetricFamily(
            "fleet_device_state",
            "1 for the state that a device is in.",
            labels=["device", "vendor", "model", "state"],
        )
        for device in self._daemon.devices.inventory.devices:
            for state in DeviceState:
                value = status.devices[device.id].state is state
                states.add_metric([device.id, device.vendor, device.model, state], value)
        yield states


def application(daemon: "Daemon") -> web.Application:
    _REGISTRY.register(_HostCollector(daemon))

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(_REGISTRY), headers=headers)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        problem = (
            daemon.status().refusing
            if daemon.registered.is_set()
            else "not registered with the hub yet"
        )
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (metrics, healthz, readyz))
    return app
