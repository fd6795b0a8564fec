import asyncio
import time
from contextlib import suppress

import pytest

from agent.config import Settings
from agent.host.health.monitor import Monitor
from agent.protocol.health import HealthOptions
from tests.support.faults import Faults
from tests.support.hosts import amd_host, nvidia_host, tpu_host
from tests.support.nvml import nvml, nvml_library

__all__ = ["nvml", "nvml_library"]

QUICK = {"idle_seconds": 0.03, "busy_seconds": 0.02}


class Host:
    """A simulated host, and a monitor of it that can be restarted."""

    def __init__(self, folder, nvml):
        self.root, self.state = folder / "root", folder / "state"
        self.state.mkdir()
        self.engine = None  # only probes and TPU jobs need one
        self.gone_bad = []
        self.changes = 0
        self._nvml = nvml
        self._running = None

    def has(self, kind, *arguments, **traits):
        if kind == "nvidia":
            nvidia_host(self.root, self._nvml, *arguments, **traits)
        else:
            {"amd": amd_host, "tpu": tpu_host}[kind](self.root, *arguments, **traits)
        return Faults(self.root, self._nvml)

    async def start(self, *, watch=True, resume=None, devices=None, **options):
        """Without `watch`, devices are read only before and after a lease."""
        await self.stop()
        self.settings = Settings(
            state_dir=self.state,
            host={"root": self.root},
            containers={"pull": "never"},
            devices=devices or {},
        )
        self.monitor = Monitor(
            self.settings,
            HealthOptions(**QUICK | options),
            self.engine,
            self._changed,
            lambda job, fault: self.gone_bad.append((job, fault)),
        )
        await self.monitor.start()
        for job, ids in (resume or {}).items():
            self.monitor.resume(job, ids)
        if watch:
            self._running = asyncio.create_task(self.monitor.run())
        return self.monitor

    async def stop(self):
        if running := self._running:
            self._running = None
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running

    def states(self):
        return {id: status.state.value for id, status in self.monitor.status().items()}

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline, self.monitor.status()
            if self._running and self._running.done():
                self._running.result()
            await asyncio.sleep(0.005)
        return value

    async def becomes(self, id, state):
        """Returns the reason."""
        await self.until(lambda: self.states().get(id) == state)
        return self.monitor.status()[id].reason

    async def read_again(self, id):
        """Waits for a reading that began after this call."""
        for _ in range(2):
            last = self.monitor.readings()[id]
            await self.until(lambda last=last: self.monitor.readings()[id] is not last)

    async def job(self, failed=False, requests=("gpu",)):
        await self.monitor.take("job", requests)
        return await self.monitor.finish("job", failed)

    def _changed(self):
        self.changes += 1


@pytest.fixture
async def host(tmp_path, nvml):
    host = Host(tmp_path, nvml)
    yield host
    await host.stop()
