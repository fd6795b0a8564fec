"""AMD GPUs and their partitions, from the KFD topology and the PCI bus."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

from agent.devices import sysfs
from agent.devices.backend import (
    ACCELERATOR_CLASS,
    DISPLAY_CLASS,
    Findings,
    device_id,
    driver_fault,
    module_version,
)
from agent.devices.sysfs import PciFunction
from agent.protocol.devices import UNKNOWN_ARCH, Device, DeviceOptions, Inventory, Link, Passthrough
from agent.protocol.health import Reading, Sign, Signal, Telemetry

PCI_VENDOR = 0x1002

# The architecture is listed so that jobs wait for a card whose driver is down, and do not fail.
_MODELS: dict[int | None, tuple[str, str]] = {
    0x738C: ("AMD Instinct MI100", "gfx908"),
    0x73A3: ("AMD Radeon PRO W6800", "gfx1030"),
    0x7408: ("AMD Instinct MI250X", "gfx90a"),
    0x740C: ("AMD Instinct MI250", "gfx90a"),
    0x740F: ("AMD Instinct MI210", "gfx90a"),
    0x7448: ("AMD Radeon PRO W7900", "gfx1100"),
    0x7449: ("AMD Radeon PRO W7800 48GB", "gfx1100"),
    0x744A: ("AMD Radeon PRO W7900 Dual Slot", "gfx1100"),
    0x744C: ("AMD Radeon RX 7900", "gfx1100"),
    0x745E: ("AMD Radeon PRO W7800", "gfx1100"),
    0x7460: ("AMD Radeon PRO V710", "gfx1101"),
    0x7461: ("AMD Radeon PRO V710", "gfx1101"),
    0x7470: ("AMD Radeon PRO W7700", "gfx1101"),
    0x74A0: ("AMD Instinct MI300A", "gfx942"),
    0x74A1: ("AMD Instinct MI300X", "gfx942"),
    0x74A2: ("AMD Instinct MI308X", "gfx942"),
    0x74A5: ("AMD Instinct MI325X", "gfx942"),
    0x74B5: ("AMD Instinct MI300X VF", "gfx942"),
    0x7550: ("AMD Radeon RX 9070", "gfx1201"),
    0x7551: ("AMD Radeon AI PRO R9700", "gfx1201"),
    0x75A0: ("AMD Instinct MI350X", "gfx950"),
    0x75A3: ("AMD Instinct MI355X", "gfx950"),
    0x75B0: ("AMD Instinct MI350X VF", "gfx950"),
    0x75B3: ("AMD Instinct MI355X VF", "gfx950"),
}
_ALIASES_BY_ARCH_PREFIX = {
    "gfx908": ("cdna1",),
    "gfx90a": ("cdna2", "mi200"),
    "gfx942": ("cdna3", "mi300"),
    "gfx950": ("cdna4", "mi350"),
    "gfx103": ("rdna2",),
    "gfx110": ("rdna3",),
    "gfx120": ("rdna4",),
}

_INTEGRATED_IDS = range(0x1100, 0x2000)  # every Ryzen's graphics; MI300A is not among them
_DISPLAY_ONLY_IDS = range(0x2000, 0x6600)  # old ATI chips, which servers use for their console
_PARTITIONED_MODES = ("DPX", "TPX", "QPX", "CPX")
_XGMI_TYPE = 11
_XGMI_ONE_HOP_WEIGHT = 15
_XGMI_LINK_BANDWIDTH = 50_000
_KFD = "sys/class/kfd/kfd"

_LOG_PREFIX = re.compile(r"amdgpu [0-9a-f:.]+: (?:amdgpu: |\[drm\] |\*ERROR\* )*")
_LOG_SIGNALS = {
    r"\[\w+\] (?:\S+ )?page fault": Signal(Sign.SUSPECT, "It had a page fault."),
    r"ring \S+ timeout": Signal(Sign.SUSPECT, "One of its rings timed out."),
    r"MES (?:failed to respon|might be in unrecoverable)": Signal(
        Sign.RESETTING, "Its scheduler firmware stopped answering."
    ),
    r"GPU reset begin": Signal(Sign.RESETTING, "A reset began."),
    r"GPU reset\(\d+\) succeeded|device wedged, but recovered": Signal(
        Sign.RECOVERED, "It was reset."
    ),
    r"GPU reset\(\d+\) failed|GPU reset end with ret = -": Signal(Sign.WEDGED, "A reset failed."),
}
_BAD_PAGE_SIGNALS = {
    "F": Signal(Sign.DAMAGED, "A bad page of its memory could not be retired. Replace the card."),
    "P": Signal(Sign.UNFIT, "A bad page of its memory is waiting to be retired."),
}


@dataclass(frozen=True)
class _KfdNode:
    path: Path
    properties: dict[str, int]

    @property
    def address(self) -> str:
        """On a partitioned GPU, the last digit is the partition and not a PCI function."""
        domain, place = self.properties.get("domain", 0), self.properties["location_id"]
        return f"{domain:04x}:{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}.{place & 7}"


def discover(
    root: Path, pci: Sequence[PciFunction], options: DeviceOptions, seconds: float
) -> Findings:
    devices: list[Device] = []
    links: list[Link] = []
    notes = []
    nodes_by_id: dict[str, _KfdNode] = {}
    for function, nodes in _gpus(root, pci).items():
        name = device_id("amd", function.address)
        if _is_integrated(function) and not options.integrated_gpus:
            notes.append(f"{name} is left out: it is integrated. See devices.integrated_gpus.")
            continue
        last = max(nodes, default=0)
        mode = sysfs.text(function.path / "current_compute_partition")
        partitioned = last > 0 or mode in _PARTITIONED_MODES
        ids = [f"{name}-p{n}" for n in range(last + 1)] if partitioned else [name]
        devices += [_device(id, function, nodes.get(n)) for n, id in enumerate(ids)]
        nodes_by_id |= {ids[n]: node for n, node in nodes.items()}
        links.append(Link(kind="partition", devices=tuple(ids)))
    return Findings(
        devices=devices,
        links=[*links, *_xgmi_links(nodes_by_id)],
        drivers={"amdgpu": module_version(root, "amdgpu")} if nodes_by_id else {},
        notes=notes,
    )


def runtime_needs(leased: Sequence[Device], inventory: Inventory) -> Passthrough:
    # No *_VISIBLE_DEVICES: ROCm numbers the nodes that it can open from 0, and would filter twice.
    return Passthrough(ulimits={"memlock": -1})


def xla_devices(leased: Sequence[Device]) -> tuple[str, int]:
    return "gpu", len(leased)


def interpret(message: str) -> Signal | None:
    if prefix := _LOG_PREFIX.match(message):
        for pattern, signal in _LOG_SIGNALS.items():
            if re.match(pattern, message[prefix.end() :]):
                return signal
    return None


def sensor(root: Path, device: Device) -> "_Sensor":
    return _Sensor(root, device)


class _Sensor:
    def __init__(self, root: Path, device: Device) -> None:
        self._kfd = root / _KFD
        self._card = root / "sys/bus/pci/devices" / device.pci
        self._partitioned = "-p" in device.id

    def read(self) -> Reading:
        # The driver keeps this list in the host's memory. Any sensor could wake a sleeping card.
        pages = sysfs.text(self._card / "ras/gpu_vram_bad_pages")
        signals = tuple(s for flag, s in _BAD_PAGE_SIGNALS.items() if f": {flag}" in pages)
        asleep = sysfs.text(self._card / "power/runtime_status") in ("suspended", "suspending")
        return Reading(telemetry=Telemetry() if asleep else self._telemetry(), signals=signals)

    def users(self, device: Device) -> set[int | None]:
        processes = sysfs.numbered(self._kfd / "proc")
        if not processes or not (gpu_id := self._gpu_ids.get(device.nodes[0])):
            return set()
        return {
            pid
            for pid, folder in processes.items()
            if sysfs.number(folder / f"vram_{gpu_id}")
            or any(
                sysfs.number(queue / "gpuid") == gpu_id
                for queue in sysfs.numbered(folder / "queues").values()
            )
        }

    def _telemetry(self) -> Telemetry:
        def first(*files: str, unit: float) -> float | None:
            values = (sysfs.number(self._hwmon / file) for file in files)
            return next((value / unit for value in values if value is not None), None)

        busy = used = None
        if not self._partitioned:  # the card's figures say nothing about one partition
            busy = sysfs.number(self._card / "gpu_busy_percent")
            used = sysfs.number(self._card / "mem_info_vram_used")
        blocks = [sysfs.fields(sysfs.text(file), ":") for file in self._error_counters]

        def errors(kind: str) -> int | None:
            counts = (sysfs.whole_number(block.get(kind, "")) for block in blocks)
            known = [count for count in counts if count is not None]
            return sum(known) if known else None

        return Telemetry(
            utilization=None if busy is None else busy / 100,
            memory_used_bytes=used,
            temperature_celsius=first("temp1_input", "temp2_input", unit=1e3),  # edge, junction
            power_watts=first("power1_average", "power1_input", unit=1e6),
            corrected_errors=errors("ce"),
            uncorrected_errors=errors("ue"),
        )

    @property
    def _error_counters(self) -> list[Path]:
        ras = self._card / "ras"
        return [ras / name for name in sysfs.names(ras) if name.endswith("_err_count")]

    @cached_property
    def _hwmon(self) -> Path:
        folder = self._card / "hwmon"
        return next(iter(sysfs.numbered(folder, "hwmon").values()), folder)

    @cached_property
    def _gpu_ids(self) -> dict[str, int | None]:
        """By render node."""
        return {
            f"/dev/dri/renderD{_properties(node).get('drm_render_minor')}": sysfs.number(
                node / "gpu_id"
            )
            for node in sysfs.numbered(self._kfd / "topology/nodes").values()
        }


def _properties(folder: Path) -> dict[str, int]:
    pairs = sysfs.fields(sysfs.text(folder / "properties"), " ").items()
    return {key: n for key, value in pairs if (n := sysfs.whole_number(value)) is not None}


def _gpus(root: Path, pci: Sequence[PciFunction]) -> dict[PciFunction, dict[int, _KfdNode]]:
    """Each GPU that the bus or KFD knows, with its KFD nodes by partition."""
    gpus: dict[PciFunction, dict[int, _KfdNode]] = {
        function: {}
        for function in pci
        if function.vendor == PCI_VENDOR
        and function.base_class in (DISPLAY_CLASS, ACCELERATOR_CLASS)
        and (function.device or 0) not in _DISPLAY_ONLY_IDS
    }
    for path in sysfs.numbered(root / _KFD / "topology/nodes").values():
        node = _KfdNode(path, _properties(path))
        if node.properties.get("simd_count") and "location_id" in node.properties:
            function, partition = sysfs.pci_function(root, node.address), 0
            if function not in gpus:
                slot, _, digit = node.address.rpartition(".")
                function, partition = sysfs.pci_function(root, f"{slot}.0"), int(digit)
            gpus.setdefault(function, {})[partition] = node
    return gpus


def _is_integrated(function: PciFunction) -> bool:
    has_own_memory = os.path.exists(function.path / "mem_busy_percent")
    return (function.device or 0) in _INTEGRATED_IDS and not has_own_memory


def _device(id: str, function: PciFunction, node: _KfdNode | None) -> Device:
    properties = node.properties if node else {}
    pci_id = function.device or properties.get("device_id", 0)
    unlisted = sysfs.line(function.path / "product_name") or f"AMD GPU (1002:{pci_id:04x})"
    model, arch = _MODELS.get(pci_id, (unlisted, UNKNOWN_ARCH))
    if version := properties.get("gfx_target_version"):
        arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    minor = properties.get("drm_render_minor")
    unique_id = properties.get("unique_id")
    return Device(
        id=id,
        vendor="amd",
        model=model,
        arch=arch,
        aliases=_ALIASES_BY_ARCH_PREFIX.get(arch[:6], ()),
        memory_bytes=_properties(node.path / "mem_banks/0").get("size_in_bytes") if node else None,
        pci=function.address,
        numa=function.numa,
        uuid=f"{unique_id:016x}" if unique_id else None,
        nodes=(f"/dev/dri/renderD{minor}",) if minor else (),
        shared_nodes=("/dev/kfd",),
        fault=None if minor else _fault(function),
    )


def _fault(function: PciFunction) -> str:
    return driver_fault(function, "amdgpu") or (
        f"amdgpu shows no compute node for {function.address}. Look in `dmesg` for the cause, "
        "and check that the agent's cgroup allows /dev/dri/renderD*."
    )


def _xgmi_links(nodes: dict[str, _KfdNode]) -> Iterator[Link]:
    hives: dict[int, dict[str, _KfdNode]] = {}
    for id, node in nodes.items():
        if hive_id := node.properties.get("hive_id"):
            hives.setdefault(hive_id, {})[id] = node
    for hive in hives.values():
        yield Link(kind="xgmi", devices=tuple(hive))
        if not any("-p" in id for id in hive):  # partitioned hives are even, and slow to read
            yield from _uneven_pairs(hive)


def _uneven_pairs(hive: dict[str, _KfdNode]) -> list[Link]:
    """The direct connections of a hive in which not all pairs are alike, as on MI250."""
    widths: dict[tuple[str, int | None], int] = {}
    for id, node in hive.items():
        for link in map(_properties, sysfs.numbered(node.path / "io_links").values()):
            if link.get("type") == _XGMI_TYPE and link.get("weight", 0) <= _XGMI_ONE_HOP_WEIGHT:
                width = link.get("max_bandwidth", 0) // _XGMI_LINK_BANDWIDTH
                widths[id, link.get("node_to")] = max(width, 1)
    pairs = {(a, b): widths.get((a, int(hive[b].path.name)), 0) for a, b in combinations(hive, 2)}
    if len(set(pairs.values())) <= 1:
        return []
    return [Link(kind="xgmi", devices=pair, width=width) for pair, width in pairs.items() if width]
