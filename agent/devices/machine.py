"""The host around the devices. Where a simulated tree says nothing, this machine's values count."""

import os
import re
from pathlib import Path

from agent.devices import sysfs
from agent.protocol.devices import Inventory

PRODUCT_NAME = "sys/class/dmi/id/product_name"

_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}


def describe_machine(root: Path) -> Inventory:
    """An inventory that has no devices yet."""

    def place(path: str) -> Path:
        return root / path if sysfs.text(root / path) else Path("/", path)

    system = os.uname()
    numa_nodes = sysfs.numbered(root / "sys/devices/system/node", "node")
    numa_cpus = {number: sysfs.line(path / "cpulist") for number, path in numa_nodes.items()}
    online = sysfs.text(root / "sys/devices/system/cpu/online")
    cpu_model = re.search(r"^model name\s*: ([ -~]+)$", sysfs.text(place("proc/cpuinfo")), re.M)
    return Inventory(
        platform=sysfs.line(place(PRODUCT_NAME)) or system.sysname,
        architecture=_ARCHITECTURES.get(system.machine, system.machine),
        cpus=_count(online) or _count(",".join(numa_cpus.values())) or os.cpu_count() or 1,
        cpu_model=cpu_model[1] if cpu_model else None,
        memory_bytes=_memory_bytes(root),
        numa_cpus=numa_cpus,
        drivers={"linux": sysfs.line(root / "proc/sys/kernel/osrelease") or system.release},
    )


def _count(cpu_list: str) -> int:
    """The number of CPUs in a list such as `0-3,8`."""
    spans = re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", cpu_list)
    return sum(len(range(int(first), int(last or first) + 1)) for first, last in spans)


def _memory_bytes(root: Path) -> int:
    if total := re.search(r"MemTotal:\s*([0-9]{1,15}) kB", sysfs.text(root / "proc/meminfo")):
        return int(total[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
