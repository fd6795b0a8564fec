"""The daemon's loops: tell the hub what the host has, and do what the hub orders."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import structlog

from agent import __version__, uplink
from agent.config import Settings
from agent.containers import firewall
from agent.containers.engine import Engine, EngineError
from agent.host.disk.keeper import Keeper
from agent.host.exporter import Exporter
from agent.host.health.monitor import Monitor
from agent.host.supervisor import Host, Supervisor
from agent.protocol.errors import AgentError
from agent.protocol.health import Fault
from agent.protocol.http import RefusedError
from agent.protocol.messages import HostStatus, Instruction, Orders, Poll, Registration, Welcome
from agent.protocol.waiting import wait
from agent.uplink import Uplink, persistently
from agent.worker.spawner import Spawner

log = structlog.get_logger()

TICK_SECONDS = 1  # nothing tells us when another agent lets go of a device
CHECK_UP_SECONDS = 5
PING_SECONDS = 10
DISK_CHECKS_PER_REGISTRATION = 30  # its answer is how we learn that the profiles have changed


class Daemon:
    def __init__(
        self, settings: Settings, engine: Engine, hub: Uplink, spawner: Spawner, standalone: bool
    ) -> None:
        self.name = settings.host.name
        self.hub = hub
        self.registered = asyncio.Event()
        self.ticked_at = time.monotonic()  # it goes on ticking while the hub is away
        self.devices = Monitor(settings, settings.health, engine, self._change, self._went_bad)
        self.exporter = Exporter(self, settings, engine)
        self._disk = Keeper(settings, engine, lambda: bool(self.supervisor.attempts), standalone)
        self._register_at = 0.0
        self._settings = settings
        self._engine = engine
        self._spawner = spawner
        self._path = f"/hosts/{self.name}"
        self._changed = asyncio.Event()
        self._told = asyncio.Event()  # the hub has heard of every change
        self._refusing: str | None = None
        self._guarded = False
        self._tasks = asyncio.TaskGroup()
        self.supervisor = Supervisor(
            Host(
                settings=settings,
                engine=engine,
                hub=hub,
                spawner=spawner,
                devices=self.devices,
                tasks=self._tasks,
                report=self._changed.set,
                status=self.status,
                check_up=self._check_up,
            )
        )

    def status(self) -> HostStatus:
        attempts = self.supervisor.attempts
        return HostStatus(
            sequence=time.monotonic_ns(),
            devices=self.devices.status(),
            attempts={ticket: attempt.reported for ticket, attempt in attempts.items()},
            refusing=self._refusing,
        )

    def registration(self) -> Registration:
        return Registration(
            name=self.name,
            version=__version__,
            labels=self._settings.host.labels,
            inventory=self.devices.inventory,
            max_jobs=self._settings.host.max_jobs,
            default_image=self._settings.containers.default_image,
            guarded=self._guarded,
            status=self.status(),
        )

    def jobs(self) -> list[dict[str, Any]]:
        return [attempt.view(self.name) for attempt in self.supervisor.attempts.values()]

    def reload(self, settings: Settings) -> None:
        """Take up new labels and a new number of job slots. The rest needs a restart."""
        update = {"labels": settings.host.labels, "max_jobs": settings.host.max_jobs}
        host = self._settings.host.model_copy(update=update)
        self._settings = self._settings.model_copy(update={"host": host})
        self._register_at = 0  # an embedded hub has new profiles too
        self._change()

    async def flush(self) -> None:
        """Have the hub show a change by the time that its maker looks, if the hub is there."""
        self._told.clear()
        self._changed.set()
        await wait(self._told, TICK_SECONDS)

    async def run(self) -> None:
        """Until cancelled, which leaves the workers running for the next daemon to adopt."""
        async with self._tasks as tasks:
            await self.supervisor.adopt()
            await asyncio.gather(self._guard(), self._check_up())
            for loop in (self.devices.run, self._tick, self._report, self._obey, self._watch_host):
                tasks.create_task(loop(), name=loop.__name__)
            tasks.create_task(self.exporter.run(), name="metrics")
            tasks.create_task(self._disk.run(), name="disk")
            await self._spawner.died()
            raise AgentError("The process that forks workers has died. Start the daemon again.")

    def _change(self) -> None:
        self._changed.set()
        self.supervisor.nudge()

    def _went_bad(self, job: str, fault: Fault) -> None:
        self.supervisor.device_went_bad(job, fault)

    async def _guard(self) -> None:
        containers = self._settings.containers
        self._guarded = (
            containers.network == "none"
            or await firewall.block(containers.blocked_ranges)
            or containers.waive_block
        )
        if not self._guarded:
            log.warning("unguarded", detail=firewall.UNGUARDED)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.ticked_at = time.monotonic()
            self._change()

    async def _report(self) -> None:
        """Register, and from then on say whatever has changed."""
        registered, reported = None, None
        while True:
            self._changed.clear()
            status = self.status()
            news = (inventory := self.devices.inventory, self._settings)
            if news != registered or time.monotonic() >= self._register_at:
                await self._register()
                if news != registered:
                    count = len(inventory.devices)
                    log.info("registered", host=self.name, devices=count, notes=inventory.notes)
                registered, reported = news, None
                self.registered.set()
            elif (state := status.model_copy(update={"sequence": 0})) != reported:
                with self._in_case_forgotten():
                    report = partial(self.hub.call, "PUT", f"{self._path}/status", status)
                    await persistently(report)
                    reported = state
            if not self._changed.is_set():
                self._told.set()
            await self._changed.wait()

    @contextmanager
    def _in_case_forgotten(self) -> Iterator[None]:
        """A hub whose database is from a backup can know the host's token, and not the host."""
        try:
            yield
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            log.warning("registering_again", error=str(error))
            self.registered.clear()
            self._register_at = 0

    async def _register(self) -> None:
        seconds = self._settings.disk.check_seconds * DISK_CHECKS_PER_REGISTRATION
        self._register_at = time.monotonic() + seconds
        answer = await persistently(lambda: self.hub.call("PUT", self._path, self.registration()))
        self._disk.pins.want(Welcome.model_validate(answer).images, self.devices.inventory)

    async def _obey(self) -> None:
        attempts = self.supervisor.attempts

        async def poll() -> Orders:
            seen = {ticket: a.cancel.count if a.cancel else 0 for ticket, a in attempts.items()}
            answer = await self.hub.call("POST", f"{self._path}/orders", Poll(attempts=seen))
            return Orders.model_validate(answer)

        while await self.registered.wait():
            orders = Orders()
            with self._in_case_forgotten():
                orders = await persistently(poll)
            for assignment in orders.start:
                self.supervisor.start(assignment)
            for ticket, cancel in orders.cancel.items():
                if ticket in attempts:
                    attempts[ticket].stop(cancel)
            for ticket, session in orders.sessions:
                if ticket in attempts:
                    attempts[ticket].tell(Instruction(session=session))

    async def _watch_host(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS if self._refusing else CHECK_UP_SECONDS)
            await self._check_up()

    async def _check_up(self) -> None:
        """Jobs that would only fail here are better off in the queue."""
        try:
            async with asyncio.timeout(PING_SECONDS):  # 3.11's `wait_for` can swallow a cancel
                await self._engine.call(self._engine.api.ping)
            refusing = await self._disk.refusal()
        except (EngineError, TimeoutError):
            refusing = "its container engine does not answer"
        if refusing != self._refusing:
            log.warning("refusing_jobs" if refusing else "taking_jobs", reason=refusing)
            self._refusing = refusing
            self._change()


@asynccontextmanager
async def open_daemon(
    settings: Settings, spawner: Spawner, *, standalone: bool = False
) -> AsyncIterator[Daemon]:
    """A `standalone` one serves one command, and then exits."""
    with closing(Engine.connect()) as engine:
        async with uplink.connect(settings) as hub:
            daemon = Daemon(settings, engine, hub, spawner, standalone)
            await daemon.devices.start()
            yield daemon
