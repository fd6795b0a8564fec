"""The only place that calls NVML. Importing it is slow, so only NVIDIA hosts do."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import pynvml

from agent.devices.reader import Reader
from agent.devices.xids import xid_signal
from agent.protocol.devices import Device
from agent.protocol.health import Reading, Sign, Signal, Telemetry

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
_NO_ANSWER = "NVML does not answer. Look in `dmesg` for NVRM errors."
_FATAL_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_PROCESS_LISTS = (
    pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
    pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
)
_XID_EVENT = pynvml.nvmlEventTypeXidCriticalError
_MAX_EVENTS = 1000  # in one reading: a job can cause them as fast as we take them
_CORE_SENSOR = pynvml.NVML_TEMPERATURE_GPU
_RECOVERY_ACTION = 230  # a field that older bindings have no name for
_REMEDIES = {1: "a reset", 2: "a reboot", 3: "its peer traffic to end", 4: "a reset"}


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


def survey(seconds: float) -> Survey:
    """What NVML knows. A GPU that fails or hangs is a problem in the result; others are read."""
    try:
        versions, count = _reader(_begin).request().result(seconds)
    except pynvml.NVMLError as error:
        return Survey(problems={None: _problem(error)})
    except TimeoutError:
        return Survey(problems={None: _NO_ANSWER})
    found = Survey(versions=versions)
    answers = [_reader(_describe, index).request() for index in range(count)]
    _, hung = futures.wait(answers, seconds)
    for answer in answers:
        match (None, _NO_ANSWER) if answer in hung else answer.result():
            case Gpu() as gpu:
                found.gpus.append(gpu)
            case address, problem:
                found.problems[address] = problem
    if not hung:  # it would wait for them
        with suppress(TimeoutError):
            _reader(_optional, pynvml.nvmlShutdown).request().result(seconds)
    return found


@cache
def _reader(function: Callable[..., Any], *arguments: Any) -> Reader[Any]:
    return Reader(partial(function, *arguments))


def _begin() -> tuple[dict[str, str], int]:
    """The versions, and the number of GPUs."""
    pynvml.nvmlInit()
    versions = {}
    if driver := _optional(pynvml.nvmlSystemGetDriverVersion):
        versions["nvidia"] = driver
    if cuda := _optional(pynvml.nvmlSystemGetCudaDriverVersion):
        versions["cuda"] = f"{cuda // 1000}.{cuda % 1000 // 10}"
    return versions, _optional(pynvml.nvmlDeviceGetCount) or 0


def _describe(index: int) -> Gpu | tuple[str | None, str]:
    """The GPU, or else its address and its problem."""
    address = None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        address = _address(pynvml.nvmlDeviceGetPciInfo(handle))
        return _gpu(handle, address)
    except pynvml.NVMLError as error:
        return address, _problem(error)


class Sensor:
    """Keeps NVML open for good: it is slow to start, and events that nobody awaits are lost."""

    def __init__(self, uuid: str | None) -> None:
        self._uuid = uuid
        self._initialised = False
        self._handle: Any = None
        self._events: Any = None

    def read(self) -> Reading:
        telemetry, signals = Telemetry(), []
        try:
            self._open()
            signals += self._xids()
            telemetry = self._telemetry()
            signals += self._conditions()
        except pynvml.NVMLError as error:
            # Any other error may be NVML's own, which is no reason to end a job.
            sign = Sign.DOWN if error.value in _FATAL_ERRORS else Sign.UNFIT
            signals.append(Signal(sign, _problem(error)))
        return Reading(telemetry=telemetry, signals=tuple(signals))

    def users(self, device: Device) -> set[int | None]:
        pids: set[int | None] = set()
        if self._handle:
            with suppress(pynvml.NVMLError):  # `read` reports it
                for call in _PROCESS_LISTS:
                    pids.update(process.pid for process in self._get(call) or ())
        return pids

    def _open(self) -> None:
        if not self._initialised:
            pynvml.nvmlInit()
            self._initialised = True
        if not self._handle:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            # A set for each GPU, so that one that hangs does not hide another's events.
            if events := _optional(pynvml.nvmlEventSetCreate):
                self._events = events
                self._get(pynvml.nvmlDeviceRegisterEvents, _XID_EVENT, events)

    def _get(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return _optional(call, self._handle, *arguments)

    def _xids(self) -> list[Signal]:
        xids: list[int] = []
        with suppress(pynvml.NVMLError):  # a time-out, once there are no more
            while self._events and len(xids) < _MAX_EVENTS:
                xids.append(pynvml.nvmlEventSetWait_v2(self._events, 0).eventData)
        return list(filter(None, map(xid_signal, dict.fromkeys(xids))))

    def _telemetry(self) -> Telemetry:
        def errors(kind: int) -> Any:
            return self._get(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)

        # The first version counts what the driver reserves as used.
        memory = self._get(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        rates = self._get(pynvml.nvmlDeviceGetUtilizationRates)
        milliwatts = self._get(pynvml.nvmlDeviceGetPowerUsage)
        return Telemetry(
            utilization=rates.gpu / 100 if rates else None,
            memory_used_bytes=memory.used if memory else None,
            temperature_celsius=self._get(pynvml.nvmlDeviceGetTemperature, _CORE_SENSOR),
            power_watts=None if milliwatts is None else milliwatts / 1000,
            corrected_errors=errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            uncorrected_errors=errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def _conditions(self) -> Iterator[Signal]:
        *_, pending, failed = self._get(pynvml.nvmlDeviceGetRemappedRows) or (False, False)
        if failed:
            yield Signal(Sign.DAMAGED, "A bad memory row could not be remapped. Replace the GPU.")
        if pending:
            yield Signal(Sign.UNFIT, "A bad memory row is waiting to be remapped. Reset the GPU.")
        for answer in self._get(pynvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION]) or ():
            if answer.nvmlReturn == pynvml.NVML_SUCCESS and answer.value.uiVal in _REMEDIES:
                yield Signal(Sign.UNFIT, f"Its driver asks for {_REMEDIES[answer.value.uiVal]}.")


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
