"""The devices that the host has had, and what is known of each, kept across restarts."""

import hashlib
import os
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from pathlib import Path

import structlog
from pydantic import TypeAdapter, ValidationError

from agent.devices import sysfs
from agent.devices.observer import VANISHED
from agent.devices.reader import Reader
from agent.devices.verdict import Record, after_reboot
from agent.protocol.devices import Device
from agent.protocol.errors import UsageError

log = structlog.get_logger()

WRITE_SECONDS = 5


@dataclass(frozen=True)
class Entry:
    device: Device
    record: Record


@dataclass(frozen=True)
class _Stored:
    boot: str
    entries: list[Entry]


def reconcile(found: Iterable[Device], known: list[Entry], left_out: Set[str]) -> list[Entry]:
    """The devices of a discovery with their records, and those that should have been in it.

    A record follows its silicon: into another slot, or into other partitions. `left_out` are the
    known devices whose absence from the discovery is intended.
    """
    entries = []
    for device in found:
        same = [entry for entry in known if _same_card(entry.device, device)]
        before = next((e for e in same if e.device.id == device.id), same[0] if same else None)
        if before and device.fault and before.device.id == device.id:
            # A broken device cannot say what it is, and jobs that need it should wait for it.
            entries.append(Entry(replace(before.device, fault=device.fault), before.record))
        else:
            entries.append(Entry(device, before.record if before else Record()))
    present = [entry.device for entry in entries]
    entries += [
        Entry(replace(entry.device, fault=VANISHED), entry.record)
        for entry in known
        if entry.device.id not in left_out
        and not any(d.pci == entry.device.pci or _same_card(d, entry.device) for d in present)
    ]
    return sorted(entries, key=lambda entry: entry.device.pci)


def _same_card(a: Device, b: Device) -> bool:
    return a.uuid == b.uuid if a.uuid and b.uuid else a.pci == b.pci


class Ledger:
    def __init__(self, state_dir: Path, root: Path) -> None:
        # Trying a simulated host must not make the real one's devices look lost.
        tag = "" if root == Path("/") else f"-{hashlib.sha256(bytes(root)).hexdigest()[:8]}"
        self._path = state_dir / f"devices{tag}.json"
        self._boot = sysfs.text(root / "proc/sys/kernel/random/boot_id")
        self._wanted: dict[str, Entry] = {}
        self._stored: dict[str, Entry] = {}
        self._writer = Reader(self._write)

    def load(self) -> list[Entry]:
        try:
            stored = TypeAdapter(_Stored).validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return []
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise UsageError(
                f"Cannot read {self._path}: {cause}. "
                "Remove it to start afresh, which forgets every quarantine."
            ) from None
        records = (replace(e.record, failures=0, unsettled_since=None) for e in stored.entries)
        return [
            Entry(entry.device, record if stored.boot == self._boot else after_reboot(record))
            for entry, record in zip(stored.entries, records, strict=True)
        ]

    def holds(self, entry: Entry) -> bool:
        return self._stored.get(entry.device.id) == entry

    async def save(self, entries: list[Entry]) -> None:
        """A full or slow disk stops nothing. What it did not take, the ledger does not hold."""
        self._wanted = {entry.device.id: entry for entry in entries}
        try:
            await self._writer.read(WRITE_SECONDS)
        except OSError as error:
            log.error("devices_not_saved", path=str(self._path), error=error.strerror)

    def _write(self) -> None:
        if (entries := self._wanted) == self._stored:
            return
        stored = _Stored(self._boot, list(entries.values()))
        draft = self._path.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(TypeAdapter(_Stored).dump_json(stored, indent=1))
            file.flush()
            os.fsync(file.fileno())  # a sick device often ends in a power cycle
        draft.rename(self._path)
        self._stored = entries
