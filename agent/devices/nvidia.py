"""NVIDIA GPUs, from NVML. The PCI bus shows the ones that NVML has lost."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from agent.devices import sysfs
from agent.devices.backend import DISPLAY_CLASS, Findings, Sensor, device_id, driver_fault
from agent.devices.sysfs import PciFunction
from agent.devices.xids import xid_signal
from agent.protocol.devices import UNKNOWN_ARCH, Device, DeviceOptions, Inventory, Link, Passthrough
from agent.protocol.health import Signal

if TYPE_CHECKING:
    from agent.devices.nvml import Gpu

PCI_VENDOR = 0x10DE
CDI_KIND = "nvidia.com/gpu"
HOOK = "nvidia-container-runtime-hook"

_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_FAMILY_SINCE = {
    (0, 0): None,
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (13, 0): None,
}
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?[0-9a-f:]+\): ([0-9]{1,4}),(.*)")
_NO_TOOLKIT = (
    "Containers cannot use the GPU without the NVIDIA Container Toolkit. "
    "Install it and restart Docker, or set devices.nvidia_runtime if it is there."
)


def discover(
    root: Path, pci: Sequence[PciFunction], options: DeviceOptions, seconds: float
) -> Findings:
    functions = [f for f in pci if f.vendor == PCI_VENDOR and f.base_class == DISPLAY_CLASS]
    # Sandboxes such as gVisor pass the nodes on and show no PCI bus.
    if not functions and not sysfs.numbered(root / "dev", "nvidia"):
        return Findings()
    from agent.devices import nvml

    survey = nvml.survey(seconds)
    listed = {gpu.address: _device(root, gpu) for gpu in survey.gpus}
    twins = {f.device: listed[f.address] for f in functions if f.address in listed}
    problem = survey.problems.get(None)
    addresses = {function.address for function in functions} | set(filter(None, survey.problems))
    broken = []
    for address in sorted(addresses - set(listed)):
        function = sysfs.pci_function(root, address)
        fault = survey.problems.get(address) or driver_fault(function, "nvidia") or problem
        broken.append(_broken_device(root, function, twins.get(function.device), fault))

    whole = [gpu for gpu in survey.gpus if not gpu.mig]
    devices = [listed[gpu.address] for gpu in whole]
    notes = [
        f"{listed[gpu.address].id} is left out: it is in MIG mode. "
        f"To use it whole, run `nvidia-smi -i {gpu.uuid} -mig 0`."
        for gpu in survey.gpus
        if gpu.mig
    ]
    if problem and not broken:
        notes.append(f"NVIDIA GPUs may be missing. {problem}")

    runtime = None
    if root.resolve() == Path("/"):  # a simulated host has no driver for the toolkit to mount
        runtime = choose_runtime(root, options, [gpu.uuid for gpu in whole])
        if runtime is None:
            devices = [replace(device, fault=_NO_TOOLKIT) for device in devices]
    return Findings(
        devices=devices + broken,
        links=list(_nvlinks(whole)),
        drivers=survey.versions,
        notes=notes,
        nvidia_runtime=runtime,
    )


def choose_runtime(
    root: Path, options: DeviceOptions, uuids: Sequence[str]
) -> Literal["cdi", "hook"] | None:
    """The hook comes first because every engine has it. CDI is off before Docker 28.2."""
    if options.nvidia_runtime != "auto":
        return options.nvidia_runtime
    if shutil.which(HOOK):
        return "hook"
    return "cdi" if has_cdi_spec(root, uuids) else None


def has_cdi_spec(root: Path, uuids: Sequence[str]) -> bool:
    folders = (root / "etc/cdi", root / "var/run/cdi")
    specs = (sysfs.text(folder / name) for folder in folders for name in sysfs.names(folder))
    return any(CDI_KIND in spec and all(uuid in spec for uuid in uuids) for spec in specs)


def runtime_needs(leased: Sequence[Device], inventory: Inventory) -> Passthrough:
    """The toolkit mounts the driver's libraries.

    The nodes are passed beside it, so that systemd knows of them: it drops the grants of the hook
    whenever it reloads.
    """
    uuids = tuple(device.uuid for device in leased if device.uuid)
    needs = Passthrough(env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ulimits={"memlock": -1})
    if inventory.nvidia_runtime == "cdi":
        return replace(needs, requests={"cdi": tuple(f"{CDI_KIND}={uuid}" for uuid in uuids)})
    if inventory.nvidia_runtime == "hook":
        env = needs.env | {
            "NVIDIA_VISIBLE_DEVICES": ",".join(uuids),
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,graphics,video",
        }
        return replace(needs, env=env, requests={"nvidia": uuids}, capabilities=("gpu",))
    return needs


def xla_devices(leased: Sequence[Device]) -> tuple[str, int]:
    return "gpu", len(leased)


def interpret(message: str) -> Signal | None:
    match = _XID.match(message)
    return xid_signal(int(match[1]), match[2]) if match else None


def sensor(root: Path, device: Device) -> Sensor:
    from agent.devices import nvml

    return nvml.Sensor(device.uuid)


def _device(root: Path, gpu: "Gpu") -> Device:
    arch, family = UNKNOWN_ARCH, None
    if gpu.capability:
        arch = "sm{}{}".format(*gpu.capability)
        family = _FAMILY_SINCE[max(since for since in _FAMILY_SINCE if since <= gpu.capability)]
    return Device(
        id=device_id("nvidia", gpu.address),
        vendor="nvidia",
        model=gpu.name or "NVIDIA GPU",
        arch=arch,
        aliases=(family,) if family else (),
        memory_bytes=gpu.memory_bytes,
        pci=gpu.address,
        numa=sysfs.pci_function(root, gpu.address).numa,
        uuid=gpu.uuid,
        nodes=(f"/dev/nvidia{gpu.minor}",),
        # The driver makes some of these only on first use. The toolkit sees to that.
        shared_nodes=tuple(f"/dev/{n}" for n in _CONTROL_NODES if (root / "dev" / n).exists()),
    )


def _broken_device(
    root: Path, function: PciFunction, twin: Device | None, fault: str | None
) -> Device:
    """Named after a working card of the same kind if there is one, so that jobs wait for it."""
    information = root / "proc/driver/nvidia/gpus" / function.address / "information"
    model = sysfs.fields(sysfs.text(information), ":").get("Model", "Unknown")
    if model == "Unknown" or not model.isprintable():
        model = f"NVIDIA GPU (10de:{function.device or 0:04x})"
    return Device(
        id=device_id("nvidia", function.address),
        vendor="nvidia",
        model=twin.model if twin else model,
        arch=twin.arch if twin else UNKNOWN_ARCH,
        aliases=twin.aliases if twin else (),
        memory_bytes=None,
        pci=function.address,
        numa=function.numa,
        nodes=(),
        fault=fault or f"NVML does not list {function.address}. Look in `dmesg` for NVRM errors.",
    )


def _nvlinks(gpus: Sequence["Gpu"]) -> Iterator[Link]:
    ids = {gpu.address: device_id("nvidia", gpu.address) for gpu in gpus}
    if switched := [gpu for gpu in gpus if gpu.switch_links]:
        width = min(gpu.switch_links for gpu in switched)
        yield Link(kind="nvlink", devices=tuple(ids[gpu.address] for gpu in switched), width=width)
    for a, b in combinations(gpus, 2):
        if width := a.peer_links[b.address]:
            yield Link(kind="nvlink", devices=(ids[a.address], ids[b.address]), width=width)
