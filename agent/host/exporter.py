"""The host's metrics: gathered from memory, served here, and sent to the hub."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog
from aiohttp import web
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from agent import monitoring
from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.host.disk.space import engine_folder
from agent.monitoring import gauge
from agent.protocol.devices import Device
from agent.protocol.errors import UnreachableError
from agent.protocol.health import Telemetry
from agent.protocol.http import RefusedError
from agent.protocol.messages import DeviceStatus, Phase
from agent.protocol.metrics import MetricsReport
from agent.protocol.states import DeviceState
from agent.worker.runner.releases import outdated_seconds

if TYPE_CHECKING:
    from agent.host.daemon import Daemon

log = structlog.get_logger()

ENGINE_SECONDS = 5

_DEVICE = ("device", "vendor", "model")
_SENSORS = (  # a field of Telemetry, and its metric
    ("utilization", "fleet_device_utilization_ratio", "How busy it is; a TPU's duty cycle."),
    ("memory_used_bytes", "fleet_device_memory_used_bytes", "Its memory in use; a TPU's HBM."),
    ("temperature_celsius", "fleet_device_temperature_celsius", "Its temperature."),
    ("power_watts", "fleet_device_power_watts", "The power that it draws."),
)


class Exporter:
    def __init__(self, daemon: "Daemon", settings: Settings, engine: Engine) -> None:
        self._daemon = daemon
        self._engine = engine
        self._state_dir = settings.state_dir
        self._seconds = settings.metrics.send_seconds
        self._disks = monitoring.Disks(state=settings.state_dir)
        if settings.disk.engine_dir:
            self._disks.folders["engine"] = settings.disk.engine_dir
        self._halted_since: dict[str, float] = {}  # by ticket
        self._refused = False

    def telemetry(self) -> dict[str, Telemetry]:
        return {id: reading.telemetry for id, reading in self._daemon.devices.readings().items()}

    def collect(self) -> list[Metric]:
        devices = self._daemon.devices
        return [
            monitoring.build_info(),
            *device_metrics(devices.inventory.devices, devices.status(), self.telemetry()),
            *self._jobs(),
            *self._disks.collect(),
            gauge(
                "fleet_runner_outdated_seconds",
                "How long GitHub's runner here has lacked a release. It is refused after 30 days.",
                [],
                {(): outdated_seconds(self._state_dir, time.time())},
            ),
        ]

    def application(
        self, fleet: Callable[[], Awaitable[Iterable[Metric]]] | None = None
    ) -> web.Application:
        """`fleet` gives an embedded hub's metrics."""

        async def scrape() -> list[Metric]:
            return [*(await fleet() if fleet else ()), *self.collect()]

        async def problem() -> str | None:
            if not self._daemon.registered.is_set():
                return "not registered with the hub yet"
            return self._daemon.status().refusing

        return monitoring.application(scrape, problem)

    async def run(self) -> None:
        await self._disks.refresh()
        await asyncio.sleep(random.uniform(0, self._seconds))  # a fleet may start all at once
        while True:
            await self._find_engines_disk()
            await self._disks.refresh()
            if self._daemon.registered.is_set():
                await self._send()
            await asyncio.sleep(self._seconds)

    async def _find_engines_disk(self) -> None:
        if "engine" not in self._disks.folders:
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(ENGINE_SECONDS):
                    about = await self._engine.call(self._engine.api.info)
                self._disks.folders["engine"] = engine_folder(about)

    async def _send(self) -> None:
        """Once: the next report is better than a repeat of this one."""
        text = monitoring.render(self.collect())
        report = MetricsReport.of(text, self.telemetry(), self._seconds)
        try:
            with suppress(UnreachableError):  # which the daemon's other loops report
                await self._daemon.hub.call("PUT", f"/hosts/{self._daemon.name}/metrics", report)
                self._refused = False
        except RefusedError as error:
            if not self._refused:
                log.warning("metrics_refused", error=str(error))
            self._refused = True

    def _jobs(self) -> Iterator[Metric]:
        supervisor, now = self._daemon.supervisor, time.time()
        attempts = supervisor.attempts
        for record in (attempt.record for attempt in attempts.values()):
            if record.lease:
                supervisor.accounts.charge(record, self._daemon.devices.usage(record.job), now)
        yield from supervisor.accounts.collect()

        halted = [t for t, attempt in attempts.items() if attempt.progress.phase is Phase.HALTED]
        self._halted_since = {ticket: self._halted_since.get(ticket, now) for ticket in halted}
        oldest = now - min(self._halted_since.values()) if halted else None
        backlog = sum(shipper.backlog for shipper in supervisor.shippers.values())
        for name, about, value in (
            ("fleet_jobs_running", "Jobs on this host, halted ones included.", len(attempts)),
            ("fleet_jobs_halted", "Jobs that are halted for a shell.", len(halted)),
            ("fleet_halt_oldest_seconds", "The age of the oldest halt.", oldest),
            ("fleet_spool_backlog_bytes", "Logs that have not reached the hub yet.", backlog),
        ):
            yield gauge(name, about, [], {(): value})


def device_metrics(
    devices: Sequence[Device],
    status: Mapping[str, DeviceStatus],
    telemetry: Mapping[str, Telemetry],
) -> Iterator[Metric]:
    named = {(d.id, d.vendor, d.model): d for d in devices}
    states = {
        (*key, state): status[device.id].state is state
        for key, device in named.items()
        for state in DeviceState
    }
    yield gauge("fleet_device_state", "1 for the state that it is in.", [*_DEVICE, "state"], states)
    sizes = {key: device.memory_bytes for key, device in named.items()}
    yield gauge("fleet_device_memory_size_bytes", "The memory that it has.", _DEVICE, sizes)

    readings = {key: telemetry[device.id] for key, device in named.items()}
    for field, name, about in _SENSORS:
        yield gauge(name, about, _DEVICE, {key: getattr(r, field) for key, r in readings.items()})
    errors = CounterMetricFamily(
        "fleet_device_errors", "Errors since its driver was loaded.", labels=[*_DEVICE, "kind"]
    )
    for key, reading in readings.items():
        for kind in ("corrected", "uncorrected"):
            if (count := getattr(reading, f"{kind}_errors")) is not None:
                errors.add_metric([*key, kind], count)
    yield errors
