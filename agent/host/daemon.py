"""The daemon's loops: tell the hub what the host has, and do what the hub orders."""

import asyncio
import time
from functools import partial
from typing import Any

import structlog

from agent import __version__
from agent.config import Settings
from agent.containers import firewall
from agent.containers.engine import Engine, EngineError
from agent.host.leases import Leases
from agent.host.supervisor import Supervisor
from agent.protocol.devices import Inventory
from agent.protocol.errors import AgentError
from agent.protocol.messages import HostStatus, Instruction, Orders, Poll, Registration
from agent.protocol.waiting import wait
from agent.uplink import Uplink, persistently
from agent.worker.spawner import Spawner

log = structlog.get_logger()

TICK_SECONDS = 1  # nothing tells us when another agent lets go of a device
ENGINE_CHECK_SECONDS = 5


class Daemon:
    def __init__(
        self,
        settings: Settings,
        inventory: Inventory,
        engine: Engine,
        hub: Uplink,
        spawner: Spawner,
    ) -> None:
        self.name = settings.host.name
        self.hub = hub
        self.registered = asyncio.Event()
        self.leases = Leases(settings.host.root, inventory)
        self._settings = settings
        self._engine = engine
        self._spawner = spawner
        self._path = f"/hosts/{settings.host.name}"
        self._changed = asyncio.Event()
        self._refusing: str | None = None
        self._guarded = False
        self._tasks = asyncio.TaskGroup()
        self._supervisor = Supervisor(
            settings, engine, hub, spawner, self.leases, self._tasks, self._changed.set, self.status
        )

    def status(self) -> HostStatus:
        attempts = self._supervisor.attempts
        return HostStatus(
            sequence=time.monotonic_ns(),
            devices=self.leases.status(),
            attempts={ticket: attempt.progress for ticket, attempt in attempts.items()},
            refusing=self._refusing,
        )

    def registration(self) -> Registration:
        return Registration(
            version=__version__,
            labels=self._settings.host.labels,
            inventory=self.leases.inventory,
            max_jobs=self._settings.host.max_jobs,
            default_image=self._settings.containers.default_image,
            guarded=self._guarded,
            status=self.status(),
        )

    def jobs(self) -> list[dict[str, Any]]:
        return [attempt.view(self.name) for attempt in self._supervisor.attempts.values()]

    async def run(self) -> None:
        """Until cancelled, which leaves the workers running for the next daemon to adopt."""
        async with self._tasks as tasks:
            await self._supervisor.adopt()
            await self._register()
            tasks.create_task(self._report_status(), name="status")
            tasks.create_task(self._obey_orders(), name="orders")
            tasks.create_task(self._watch_engine(), name="engine")
            await self._spawner.died()
            raise AgentError("The process that forks workers has died. Start the daemon again.")

    async def _register(self) -> None:
        containers, inventory = self._settings.containers, self.leases.inventory
        self._guarded = (
            containers.network == "none"
            or await firewall.block(containers.blocked_ranges)
            or containers.waive_block
        )
        if not self._guarded:
            log.warning("unguarded", detail=firewall.UNGUARDED)
        for note in inventory.notes:
            log.info("discovery_note", detail=note)
        await persistently(lambda: self.hub.call("PUT", self._path, self.registration()))
        log.info("registered", host=self.name, devices=len(inventory.devices))
        self.registered.set()

    async def _report_status(self) -> None:
        reported = None
        while True:
            await wait(self._changed, TICK_SECONDS)
            self._changed.clear()
            self._supervisor.grant_leases()
            status = self.status()
            if (news := status.model_dump(exclude={"sequence"})) != reported:
                await persistently(partial(self.hub.call, "PUT", f"{self._path}/status", status))
                reported = news

    async def _obey_orders(self) -> None:
        attempts = self._supervisor.attempts

        async def poll() -> Orders:
            seen = {
                t: attempt.cancel.count if attempt.cancel else 0 for t, attempt in attempts.items()
            }
            path = f"{self._path}/orders"
            return Orders.model_validate(await self.hub.call("POST", path, Poll(attempts=seen)))

        while True:
            orders = await persistently(poll)
            for assignment in orders.start:
                self._supervisor.start(assignment)
            for ticket, cancel in orders.cancel.items():
                if ticket in attempts:
                    attempts[ticket].stop(cancel)
            for ticket, session in orders.sessions:
                if ticket in attempts:
                    attempts[ticket].tell(Instruction(session=session))

    async def _watch_engine(self) -> None:
        """With the engine down, jobs are better off in the queue."""
        while True:
            await asyncio.sleep(TICK_SECONDS if self._refusing else ENGINE_CHECK_SECONDS)
            try:
                await self._engine.call(self._engine.api.ping)
                self._refusing = None
            except EngineError:
                self._refusing = "its container engine does not answer"
            self._changed.set()
