"""How much room the host's disks have, and how much they should have."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.config import Disk
from agent.containers.engine import Json

CONTAINERD_ROOT = Path("/var/lib/containerd")


class Marks(NamedTuple):
    """In free bytes."""

    clean_below: int
    stop_below: int


class Space(NamedTuple):
    folder: Path
    size: int
    free: int


# By default a mark is a share of the disk, up to what any job is likely to need.
_PERCENT = Marks(15, 2)
_MOST = Marks(200 << 30, 10 << 30)
# Someone's own machine is often nearly full, and they are there to see a job run out of room.
_MOST_IF_STANDALONE = Marks(2 << 30, 256 << 20)


def marks(size: int, options: Disk, standalone: bool = False) -> Marks:
    most = _MOST_IF_STANDALONE if standalone else _MOST
    clean, stop = (
        min(size * percent // 100, limit) if given is None else given
        for given, percent, limit in zip(
            (options.clean_below, options.stop_below), _PERCENT, most, strict=True
        )
    )
    return Marks(max(clean, stop), stop)


def engine_folder(info: Json) -> Path:
    """Where an engine that describes itself so keeps its images and containers."""
    in_containerd = ["driver-type", "io.containerd.snapshotter.v1"] in (info["DriverStatus"] or ())
    if in_containerd and CONTAINERD_ROOT.exists():  # or else it runs one in its own folder
        return CONTAINERD_ROOT
    return Path(info["DockerRootDir"])


def measure(folders: Iterable[Path]) -> dict[Path, Space]:
    """It can hang. A folder that is not there, as in an engine's virtual machine, is left out."""
    found = {}
    for folder in folders:
        with suppress(OSError):
            usage = os.statvfs(folder)
            size, free = (blocks * usage.f_frsize for blocks in (usage.f_blocks, usage.f_bavail))
            found[folder] = Space(folder, size, free)
    return found
