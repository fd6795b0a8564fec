"""Turns a lease into what the container engine has to be told."""

import resource
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from agent.devices import sysfs
from agent.devices.vendors import BACKENDS
from agent.protocol.devices import Inventory, Passthrough
from agent.protocol.errors import JobError
from agent.protocol.states import Cause

# Where a vendor's runtime is the engine's default, these alone grant GPUs, and many images preset
# them to "all". So every container overrides them, also one that has no lease.
NO_LEASE = Passthrough(env={"NVIDIA_VISIBLE_DEVICES": "void", "AMD_VISIBLE_DEVICES": "void"})

# The variables through which a container's creator asks a vendor's runtime for more nodes.
RESERVED_VARIABLES = frozenset(
    {
        *NO_LEASE.env,
        "NVIDIA_GDRCOPY",
        "NVIDIA_GDS",
        "NVIDIA_IMEX_CHANNELS",
        "NVIDIA_MIG_CONFIG_DEVICES",
        "NVIDIA_MIG_MONITOR_DEVICES",
        "NVIDIA_MOFED",
        "NVIDIA_NVSWITCH",
    }
)
_SWARM_PREFIX = "DOCKER_RESOURCE_"  # AMD's runtime reads any such name as a list of GPUs

_SHM_BYTES_PER_DEVICE = 16 << 30
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IWOTH
_CAP_SYS_RESOURCE = 1 << 24


def is_reserved(variable: str) -> bool:
    """Whether a job or its image could widen the lease by setting this on a container."""
    return variable in RESERVED_VARIABLES or variable.startswith(_SWARM_PREFIX)


def passthrough(ids: Sequence[str], inventory: Inventory, root: Path) -> Passthrough:
    """Exactly the leased devices. With no ids, what keeps a container away from all of them."""
    if not ids:
        return NO_LEASE
    by_id = {device.id: device for device in inventory.devices}
    leased = [by_id[id] for id in ids]
    nodes = {
        node: root.absolute() / node.lstrip("/")
        for device in leased
        for node in (*device.nodes, *device.shared_nodes)
    }
    needs = BACKENDS[leased[0].vendor].runtime_needs(leased, inventory)
    return replace(
        needs,
        nodes={node: str(path) for node, path in nodes.items()},
        groups=_groups(nodes.values()),
        env=NO_LEASE.env | needs.env,
        ulimits=grantable(needs.ulimits, sysfs.text(Path("/proc/1/status"))),
        shm_bytes=min(_SHM_BYTES_PER_DEVICE * len(leased), inventory.memory_bytes // 2),
    )


def grantable(ulimits: dict[str, int], init_status: str) -> dict[str, int]:
    """The limits, lowered where an engine would refuse to start a container that has them.

    On a machine that is itself a container, init may lack the right to raise a hard limit. Then so
    does the engine.
    """
    capabilities = sysfs.whole_number(sysfs.fields(init_status, ":").get("CapBnd", ""), 16)
    if capabilities is None or capabilities & _CAP_SYS_RESOURCE:
        return ulimits
    lowered = {}
    for name, wanted in ulimits.items():
        _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        lowered[name] = min((limit for limit in (wanted, hard) if limit >= 0), default=-1)
    return lowered


def _groups(nodes: Iterable[Path]) -> tuple[int, ...]:
    """By number: the render group's differs between hosts, and an image may lack its name."""
    try:
        stats = [node.stat() for node in nodes]
    except OSError as error:
        raise JobError(
            f"Cannot pass {error.filename} to the job: {error.strerror}. "
            "Check the device's driver, then restart the agent.",
            Cause.DEVICE_FAULT,
        ) from error
    return tuple(sorted({s.st_gid for s in stats if s.st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL}))
