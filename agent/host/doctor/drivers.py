"""Each accelerator has its driver, and NVIDIA's have a way into containers."""

import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path

from agent.config import Settings
from agent.containers.engine import Engine, Json
from agent.devices import nvidia
from agent.devices.discovery import discover
from agent.host.doctor.findings import Finding, Level, error, explained, ok, warning
from agent.protocol.devices import Inventory
from agent.protocol.errors import AgentError


async def check(settings: Settings) -> AsyncIterator[Finding]:
    root = settings.host.root
    inventory = discover(root, settings.devices, settings.health.read_seconds)
    versions = ", ".join(f"{name} {version}" for name, version in inventory.drivers.items())
    yield ok(f"Accelerators: {len(inventory.devices) or 'none'}. Drivers: {versions}.")
    for note in inventory.notes:
        yield explained(Level.WARNING, note, "If it should serve jobs, see docs/devices.md.")
    for device in inventory.devices:
        if device.fault:
            yield explained(Level.ERROR, f"{device.id}: {device.fault}", "Look in `dmesg`.")
    if inventory.devices:
        for finding in _blind_spots(root):
            yield finding
    if inventory.nvidia_runtime:
        with suppress(AgentError):  # which is the engine's finding
            engine = Engine.connect()
            yield toolkit(inventory, await engine.call(engine.api.info), root)


def toolkit(inventory: Inventory, engine_info: Json, root: Path) -> Finding:
    """Discovery takes `devices.nvidia_runtime` on trust, and does not ask the engine."""
    if inventory.nvidia_runtime == "hook":
        if shutil.which(nvidia.HOOK):
            return ok("NVIDIA's GPUs reach containers through the toolkit's hook.")
        return error(
            f"devices.nvidia_runtime is 'hook', but {nvidia.HOOK} is not on the PATH.",
            "Install the NVIDIA Container Toolkit, and restart Docker.",
        )
    uuids = [d.uuid for d in inventory.devices if d.vendor == "nvidia" and d.uuid]
    if not nvidia.has_cdi_spec(root, uuids):
        return error(
            "No CDI spec names each of NVIDIA's GPUs.",
            "Run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`.",
        )
    if not engine_info.get("CDISpecDirs"):
        return error(
            "NVIDIA's GPUs are to reach containers through CDI, which is off in the engine.",
            "Use Docker 28.2 or later, or set features.cdi in daemon.json from Docker 25 on.",
        )
    return ok("NVIDIA's GPUs reach containers through CDI.")


def _blind_spots(root: Path) -> Iterator[Finding]:
    if os.geteuid():
        yield warning(
            "This user cannot see other users' processes, which may hold a device.",
            "Run the agent as root.",
        )
    try:
        os.close(os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK))
    except OSError as failure:
        if root == Path("/"):  # a simulated host needs none
            yield warning(
                f"Some faults will go unseen: /dev/kmsg cannot be read ({failure.strerror}).",
                "Run the agent as root, with CAP_SYSLOG.",
            )
