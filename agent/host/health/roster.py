"""The host's devices: which there are, and how each one is."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from agent.config import Settings
from agent.devices.discovery import discover, names_of
from agent.devices.machine import describe_machine
from agent.devices.observer import Observer
from agent.devices.reader import Reader
from agent.devices.verdict import Action, Record, Verdict, judge
from agent.host.health.ledger import Entry, Ledger, reconcile
from agent.host.health.tenancy import Tenancy
from agent.protocol.devices import Device, Inventory
from agent.protocol.errors import UsageError, did_you_mean
from agent.protocol.health import HealthOptions, Reading

log = structlog.get_logger()

DISCOVERY_READS = 4  # a vendor's library is started, asked and stopped; and then there is sysfs
_UNDISCOVERED = "The search for devices does not end. Look in `dmesg` for a driver that hangs."


@dataclass(eq=False)
class Slot:
    device: Device
    record: Record
    verdict: Verdict = field(default=Verdict(Action.HOLD, "It has not been read yet."))
    since: float = field(default_factory=time.monotonic)  # of the verdict's action
    reading: Reading = field(default_factory=Reading)
    tenancy: Tenancy | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # an old reading overrules no new one
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def vacant(self) -> bool:
        return self.tenancy is None and self.verdict.action in (Action.HEALTHY, Action.PROBE)


class Roster:
    inventory: Inventory  # once `load` has returned

    def __init__(
        self, settings: Settings, options: HealthOptions, changed: Callable[[], None]
    ) -> None:
        self.slots: dict[str, Slot] = {}
        self._root = root = settings.host.root
        self.observer = Observer(root, options.read_seconds)
        self._options = options
        self._ignored = {name.lower() for name in settings.devices.ignore}
        self._changed = changed
        self._ledger = Ledger(settings.state_dir, root)
        self._discovery = Reader(partial(discover, root, settings.devices, options.read_seconds))
        self._undiscovered = False

    async def load(self) -> None:
        known = self._ledger.load()
        if (found := await self._discover()) is None:
            self._undiscovered = True
            devices = tuple(replace(entry.device, fault=_UNDISCOVERED) for entry in known)
            found = replace(describe_machine(self._root), devices=devices, notes=(_UNDISCOVERED,))
        self._adopt(found, known)

    async def look_for_absentees(self) -> bool:
        """Whether a device has come back. A discovery that would cost a working one is ignored."""
        absent = self.observer.absent()
        if not (absent or self._undiscovered):
            return False
        try:
            found = await self._discover()
        except UsageError as error:
            log.error("discovery_failed", error=str(error))
            return False
        if found is None:
            return False
        usable = {device.id for device in found.devices if not device.fault}
        needed = {
            id
            for id, slot in self.slots.items()
            if slot.tenancy or slot.verdict.action is not Action.QUARANTINE
        }
        returned = usable - (self.slots.keys() - absent)
        if not (returned or self._undiscovered) or needed - usable:
            return False
        self._undiscovered = False
        self._adopt(found, self._entries())
        return True

    def find(self, name: str) -> Slot:
        """By its id, or by a PCI address or UUID that no other device has."""
        match [slot for slot in self.slots.values() if name.lower() in names_of(slot.device)]:
            case [slot]:
                return slot
        raise UsageError(
            f"This host has no device '{name}'.{did_you_mean(name, self.slots)} "
            "`agent status` lists its devices."
        )

    def is_on_bus(self, device: Device) -> bool:
        return os.path.exists(self._root / "sys/bus/pci/devices" / device.pci)

    def forget(self, id: str) -> None:
        gone = self.slots.pop(id)
        gone.wake.set()
        self.observer.forget(gone.device)
        devices = tuple(slot.device for slot in self.slots.values())
        links = tuple(link for link in self.inventory.links if id not in link.devices)
        self.inventory = replace(self.inventory, devices=devices, links=links)
        self._changed()

    def judge(self, slot: Slot, reading: Reading) -> None:
        now, before = time.monotonic(), slot.verdict
        slot.reading = reading
        slot.record, verdict = judge(slot.record, reading, now, self._options)
        if verdict.action is Action.PROBE and slot.device.vendor not in self._options.probes:
            # A suspicion is no evidence, and mostly comes from a job's own failings.
            log.info("device_not_probed", device=slot.device.id, suspicion=verdict.reason)
            slot.record, verdict = replace(slot.record, suspicion=None), Verdict(Action.HEALTHY)
        if verdict == before:
            return
        slot.verdict = verdict
        if verdict.action is not before.action:
            slot.since = now
            slot.wake.set()
        if verdict.action is Action.QUARANTINE:
            lines = self.observer.log.lines(slot.device.pci)
            log.error("device_quarantined", device=slot.device.id, why=verdict.reason, kernel=lines)
        elif before.action is Action.QUARANTINE:
            log.info("device_released", device=slot.device.id)
        self._changed()

    def is_saved(self, slot: Slot) -> bool:
        return self._ledger.holds(Entry(slot.device, slot.record))

    async def save(self) -> None:
        await self._ledger.save(self._entries())

    async def _discover(self) -> Inventory | None:
        return await self._discovery.read(self._options.read_seconds * DISCOVERY_READS)

    def _entries(self) -> list[Entry]:
        return [Entry(slot.device, slot.record) for slot in self.slots.values()]

    def _adopt(self, found: Inventory, known: list[Entry]) -> None:
        # Discovery lists all that is on the bus, even if broken, unless it means to leave it out.
        left_out = {
            entry.device.id
            for entry in known
            if names_of(entry.device) & self._ignored or self.is_on_bus(entry.device)
        }
        before, self.slots = self.slots, {}
        for entry in reconcile(found.devices, known, left_out):
            slot = before.get(entry.device.id) or Slot(entry.device, entry.record)
            slot.device, slot.record = entry.device, entry.record
            self.slots[entry.device.id] = slot
        self.inventory = replace(found, devices=tuple(s.device for s in self.slots.values()))
        self.observer.follow(self.inventory.devices)
        self._changed()
