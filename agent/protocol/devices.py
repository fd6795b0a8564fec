"""What a host has, and what a container needs in order to use part of it."""

from dataclasses import dataclass, field
from typing import Literal

Vendor = Literal["google", "amd", "nvidia"]


@dataclass(frozen=True, kw_only=True)
class Device:
    """The unit of a lease: a TPU chip, a GPU, or one partition of a GPU."""

    id: str
    vendor: Vendor
    model: str
    arch: str
    memory_bytes: int | None
    pci: str
    numa: int | None
    nodes: tuple[str, ...]  # its own nodes, as a job sees them
    fault: str | None = None  # why it cannot be leased


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """A host's hardware, as it is registered with the hub."""

    platform: str
    architecture: str  # "x64" or "arm64"
    cpus: int
    memory_bytes: int
    devices: tuple[Device, ...] = ()
    drivers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Passthrough:
    """A lease in the engine's terms, with nothing left that is particular to a vendor."""

    nodes: dict[str, str] = field(default_factory=dict)  # path in the job -> path on the host
    groups: tuple[int, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    requests: dict[str, tuple[str, ...]] = field(default_factory=dict)  # engine driver -> ids
    ulimits: dict[str, int] = field(default_factory=dict)
    shm_bytes: int | None = None
