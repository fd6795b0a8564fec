"""Finds the processes that have a device's node open or mapped.

Nodes are told by their device number, since a container can give them any name.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agent.devices import sysfs
from agent.protocol.devices import Device
from agent.protocol.health import Holder

COMMAND_LENGTH = 15  # all that the kernel keeps

# These keep nodes open in order to manage or watch the devices. "agent" is another one of us.
_WATCHERS = frozenset(
    command[:COMMAND_LENGTH]
    for command in (
        *("agent", "amd-smi", "dcgm-exporter", "gpuagent", "nv-fabricmanager", "nv-hostengine"),
        *("nvidia-imex", "nvidia-persistenced", "nvidia-powerd", "nvidia-smi", "nvitop", "nvtop"),
        *("rdcd", "rocm-smi"),
    )
)
_SHARED_MAPPING = re.compile(rb"s [0-9a-f]{8,} \S+ [0-9]+ +(/.*)")


@dataclass(frozen=True)
class Census:
    pids: dict[str, set[int]]  # by device
    complete: bool  # whether every process could be looked into


class _Process(NamedTuple):
    cpu_time: int | None
    devices: frozenset[str] | None  # None: not ours to see


class Processes:
    """Reading all of /proc takes a busy host a good part of a second, so little is read twice."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._nodes: dict[int, str] = {}
        self._known: dict[str, _Process] = {}

    def census(self, devices: Iterable[Device], idle: Set[str]) -> Census:
        """Up to date for the `idle` devices."""
        proc = self._root / "proc"
        if (nodes := self._numbers(devices)) != self._nodes:
            self._nodes, self._known = nodes, {}
        our_pids = sysfs.link_name(proc / "self") == str(os.getpid())
        known = {}
        for pid in filter(str.isdecimal, sysfs.names(proc)):
            before, cpu_time = self._known.get(pid), _cpu_time(int(pid)) if our_pids else None
            # One that has not run has opened nothing. One that holds only leased devices is a
            # job's, so it is confined to them, and its maps are the longest on the host.
            if before and (
                (cpu_time is not None and cpu_time == before.cpu_time)
                or (before.devices and before.devices.isdisjoint(idle))
            ):
                known[pid] = before
            else:
                known[pid] = _Process(cpu_time, self._held_by(f"{proc}/{pid}"))
        self._known = known
        pids: dict[str, set[int]] = {}
        for pid, process in known.items():
            for device in process.devices or ():
                pids.setdefault(device, set()).add(int(pid))
        return Census(pids, all(process.devices is not None for process in known.values()))

    def _numbers(self, devices: Iterable[Device]) -> dict[int, str]:
        nodes = {_number(f"{self._root}{node}"): d.id for d in devices for node in d.nodes}
        # A simulated host's nodes may be links to /dev/null, which every daemon has open.
        nowhere = _number(os.devnull)
        return {number: id for number, id in nodes.items() if number and number != nowhere}

    def _held_by(self, process: str) -> frozenset[str] | None:
        try:
            numbers = {_number(path) for path in _files_in_use(process)}
        except (FileNotFoundError, ProcessLookupError):
            return frozenset()
        except OSError:
            return None
        return frozenset(id for number, id in self._nodes.items() if number in numbers)


def name_holders(root: Path, pids: Set[int | None]) -> tuple[Holder, ...]:
    """Without ourselves and the vendors' daemons. None stands for one that has no known pid.

    The arguments are left out: they can hold secrets, and reading them can hang.
    """
    others = sorted(pid for pid in pids if pid is not None and pid != os.getpid())
    named = (Holder(pid, sysfs.line(root / f"proc/{pid}/comm")) for pid in others)
    holders = tuple(holder for holder in named if holder.command not in _WATCHERS)
    return holders or ((Holder(None),) if None in pids else ())


def _files_in_use(process: str) -> Iterator[str]:
    for descriptor in os.listdir(f"{process}/fd"):
        path = f"{process}/fd/{descriptor}"
        # Without the right to trace a process, one may list its descriptors and yet not see them.
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith(("/", ".")):
                yield path
    # A mapping outlives its descriptor.
    with suppress(FileNotFoundError), open(f"{process}/maps", "rb") as maps:
        for name in set(_SHARED_MAPPING.findall(maps.read())):
            yield f"{process}/root{os.fsdecode(name)}"


def _number(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else None


def _cpu_time(pid: int) -> int | None:
    """In nanoseconds, over all its threads. The clock's id is what clock_getcpuclockid(3) makes."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None
