"""What each vendor's module provides, and the few things that they do alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from agent.devices import sysfs
from agent.devices.sysfs import PciFunction
from agent.protocol.devices import Device, DeviceOptions, Inventory, Link, Passthrough, TpuSlice
from agent.protocol.health import Reading, Signal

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


class Sensor(Protocol):
    """Reads one card, which may be several devices. A call can hang, and one runs at a time."""

    def read(self) -> Reading:
        """The telemetry and signals that hold for each of the card's devices."""

    def users(self, device: Device) -> set[int | None]:
        """The pids that the driver knows to be on a device that is not leased. None has no pid."""


class Backend(Protocol):
    """A vendor's module. It hands out plain data and starts no work on a device."""

    def discover(
        self, root: Path, pci: Sequence[PciFunction], options: DeviceOptions, seconds: float
    ) -> Findings:
        """Every device of the vendor. One that cannot work has a fault; nothing is raised for it.

        A call into the vendor's library is given up after `seconds`.
        The caller checks that the nodes exist, and leaves out what the operator ignores.
        """

    def runtime_needs(self, leased: Sequence[Device], inventory: Inventory) -> Passthrough:
        """What a container needs beyond nodes, groups and shared memory. Pure."""

    def xla_devices(self, leased: Sequence[Device]) -> tuple[str, int]:
        """The platform and the number of devices that XLA finds in this lease. Pure."""

    def sensor(self, root: Path, device: Device) -> Sensor:
        """For the card that a device without a fault is on. Never waits on the hardware."""

    def interpret(self, message: str) -> Signal | None:
        """What a line of the kernel's log says about the device that it names. Pure.

        Lines quote the names of processes, which jobs choose. So match from the line's start.
        """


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
