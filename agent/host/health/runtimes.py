"""Asks each TPU job's libtpu how busy its chips are, since the hardware does not say."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from agent.config import Settings
from agent.containers.engine import Engine, EngineError, Json
from agent.devices import libtpu
from agent.host.health.tenancy import Tenancy
from agent.protocol.devices import Inventory
from agent.protocol.health import HealthOptions
from agent.worker import cleanup


class TpuRuntimes:
    def __init__(self, settings: Settings, options: HealthOptions, engine: Engine) -> None:
        owner = cleanup.owner_labels(settings.state_dir)
        self._ours: Json = {"label": [f"{name}={value}" for name, value in owner.items()]}
        self._seconds = options.busy_seconds
        self._engine = engine

    async def follow(self, inventory: Inventory, tenancies: Mapping[str, Tenancy]) -> None:
        """Keeps each tenancy's `reported` up to date. Returns at once on a host without TPUs."""
        chips = {device.id for device in inventory.devices if device.vendor == "google"}
        while chips:
            await asyncio.sleep(self._seconds)
            if on_chips := [t for t in tenancies.values() if chips.intersection(t.devices)]:
                with suppress(EngineError):
                    found = await self._engine.call(self._engine.api.containers, filters=self._ours)
                    await asyncio.gather(*(self._ask(tenancy, found) for tenancy in on_chips))

    async def _ask(self, tenancy: Tenancy, containers: list[Json]) -> None:
        addresses = (
            network["IPAddress"]
            for container in containers
            if container["Labels"].get(cleanup.TICKET, "").rpartition("-")[0] == tenancy.job
            for network in container["NetworkSettings"]["Networks"].values()
        )
        for address in filter(None, addresses):
            if samples := await libtpu.chip_telemetry(address, len(tenancy.devices), self._seconds):
                tenancy.reported = dict(zip(tenancy.devices, samples, strict=True))
                return
        tenancy.reported = {}
