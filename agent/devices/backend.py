"""What each vendor's module provides, and the few things that they do alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from agent.devices import sysfs
from agent.devices.sysfs import PciFunction
from agent.protocol.devices import Device, DeviceOptions, Inventory, Link, Passthrough, TpuSlice

DISPLAY_CLASS = 0x03
ACCELERATOR_CLASS = 0x12


@dataclass(frozen=True, kw_only=True)
class Findings:
    """One vendor's part of the inventory."""

    devices: Sequence[Device] = ()
    links: Sequence[Link] = ()
    drivers: dict[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    tpu_slice: TpuSlice | None = None
    nvidia_runtime: Literal["cdi", "hook"] | None = None


class Backend(Protocol):
    """A vendor's module. It hands out plain data and never opens a device."""

    def discover(self, root: Path, pci: Sequence[PciFunction], options: DeviceOptions) -> Findings:
        """Every device of the vendor. One that cannot work has a fault; nothing is raised for it.

        The caller checks that the nodes exist, and leaves out what the operator ignores.
        """

    def runtime_needs(self, leased: Sequence[Device], inventory: Inventory) -> Passthrough:
        """What a container needs beyond nodes, groups and shared memory. Pure."""


def device_id(kind: str, address: str) -> str:
    """The PCI address without the parts that are usually zero: `amd-83`, `tpu-00.04`.

    Unlike an index or a minor, it stays the same after a reboot and when a neighbour vanishes.
    """
    place = address.removeprefix("0000:").removesuffix(".0").removesuffix(":00")
    return f"{kind}-{place.replace(':', '.')}"


def driver_fault(function: PciFunction, wanted: str) -> str | None:
    """What is wrong if a GPU is not bound to its vendor's driver."""
    if function.driver == wanted:
        return None
    if function.driver is None:
        return (
            f"No driver is bound to {function.address}. "
            f"Install the {wanted} driver, and load it with `modprobe {wanted}`."
        )
    return (
        f"{function.address} is bound to {function.driver}. "
        f"Bind it to {wanted}, or list it in devices.ignore."
    )


def module_version(root: Path, module: str) -> str:
    """Only a module that was built outside the kernel has a version of its own."""
    return sysfs.line(root / "sys/module" / module.replace("-", "_") / "version") or "in-tree"
