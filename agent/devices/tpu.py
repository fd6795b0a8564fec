"""Google TPUs, found on the PCI bus. Their nodes are either accel or VFIO."""

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from agent.devices import sysfs
from agent.devices.backend import ACCELERATOR_CLASS, Findings, device_id, module_version
from agent.devices.sysfs import PciFunction
from agent.protocol.devices import (
    UNKNOWN_ARCH,
    Device,
    DeviceOptions,
    Inventory,
    Link,
    Passthrough,
    TpuSlice,
)
from agent.protocol.errors import UsageError
from agent.protocol.health import Reading, Sign, Signal

PCI_VENDOR = 0x1AE0
_VENDOR_SPECIFIC_CLASS = 0xFF
_METADATA_SECONDS = 2
_METADATA_BYTES = 1 << 16


@dataclass(frozen=True)
class Generation:
    pci_ids: tuple[int, ...]
    type_name: str  # as in "v5litepod-8", whose number counts cores
    memory_gib: int
    cores: int
    axes: int
    functions: int = 1


GENERATIONS = {
    "v4": Generation((0x005E,), "v4", memory_gib=32, cores=2, axes=3),
    "v5e": Generation((0x0063,), "v5litepod", memory_gib=16, cores=1, axes=2),
    "v5p": Generation((0x0062,), "v5p", memory_gib=95, cores=2, axes=3),
    "v6e": Generation((0x006F, 0x006E), "v6e", memory_gib=32, cores=1, axes=2),
    "7x": Generation((0x0076, 0x0075), "tpu7x", memory_gib=192, cores=2, axes=3, functions=2),
}
_ARCH_BY_PCI_ID: dict[int | None, str] = {
    pci_id: arch for arch, generation in GENERATIONS.items() for pci_id in generation.pci_ids
}

# The only shapes that libtpu accepts on one host, by their number of chips.
_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


def discover(
    root: Path, pci: Sequence[PciFunction], options: DeviceOptions, seconds: float
) -> Findings:
    functions = [f for f in pci if f.vendor == PCI_VENDOR and _is_tpu(f)]
    if not functions:
        return Findings()
    slots: dict[str, list[PciFunction]] = {}
    for function in functions:
        slots.setdefault(function.address.rpartition(".")[0], []).append(function)
    accel_nodes = _accel_nodes(root)
    chips = [_chip(slot, accel_nodes) for slot in slots.values()]
    tpu_slice, notes = _find_slice(root, options.tpu_metadata_url)
    return Findings(
        devices=chips,
        links=list(_meshes(chips, options.tpu_chip_order)),
        drivers={f.driver: module_version(root, f.driver) for f in functions if f.driver},
        notes=notes,
        tpu_slice=tpu_slice,
    )


def runtime_needs(leased: Sequence[Device], inventory: Inventory) -> Passthrough:
    """Describes the lease as a slice of its own, so libtpu asks no metadata service or peer."""
    env = {"TPU_SKIP_MDS_QUERY": "true", "TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
    if shape := _BOUNDS.get(len(leased)):
        generation = GENERATIONS[leased[0].arch]
        bounds = ",".join(map(str, shape))
        env |= {
            "TPU_ACCELERATOR_TYPE": f"{generation.type_name}-{len(leased) * generation.cores}",
            "TPU_TOPOLOGY": "x".join(map(str, shape[: generation.axes])),
            "TPU_TOPOLOGY_WRAP": "false,false,false",
            "TPU_TOPOLOGY_ALT": "false",
            "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
            "TPU_HOST_BOUNDS": "1,1,1",
        }
        if len(leased) < sum(device.vendor == "google" for device in inventory.devices):
            env |= {
                "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
                "TPU_PROCESS_BOUNDS": "1,1,1",
                # Jobs can all use one port, as each has a network namespace of its own.
                "TPU_PROCESS_PORT": "8476",
                "TPU_PROCESS_ADDRESSES": "localhost:8476",
                "CLOUD_TPU_TASK_ID": "0",
            }
    return Passthrough(env=env, ulimits={"memlock": -1, "nofile": 100_000})


def xla_devices(leased: Sequence[Device]) -> tuple[str, int]:
    return "tpu", len(leased) * GENERATIONS[leased[0].arch].functions


def interpret(message: str) -> Signal | None:
    return None  # the drivers' messages are not documented, so they serve only as evidence


def sensor(root: Path, device: Device) -> "_AccelSensor | _VfioSensor":
    return _VfioSensor(root) if device.shared_nodes else _AccelSensor(root, device)


class _AccelSensor:
    def __init__(self, root: Path, device: Device) -> None:
        self._folder = root / "sys/class/accel" / os.path.basename(device.nodes[0])

    def read(self) -> Reading:
        status = sysfs.line(self._folder / "status")
        if status in ("", "ALIVE"):
            return Reading()
        return Reading(signals=(Signal(Sign.DOWN, f"The chip is {status}. Restart the VM."),))

    def users(self, device: Device) -> set[int | None]:
        if not sysfs.number(self._folder / "is_device_owned"):
            return set()
        return {sysfs.number(self._folder / "device_owner") or None}


class _VfioSensor:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self) -> Reading:
        return Reading()  # VFIO knows nothing about the chip

    def users(self, device: Device) -> set[int | None]:
        """A group admits one opener. To open it and do no more does not touch the chip."""
        for node in device.nodes:
            try:
                os.close(os.open(f"{self._root}{node}", os.O_RDWR | os.O_NONBLOCK))
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return {None}
        return set()


def _is_tpu(function: PciFunction) -> bool:
    if function.device is None:  # Google's network and disk controllers have other classes
        return function.base_class in (ACCELERATOR_CLASS, _VENDOR_SPECIFIC_CLASS)
    return function.device in _ARCH_BY_PCI_ID


def _accel_nodes(root: Path) -> dict[str, str]:
    """PCI address -> node."""
    nodes = {}
    for entry in sysfs.numbered(root / "sys/class/accel", "accel").values():
        parent = os.path.basename(os.path.realpath(entry / "device"))
        for address in (sysfs.text(entry / "pci_address"), parent):
            nodes[address] = f"/dev/{entry.name}"
    return nodes


def _node(function: PciFunction, accel_nodes: dict[str, str]) -> str | None:
    # The driver decides, not the generation: v4 can be on VFIO, and accel chips have groups too.
    if function.driver != "vfio-pci":
        return accel_nodes.get(function.address)
    group = sysfs.link_name(function.path / "iommu_group")
    return group and f"/dev/vfio/{group}"


def _chip(functions: list[PciFunction], accel_nodes: dict[str, str]) -> Device:
    first = functions[0]
    arch = _ARCH_BY_PCI_ID.get(first.device, UNKNOWN_ARCH)
    generation = GENERATIONS.get(arch)
    nodes = {function: _node(function, accel_nodes) for function in functions}
    return Device(
        id=device_id("tpu", first.address.rpartition(".")[0] + ".0"),
        vendor="google",
        model=f"TPU {arch}" if generation else "TPU",
        arch=arch,
        aliases=(generation.type_name,) if generation else (),
        memory_bytes=generation.memory_gib << 30 if generation else None,
        pci=first.address,
        numa=first.numa,
        nodes=tuple(dict.fromkeys(filter(None, nodes.values()))),
        shared_nodes=("/dev/vfio/vfio",) if first.driver == "vfio-pci" else (),
        fault=_fault(nodes, generation),
    )


def _fault(nodes: dict[PciFunction, str | None], generation: Generation | None) -> str | None:
    for function, node in nodes.items():
        if function.driver is None:
            return (
                f"No driver is bound to {function.address}. "
                "Bind it to vfio-pci, or boot a TPU VM image, which does so."
            )
        if node is None:
            return (
                f"{function.driver} gives {function.address} no accel node or IOMMU group. "
                "Look in `dmesg` for the cause, and restart the VM."
            )
    if generation is None or len(nodes) < generation.functions:
        return "The chip does not answer fully on the PCI bus. Restart the VM."
    return None


def _meshes(chips: list[Device], order: tuple[str, ...]) -> Iterator[Link]:
    """The aligned pairs, fours and eights of chips."""
    ids = [chip.id for chip in sorted(chips, key=lambda chip: chip.numa or 0)]
    if order and not set(ids) <= set(order):
        raise UsageError(f"devices.tpu_chip_order must list every chip: {', '.join(ids)}.")
    places = order or tuple(ids)
    if len(places) not in _BOUNDS:
        return  # a chip has vanished, and without its place nobody's neighbour is known
    for size in _BOUNDS:
        for start in range(0, len(places), size):
            mesh = places[start : start + size]
            if size > 1 and len(set(mesh) & set(ids)) == size:
                yield Link(kind="ici", devices=mesh)


def _find_slice(root: Path, url: str | None) -> tuple[TpuSlice | None, list[str]]:
    local = _parse_slice(sysfs.text(root / "home/tpu-runtime/tpu-env"), "=")
    if not url:
        return local, []
    import urllib.request  # slow to import, and seldom needed
    from http.client import HTTPException

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
        with direct.open(request, timeout=_METADATA_SECONDS) as response:
            content = response.read(_METADATA_BYTES).decode(errors="replace")
    except (OSError, ValueError, HTTPException) as error:
        cause = str(error)
    else:
        if fetched := _parse_slice(content, ":"):
            return fetched, []
        cause = "the answer has no ACCELERATOR_TYPE"
    return local, [
        f"Cannot read the TPU slice from {url}: {cause}. Check devices.tpu_metadata_url."
    ]


def _parse_slice(content: str, separator: str) -> TpuSlice | None:
    pairs = sysfs.fields(content, separator).items()
    values = {key: value.strip("'\"") for key, value in pairs if value.isprintable()}
    if not values.get("ACCELERATOR_TYPE"):
        return None
    hosts = prod(sysfs.whole_number(n) or 0 for n in values.get("HOST_BOUNDS", "").split(","))
    return TpuSlice(
        type=values["ACCELERATOR_TYPE"],
        topology=values.get("TOPOLOGY"),
        hosts=hosts or None,
        worker=sysfs.whole_number(values.get("WORKER_ID", "")),
    )
