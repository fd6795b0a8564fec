"""Leases devices, and owns the state of each.

    free ──take──▶ leased ──finish──▶ checking ──▶ free
      │              │                   │          ▲
      └──────────────┴───────────────────┴──▶ quarantined

A device is read before a lease, after it, and at intervals. It is `checking` while it has a holder,
has not settled, or is being probed; on a healthy one that state is never seen.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import structlog

from agent.config import Settings
from agent.containers.engine import Engine
from agent.devices import locks, verdict
from agent.devices.allocation import allocate
from agent.devices.passthrough import passthrough
from agent.devices.requests import Request, request_for, smallest_lease
from agent.devices.verdict import Action, Quarantine, Until
from agent.host.health.doubts import Doubts
from agent.host.health.probes import NoVerdictError, Prober
from agent.host.health.roster import Roster, Slot
from agent.host.health.runtimes import TpuRuntimes
from agent.host.health.tenancy import Tenancy
from agent.protocol.devices import Inventory
from agent.protocol.errors import JobError, UsageError
from agent.protocol.health import Fault, HealthOptions, Reading, Sign, Usage
from agent.protocol.messages import DeviceStatus, Lease
from agent.protocol.states import Cause, DeviceState
from agent.protocol.waiting import wait

log = structlog.get_logger()

FIRST_RECHECK_SECONDS = 0.01
READINGS_PER_DISCOVERY = 3

_WAY_OUT = {
    Until.GONE: "",
    Until.RESET: " Reboot the host, or reset the device and run `agent release {id}`.",
    Until.RELEASED: " `agent release {id}` puts it back in service.",
}
_IF_DOUBTED = (
    " The probe has yet to pass on this host, so it may be at fault itself: "
    "check health.probes.{vendor}, then run `agent release {id}`."
)


class Monitor:
    def __init__(
        self,
        settings: Settings,
        options: HealthOptions,
        engine: Engine,
        changed: Callable[[], None],
        went_bad: Callable[[str, Fault], None],
    ) -> None:
        """`changed` follows a change of `status()` or `inventory`. `went_bad` comes once a job."""
        self.prober = Prober(settings, options, engine)
        self._doubts = Doubts()
        self._root = settings.host.root
        self._runtimes = TpuRuntimes(settings, options, engine)
        self._options = options
        self._changed = changed
        self._went_bad = went_bad
        self._roster = Roster(settings, options, changed)
        self._tenancies: dict[str, Tenancy] = {}  # by job

    @property
    def inventory(self) -> Inventory:
        """It changes when a device comes back or is forgotten, or a probe is in doubt."""
        found, notes = self._roster.inventory, self._doubts.notes.values()
        return replace(found, notes=(*found.notes, *notes)) if notes else found

    async def start(self) -> Inventory:
        await self._roster.load()
        await self._check(self._roster.slots)
        return self.inventory

    async def run(self) -> None:
        """Until cancelled. Call it once the jobs from before a restart are resumed."""
        watched: set[Slot] = set()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._runtimes.follow(self.inventory, self._tenancies))
                while True:
                    for slot in set(self._roster.slots.values()) - watched:
                        watched.add(slot)
                        tasks.create_task(self._watch(slot), name=slot.device.id)
                    await asyncio.sleep(self._options.idle_seconds * READINGS_PER_DISCOVERY)
                    await self._welcome_back()
        finally:
            self._roster.observer.log.close()
            await self._roster.save()

    def status(self) -> dict[str, DeviceStatus]:
        slots = self._roster.slots
        elsewhere = locks.held_elsewhere(self._root, (i for i, s in slots.items() if not s.tenancy))
        return {id: _status(slot, id in elsewhere) for id, slot in slots.items()}

    def readings(self) -> dict[str, Reading]:
        """The latest of each device."""
        return {id: slot.reading for id, slot in self._roster.slots.items()}

    def usage(self, job: str) -> Usage:
        """So far. Ask before `finish`."""
        tenancy = self._tenancies.get(job)
        return tenancy.meter.usage(time.monotonic()) if tenancy else Usage()

    async def take(self, job: str, requests: Sequence[str]) -> Lease | None:
        """The lease for a job that has not begun to use one. After None, ask again on `changed`.

        Devices are set aside before the first wait, so calls for several jobs may overlap.
        """
        if tenancy := self._tenancies.get(job):
            if not tenancy.lease or not any(s.record.quarantine for s in self._slots(tenancy)):
                return tenancy.lease
            self.give_back(job)
        request = request_for(requests, self.inventory)
        if not isinstance(request, Request):
            raise JobError(f"'{request.label}' {request.reason}", Cause.NO_HOST)
        while True:
            free = {id for id, s in self.status().items() if s.state is DeviceState.FREE}
            ids = allocate(request, self.inventory, free)
            if ids is None or (lock := locks.acquire(self._root, ids)) is None:
                return None
            tenancy = self._occupy(Tenancy(job, ids, lock))
            try:
                await self._check(ids)
                if tenancy.over.is_set():
                    return None
                if all(slot.verdict.action is Action.HEALTHY for slot in self._slots(tenancy)):
                    needs = passthrough(ids, self.inventory, self._root)
                    tenancy.lease = Lease(devices=list(ids), passthrough=needs)
                    tenancy.log_sequence = self._roster.observer.log.sequence
                    self._begin(tenancy)
                    return tenancy.lease
            finally:
                if not tenancy.lease:
                    self._vacate(tenancy)

    def resume(self, job: str, ids: Sequence[str]) -> None:
        """Take over a lease from before a restart."""
        self._begin(self._occupy(Tenancy(job, ids, locks.join(self._root, ids))))

    def give_back(self, job: str) -> None:
        """End a lease that was never used. Safe to repeat."""
        if tenancy := self._tenancies.get(job):
            self._vacate(tenancy)

    async def finish(self, job: str, failed: bool) -> Fault | None:
        """End a lease once the job's containers are gone, and say if a device let the job down.

        If the job failed and a probe is due, this waits for it: it decides whose failure it was.
        """
        if not (tenancy := self._tenancies.get(job)):
            return None
        slots = self._slots(tenancy)
        if not tenancy.running:
            self._vacate(tenancy)
            return None
        tenancy.running = False
        try:
            for slot in slots:
                slot.record = verdict.after_job(slot.record, failed, self._options)
            await self._check(tenancy.devices)
        finally:
            self._vacate(tenancy)
        if tenancy.fault or not failed:
            return tenancy.fault
        if tenancy.glitch:
            return tenancy.glitch
        await asyncio.gather(*map(self._probe_if_due, slots))
        for slot in slots:
            silence = None if slot.reading.answered else verdict.SILENT
            if cause := verdict.fatal_cause(slot.record, slot.reading) or silence:
                return self._fault(tenancy, slot, cause)
        return None

    async def quarantine(self, device: str, reason: str) -> DeviceStatus:
        """The operator's. A job that is on the device runs to its end."""
        slot = self._roster.find(device)
        said = "".join(filter(str.isprintable, " ".join(reason.split())))[:200].rstrip(".")
        text = f"The operator took it out: {said}." if said else "The operator took it out."
        slot.record = verdict.quarantined(slot.record, Quarantine(text, Until.RELEASED, False))
        self._roster.judge(slot, replace(slot.reading, signals=()))
        await self._roster.save()
        return self.status()[slot.device.id]

    async def release(self, device: str) -> DeviceStatus | None:
        """Its state after a new reading, or None if it was gone and is now forgotten."""
        slot = self._roster.find(device)
        id = slot.device.id
        await self._welcome_back()
        if id in self._roster.observer.absent() and not self._roster.is_on_bus(slot.device):
            if slot.tenancy:
                raise UsageError(f"{id} is still leased. Try again once its job has ended.")
            self._roster.forget(id)
            await self._roster.save()
            return None
        slot.record = verdict.released(slot.record)
        await self._check([id])
        return self.status().get(id)

    async def _welcome_back(self) -> None:
        if await self._roster.look_for_absentees():
            await self._check(self._roster.slots)

    def _slots(self, tenancy: Tenancy) -> list[Slot]:
        # A job from before a restart may hold a device that the settings now leave out.
        return [slot for id in tenancy.devices if (slot := self._roster.slots.get(id))]

    def _occupy(self, tenancy: Tenancy) -> Tenancy:
        if tenancy.job:
            self._tenancies[tenancy.job] = tenancy
        for slot in self._slots(tenancy):
            slot.tenancy = tenancy
        return tenancy

    def _begin(self, tenancy: Tenancy) -> None:
        tenancy.running, tenancy.glitch = True, None
        for slot in self._slots(tenancy):
            slot.wake.set()
        self._changed()

    def _vacate(self, tenancy: Tenancy) -> None:
        if tenancy.over.is_set():
            return
        tenancy.over.set()
        tenancy.lock.release()
        if tenancy.job:
            del self._tenancies[tenancy.job]
        for slot in self._slots(tenancy):
            slot.tenancy = None
            slot.wake.set()
        self._changed()

    async def _watch(self, slot: Slot) -> None:
        while self._roster.slots.get(slot.device.id) is slot:
            slot.wake.clear()
            await self._probe_if_due(slot)
            # On the clock's beat, so that all devices share one look at the host's processes.
            period = self._period(slot)
            if not await wait(slot.wake, period - time.monotonic() % period):
                await self._check([slot.device.id])

    def _period(self, slot: Slot) -> float:
        if slot.tenancy:
            return self._options.busy_seconds
        if slot.verdict.action is Action.HOLD:  # memory drains in moments; a holder can stay days
            waited = time.monotonic() - slot.since
            return min(max(waited / 2, FIRST_RECHECK_SECONDS), self._options.idle_seconds)
        return self._options.idle_seconds

    async def _check(self, ids: Iterable[str]) -> None:
        slots = [slot for id in ids if (slot := self._roster.slots.get(id))]
        await asyncio.gather(*map(self._read, slots))
        if not all(map(self._roster.is_saved, slots)):
            await self._roster.save()

    async def _read(self, slot: Slot) -> None:
        id = slot.device.id
        async with slot.turn:
            if self._roster.slots.get(id) is not slot:
                return
            tenancy = slot.tenancy
            in_use = tenancy.running if tenancy else bool(locks.held_elsewhere(self._root, [id]))
            reading = await self._roster.observer.read(slot.device, idle=not in_use)
            if tenancy and in_use:
                reading = replace(reading, telemetry=tenancy.reported.get(id, reading.telemetry))
                tenancy.meter.add(id, reading.telemetry, time.monotonic())
            glitches = [s for s in verdict.news(slot.record, reading) if s.sign is Sign.GLITCH]
            self._roster.judge(slot, reading)
        if not (tenancy := slot.tenancy) or not tenancy.job or tenancy.fault:
            return
        if glitches:
            tenancy.glitch = self._fault(tenancy, slot, glitches[0].text)
        if cause := verdict.fatal_cause(slot.record, reading):
            tenancy.fault = self._fault(tenancy, slot, cause)
            if tenancy.running:
                self._went_bad(tenancy.job, tenancy.fault)

    def _fault(self, tenancy: Tenancy, slot: Slot, cause: str) -> Fault:
        id = slot.device.id
        lines = self._roster.observer.log.lines(slot.device.pci, after=tenancy.log_sequence)
        return Fault(device=id, reason=f"{id} failed: {cause}", kernel_lines=lines)

    async def _probe_if_due(self, slot: Slot) -> None:
        """Returns when the probe is over, also one that another caller began."""
        if slot.tenancy and not slot.tenancy.job:
            await slot.tenancy.over.wait()
            return
        if slot.verdict.action is not Action.PROBE:
            return
        # A TPU chip may be usable only together with others. They then pass or fail as one.
        ids = smallest_lease(slot.device.id, self.inventory)
        slots = [self._roster.slots[id] for id in ids]
        if not all(s.vacant for s in slots) or not (lock := locks.acquire(self._root, ids)):
            return
        tenancy = self._occupy(Tenancy(None, ids, lock, running=True))
        try:
            await self._probe(tenancy, slot.verdict.reason)
        finally:
            self._vacate(tenancy)

    async def _probe(self, tenancy: Tenancy, why: str | None) -> None:
        ids, slots, outcome = tenancy.devices, self._slots(tenancy), None
        vendor = slots[0].device.vendor
        try:
            outcome = await self.prober.probe([s.device for s in slots], self.inventory)
            log.info("device_probed", devices=ids, why=why, failure=outcome.failure)
        except NoVerdictError as error:
            log.error("probe_cannot_run", devices=ids, error=str(error))
            self._doubts.cannot_run(vendor, str(error))
        tenancy.running = False
        # Judged first, so that what the probe itself caused does not call for another.
        await self._check(ids)
        kin = (slot for slot in self._roster.slots.values() if slot.device.vendor == vendor)
        others = {slot: slot.record for slot in kin if slot not in slots}
        if outcome:
            self._doubts.settle(slots, list(others), outcome)
        else:
            for slot in slots:
                slot.record = verdict.after_probe(slot.record, None)
        await self._check([*ids, *(s.device.id for s, was in others.items() if s.record != was)])


def _status(slot: Slot, held_elsewhere: bool) -> DeviceStatus:
    job = slot.tenancy.job if slot.tenancy else None
    if slot.verdict.action is Action.QUARANTINE:
        reason = slot.verdict.reason or ""
        if quarantine := slot.record.quarantine:
            way_out = _IF_DOUBTED if quarantine.doubted else _WAY_OUT[quarantine.until]
            reason += way_out.format(id=slot.device.id, vendor=slot.device.vendor)
        return DeviceStatus(state=DeviceState.QUARANTINED, job=job, reason=reason)
    if job:
        return DeviceStatus(state=DeviceState.LEASED, job=job)
    if held_elsewhere:
        return DeviceStatus(state=DeviceState.LEASED, reason="another agent holds it")
    if slot.verdict.action is Action.HOLD:
        return DeviceStatus(state=DeviceState.CHECKING, reason=slot.verdict.reason)
    if slot.tenancy or slot.verdict.action is Action.PROBE:
        reason = f"It is being probed. {slot.verdict.reason or ''}".rstrip()
        return DeviceStatus(state=DeviceState.CHECKING, reason=reason)
    return DeviceStatus(state=DeviceState.FREE)
