"""What a host has, and what a container needs in order to use part of it."""

from dataclasses import dataclass, field
from typing import Literal

Vendor = Literal["google", "amd", "nvidia"]
LinkKind = Literal["partition", "nvlink", "xgmi", "ici", "pcie"]

UNKNOWN_ARCH = "unknown"


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """The `[devices]` section of the settings."""

    ignore: tuple[str, ...] = ()  # device ids, PCI addresses or UUIDs
    integrated_gpus: bool = False
    nvidia_runtime: Literal["auto", "cdi", "hook"] = "auto"
    tpu_subslices: bool = False
    tpu_chip_order: tuple[str, ...] = ()  # device ids, neighbours side by side
    tpu_metadata_url: str | None = None  # of the instance attribute `tpu-env`

    def __post_init__(self) -> None:
        url = self.tpu_metadata_url
        if url and not url.lower().startswith(("http://", "https://")):
            raise ValueError("tpu_metadata_url must start with http:// or https://")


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
    shared_nodes: tuple[str, ...] = ()  # the control nodes that it needs as well
    uuid: str | None = None  # names the silicon, so the partitions of a GPU share it
    aliases: tuple[str, ...] = ()  # other names of its architecture, such as "rdna3"


@dataclass(frozen=True, kw_only=True)
class Link:
    """Devices that all reach each other in one way. A device can be in several links.

    The `ici` links of a host are exactly its legal TPU slices of more than one chip.
    """

    kind: LinkKind
    devices: tuple[str, ...]
    width: int = 1  # parallel connections


@dataclass(frozen=True, kw_only=True)
class TpuSlice:
    """The slice that a TPU host is part of."""

    type: str  # "v4-32"
    topology: str | None  # "2x2x4"
    hosts: int | None
    worker: int | None  # this host's position among them


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """A host's hardware, as it is registered with the hub."""

    platform: str
    architecture: str  # "x64" or "arm64"
    cpus: int
    memory_bytes: int
    devices: tuple[Device, ...] = ()
    drivers: dict[str, str] = field(default_factory=dict)
    cpu_model: str | None = None
    numa_cpus: dict[int, str] = field(default_factory=dict)  # NUMA node -> "0-59,120-179"
    links: tuple[Link, ...] = ()
    tpu_slice: TpuSlice | None = None
    tpu_subslices: bool = False
    nvidia_runtime: Literal["cdi", "hook"] | None = None  # None: plain nodes
    notes: tuple[str, ...] = ()  # for the operator: what was left out, and why


@dataclass(frozen=True, kw_only=True)
class Passthrough:
    """A lease in the engine's terms, with nothing left that is particular to a vendor."""

    nodes: dict[str, str] = field(default_factory=dict)  # path in the job -> path on the host
    groups: tuple[int, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    requests: dict[str, tuple[str, ...]] = field(default_factory=dict)  # engine driver -> ids
    capabilities: tuple[str, ...] = ()  # what each of the requests asks of its driver
    ulimits: dict[str, int] = field(default_factory=dict)  # soft and hard; -1 is unlimited
    shm_bytes: int | None = None
