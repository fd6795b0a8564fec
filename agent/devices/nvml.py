"""The only place that calls NVML. Importing it is slow, so only NVIDIA hosts do."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml

_PROBLEMS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver's libraries."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Load it with `modprobe nvidia`."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The NVIDIA driver and its libraries differ in version. Reboot to finish the upgrade."
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "NVML was refused access. Let the agent's user and cgroup open /dev/nvidia*."
    ),
    pynvml.NVML_ERROR_GPU_IS_LOST: "The GPU has fallen off the bus. Reboot the host.",
    pynvml.NVML_ERROR_RESET_REQUIRED: "The GPU needs a reset. Run `nvidia-smi --gpu-reset`.",
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    address: str
    uuid: str
    minor: int
    name: str | None
    memory_bytes: int | None
    capability: tuple[int, int] | None
    mig: bool
    peer_links: Counter[str]  # PCI address -> active NVLinks that end there
    switch_links: int


@dataclass(kw_only=True)
class Survey:
    gpus: list[Gpu] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    # PCI address -> why that GPU is not listed. Under None: a failure with no known address.
    problems: dict[str | None, str] = field(default_factory=dict)


def survey() -> Survey:
    """What NVML knows. A GPU that fails is a problem in the result, and the others are read."""
    found = Survey()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Survey(problems={None: _problem(error)})
    try:
        if driver := _optional(pynvml.nvmlSystemGetDriverVersion):
            found.versions["nvidia"] = driver
        if cuda := _optional(pynvml.nvmlSystemGetCudaDriverVersion):
            found.versions["cuda"] = f"{cuda // 1000}.{cuda % 1000 // 10}"
        for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
            address = None
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                address = _address(pynvml.nvmlDeviceGetPciInfo(handle))
                found.gpus.append(_gpu(handle, address))
            except pynvml.NVMLError as error:
                found.problems[address] = _problem(error)
    finally:
        _optional(pynvml.nvmlShutdown)
    return found


def _problem(error: Any) -> str:
    general = f"NVML failed with error {error.value}. Run `nvidia-smi` to see more."
    return _PROBLEMS.get(error.value, general)


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for a value that this GPU or driver does not give. A sick GPU still raises."""
    try:
        return call(*arguments)
    except UnicodeDecodeError:
        return None
    except pynvml.NVMLError as error:
        if arguments and error.value in _PROBLEMS:
            raise
        return None


def _address(pci: Any) -> str:
    """NVML writes 00000000:A8:00.0 for what sysfs calls 0000:a8:00.0."""
    domain, _, rest = pci.busId.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _gpu(handle: Any, address: str) -> Gpu:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    peer_links: Counter[str] = Counter()
    switch_links = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        far_end = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if far_end == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            switch_links += 1
        elif peer := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peer_links[_address(peer)] += 1
    return Gpu(
        address=address,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        minor=pynvml.nvmlDeviceGetMinorNumber(handle),
        name=_optional(pynvml.nvmlDeviceGetName, handle),
        memory_bytes=memory.total if memory else None,
        capability=_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        mig=bool(mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
        peer_links=peer_links,
        switch_links=switch_links,
    )
