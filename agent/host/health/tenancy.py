"""One job's hold on its devices, and the use that it makes of them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from agent.devices.locks import Lock
from agent.protocol.health import Fault, Telemetry, Usage
from agent.protocol.messages import Lease


class Meter:
    """Each sample of a device stands for the time since its last one."""

    def __init__(self, devices: Sequence[str], now: float) -> None:
        self._began = now
        self._sampled = dict.fromkeys(devices, now)
        self._measured_seconds = 0.0
        self._busy_seconds = 0.0
        self._peak_bytes: int | None = None

    def add(self, device: str, sample: Telemetry, now: float) -> None:
        seconds, self._sampled[device] = now - self._sampled[device], now
        if sample.utilization is not None:
            self._measured_seconds += seconds
            self._busy_seconds += seconds * sample.utilization
        if sample.memory_used_bytes is not None:
            self._peak_bytes = max(self._peak_bytes or 0, sample.memory_used_bytes)

    def usage(self, now: float) -> Usage:
        measured = self._measured_seconds
        return Usage(
            leased_seconds=(now - self._began) * len(self._sampled),
            busy_seconds=self._busy_seconds if measured else None,
            mean_utilization=self._busy_seconds / measured if measured else None,
            peak_memory_bytes=self._peak_bytes,
        )


@dataclass(eq=False)
class Tenancy:
    job: str | None  # None for a probe
    devices: Sequence[str]
    lock: Lock
    running: bool = False  # not during the checks before and after
    lease: Lease | None = None
    log_sequence: int = -1  # the kernel's lines after this one are of the job's time
    fault: Fault | None = None
    glitch: Fault | None = None  # the cause of the job's failure, if it fails
    reported: dict[str, Telemetry] = field(default_factory=dict)  # by the job's own runtime
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.meter = Meter(self.devices, time.monotonic())
