"""Takes readings. Each has a deadline, and a card that hangs holds up no other."""

import os
from collections import deque
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from agent.devices import sysfs
from agent.devices.backend import Sensor
from agent.devices.discovery import node_fault
from agent.devices.holders import Census, Processes, name_holders
from agent.devices.kernel_log import KernelLog
from agent.devices.reader import Reader
from agent.devices.vendors import BACKENDS
from agent.protocol.devices import Device
from agent.protocol.health import Reading, Sign, Signal

# The census serves every device, so a process that is stuck must not make them all wait long.
CENSUS_SECONDS = 2
VANISHED = "It is no longer on the PCI bus. If it was removed, `agent release` forgets it."

_CONDITIONS = (Sign.DOWN, Sign.UNFIT)


class _Card:
    """The devices at one PCI address, which share their sensors."""

    def __init__(self, root: Path, devices: Sequence[Device], idle: Set[str]) -> None:
        self.devices = devices
        # A device that comes back may have other nodes, so only a new discovery clears this.
        self.absent = {device.id: device.fault for device in devices if device.fault}
        # Kept apart from the readings, since nobody may be waiting for one any more.
        self.events = {device.id: deque[Signal](maxlen=100) for device in devices}
        self.reader = Reader(self._read)
        self._root = root
        self._idle = idle
        self._function = sysfs.pci_function(root, devices[0].pci)
        self._driver = self._function.driver
        self._sensor: Sensor | None = None

    def _read(self) -> tuple[Reading, dict[str, set[int | None]]]:
        lost = self._driver_fault()
        for device in self.devices:
            if fault := lost or node_fault(self._root, device):
                self.absent.setdefault(device.id, fault)
        if not (present := [device for device in self.devices if device.id not in self.absent]):
            return Reading(), {}
        self._sensor = self._sensor or BACKENDS[present[0].vendor].sensor(self._root, present[0])
        reading = self._sensor.read()
        for events in self.events.values():
            events.extend(signal for signal in reading.signals if signal.sign not in _CONDITIONS)
        conditions = tuple(signal for signal in reading.signals if signal.sign in _CONDITIONS)
        users = {d.id: self._sensor.users(d) for d in present if d.id in self._idle}
        return replace(reading, signals=conditions), users

    def _driver_fault(self) -> str | None:
        if self._function.driver == self._driver:
            return None
        if not os.path.exists(self._function.path):
            return VANISHED
        return f"{self._driver} no longer drives it. Look in `dmesg` for the cause."


class Observer:
    def __init__(self, root: Path, seconds: float) -> None:
        self.log = KernelLog(root)
        self._root = root
        self._seconds = seconds
        self._devices: Sequence[Device] = ()
        self._cards: dict[str, _Card] = {}
        self._idle: set[str] = set()
        processes = Processes(root)
        self._census = Reader(lambda: processes.census(self._devices, self._idle.copy()))
        self._log_reader = Reader(self.log.catch_up)

    def follow(self, devices: Sequence[Device]) -> None:
        """Go on with the devices of a new discovery."""
        by_address: dict[str, list[Device]] = {}
        for device in devices:
            by_address.setdefault(device.pci, []).append(device)
        kept = {address: card for address, card in self._cards.items() if not card.absent}
        self._devices = devices
        self._cards = {
            address: kept[address]
            if address in kept and kept[address].devices == group
            else _Card(self._root, group, self._idle)
            for address, group in by_address.items()
        }

    def forget(self, device: Device) -> None:
        card = self._cards[device.pci]
        card.devices = [other for other in card.devices if other.id != device.id]
        del card.absent[device.id]

    def absent(self) -> set[str]:
        """The devices that only a new discovery can bring back."""
        return {id for card in self._cards.values() for id in card.absent.copy()}

    async def read(self, device: Device, idle: bool) -> Reading:
        """`idle` says that no job is on it, and has its holders looked for. One call at a time."""
        card = self._cards[device.pci]
        (self._idle.add if idle else self._idle.discard)(device.id)
        counting = self._census.read(min(self._seconds, CENSUS_SECONDS)) if idle else None
        catching_up = self._log_reader.read(self._seconds)
        answer = await card.reader.read(self._seconds)
        await catching_up
        reading, users = answer or (Reading(answered=False), {})
        signals = [*_drained(card.events[device.id]), *self.log.signals(device.pci)]
        if fault := card.absent.get(device.id):
            signals.append(Signal(Sign.DOWN, fault))
        reading = replace(reading, signals=(*signals, *reading.signals))
        if not counting:
            return reading
        census = await counting or Census({}, complete=False)
        pids = users.get(device.id, set()) | census.pids.get(device.id, set())
        holders = name_holders(self._root, pids)
        return replace(reading, holders=holders, all_holders_known=census.complete)


def _drained(events: deque[Signal]) -> Iterable[Signal]:
    return [events.popleft() for _ in range(len(events))]
