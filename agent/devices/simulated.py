"""Simulated hosts, for trying the agent without accelerators.

`python -m agent.devices.simulated KIND ROOT` writes one; then set `host.root` to ROOT. Its nodes
can be leased and passed to containers, but nothing computes behind them.
"""

import os
import re
import shutil
import stat
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agent.devices import amd, sysfs, tpu
from agent.devices.machine import PRODUCT_NAME
from agent.protocol.errors import AgentError, UsageError, did_you_mean

_PLATFORM = "Simulated host"
_FOLDERS = ("sys", "dev")
_LOCAL_MAJORS = (240, 60, 61, 62, 63)  # set aside for local use, though a driver can take 240
_RENDER_GROUP = 993
_IDLE_CARD = {
    "gpu_busy_percent": 0,
    "mem_info_vram_used": 28 << 20,
    "hwmon/hwmon0/temp1_input": 34_000,
    "hwmon/hwmon0/power1_average": 17_000_000,
    "ras/umc_err_count": "ue: 0\nce: 0",
}


class Tree:
    """Writes a host's sys/ and dev/ under a folder. Paths are relative to that folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        characters = sysfs.text(Path("/proc/devices")).partition("Block devices")[0]
        taken = {int(major) for major in re.findall(r"^ *([0-9]+) ", characters, re.M)}
        self._major = next(major for major in _LOCAL_MAJORS if major not in taken)

    def place(self, path: str) -> Path:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / path

    def file(self, path: str, value: object) -> None:
        self.place(path).write_text(f"{value}\n")

    def properties(self, folder: str, **values: int) -> None:
        self.file(f"{folder}/properties", "\n".join(f"{k} {v}" for k, v in values.items()))

    def link(self, path: str, target: str) -> None:
        self.place(path).symlink_to(os.path.relpath(target, os.path.dirname(path)))

    def node(self, path: str, mode: int = 0o666, group: int = 0) -> None:
        """A node that no driver serves. Without the right to make one, a link to /dev/null."""
        node = self.place(path)
        minor = sum(len(files) for _, _, files in os.walk(self.root / "dev"))
        try:
            os.mknod(node, stat.S_IFCHR, os.makedev(self._major, minor))
        except PermissionError:
            node.symlink_to(os.devnull)  # Docker follows it
        else:
            os.chown(node, -1, group)
            node.chmod(mode)

    def pci(
        self, address: str, ids: tuple[int, int], pci_class: int, driver: str, numa: int
    ) -> str:
        """Adds a PCI function, and returns its folder."""
        folder = f"sys/devices/pci{address[:7]}/{address}"
        self.file(f"{folder}/vendor", f"{ids[0]:#06x}")
        self.file(f"{folder}/device", f"{ids[1]:#06x}")
        self.file(f"{folder}/class", f"{pci_class:#08x}")
        self.file(f"{folder}/numa_node", numa)
        self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
        self.link(f"sys/bus/pci/drivers/{driver}/{address}", folder)
        self.link(f"sys/bus/pci/devices/{address}", folder)
        return folder


def add_amd_gpus(
    tree: Tree,
    count: int,
    *,
    pci_id: int = 0x7448,
    gfx_version: int = 110000,
    memory_bytes: int = 45 << 30,
    hive_size: int = 0,
    partitions: int = 1,
) -> None:
    """W7900s by default. More than two are spread over two NUMA nodes."""
    topology = "sys/class/kfd/kfd/topology/nodes"
    tree.properties(f"{topology}/0", cpu_cores_count=1, simd_count=0)
    tree.node("dev/kfd", 0o660, _RENDER_GROUP)
    for gpu in range(count):
        bus = 0x13 + 0x10 * gpu
        numa = 2 * gpu // count if count > 2 else 0
        card = tree.pci(f"0000:{bus:02x}:00.0", (amd.PCI_VENDOR, pci_id), 0x030000, "amdgpu", numa)
        for name, value in _IDLE_CARD.items():
            tree.file(f"{card}/{name}", value)
        if partitions > 1:
            tree.file(f"{card}/current_compute_partition", "CPX")
        for partition in range(partitions):
            index = gpu * partitions + partition
            tree.properties(
                f"{topology}/{index + 1}",
                simd_count=192,
                gfx_target_version=gfx_version,
                location_id=bus << 8 | partition,
                domain=0,
                drm_render_minor=128 + index,
                hive_id=gpu // hive_size + 1 if hive_size else 0,
                unique_id=0x5100_0000_0000_0000 + gpu,
            )
            tree.file(f"{topology}/{index + 1}/gpu_id", 1000 + index)
            bank = f"{topology}/{index + 1}/mem_banks/0"
            tree.properties(bank, size_in_bytes=memory_bytes // partitions)
            tree.node(f"dev/dri/renderD{128 + index}", 0o660, _RENDER_GROUP)


def add_tpus(tree: Tree, arch: str, count: int, *, vfio: bool = True) -> None:
    generation = tpu.GENERATIONS[arch]
    ids = (tpu.PCI_VENDOR, generation.pci_ids[0])
    if vfio:
        tree.node("dev/vfio/vfio")
    for index in range(count * generation.functions):
        chip, function = divmod(index, generation.functions)
        address = f"0000:00:{4 + chip:02x}.{function}"
        folder = tree.pci(address, ids, 0x120000, "vfio-pci" if vfio else "tpu_common", chip // 4)
        if vfio:
            tree.link(f"{folder}/iommu_group", f"sys/kernel/iommu_groups/{index}")
            tree.link(f"sys/kernel/iommu_groups/{index}/devices/{address}", folder)
            tree.node(f"dev/vfio/{index}")
        else:
            tree.file(f"sys/class/accel/accel{index}/pci_address", address)
            tree.node(f"dev/accel{index}")


_add_mi210s = partial(add_amd_gpus, pci_id=0x740F, gfx_version=90010, memory_bytes=64 << 30)

KINDS: dict[str, Callable[[Tree], None]] = {
    "amd-w7900-x2": partial(add_amd_gpus, count=2),
    "amd-mi210-x8": partial(_add_mi210s, count=8, hive_size=4),
    "tpu-v4-x4": partial(add_tpus, arch="v4", count=4, vfio=False),
    "tpu-v5e-x8": partial(add_tpus, arch="v5e", count=8),
}


def is_simulated(root: Path) -> bool:
    """Whether its sys/ is plain files. A container may have the real one mounted under `root`."""
    return not os.path.ismount(root / "sys") and root.resolve() != Path("/")


def simulate(kind: str, root: Path) -> None:
    """Writes the host under `root`. It replaces an earlier simulation there, and nothing else."""
    if kind not in KINDS:
        raise UsageError(
            f"There is no simulated host {kind!r}.{did_you_mean(kind, KINDS)} "
            f"The kinds are {', '.join(KINDS)}."
        )
    existing = [root / name for name in _FOLDERS if os.path.lexists(root / name)]
    if existing and not sysfs.text(root / PRODUCT_NAME).startswith(_PLATFORM):
        raise UsageError(f"{existing[0]} exists and is not simulated. Choose an empty folder.")
    try:
        for folder in existing:
            shutil.rmtree(folder)
        tree = Tree(root)
        tree.file(PRODUCT_NAME, f"{_PLATFORM} ({kind}, no real accelerators)")
        KINDS[kind](tree)
    except OSError as error:
        raise UsageError(
            f"Cannot write a simulated host in {root}: {error.strerror}. Choose another folder."
        ) from error


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 2:
            raise UsageError(f"Usage: python -m agent.devices.simulated {'|'.join(KINDS)} ROOT")
        simulate(arguments[0], Path(arguments[1]))
    except AgentError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
