"""How devices are doing, in terms that are the same for every vendor."""

from dataclasses import dataclass, field
from enum import StrEnum

from agent.protocol.devices import Vendor


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """A `[health.probes.VENDOR]` section of the settings."""

    image: str
    command: tuple[str, ...] = ()  # none: the agent's own probe, for an image that has JAX
    env: dict[str, str] = field(default_factory=dict)
    volumes: tuple[str, ...] = ()  # HOST_PATH:PATH[:ro]


@dataclass(frozen=True, kw_only=True)
class HealthOptions:
    """The `[health]` section of the settings."""

    idle_seconds: float = 10  # a Radeon goes to sleep only if it is left alone for 5 s
    busy_seconds: float = 2
    read_seconds: float = 10
    settle_seconds: float = 60
    idle_memory_mib: int = 1024
    allowed_holders: tuple[str, ...] = ()  # commands, such as "Xorg"
    failures_before_probe: int = 3
    probe_seconds: float = 180
    probes: dict[Vendor, ProbeOptions] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not value > 0:
                raise ValueError(f"{name} must be above 0")


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """None is a value that the hardware does not give."""

    utilization: float | None = None  # 0 to 1; a TPU's duty cycle
    memory_used_bytes: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    corrected_errors: int | None = None  # these two count from the loading of the driver
    uncorrected_errors: int | None = None


class Sign(StrEnum):
    """What a signal says of its device."""

    # Events, which are reported once.
    SUSPECT = "suspect"  # usually the job's doing, but worth a probe
    GLITCH = "glitch"  # it spoilt a job, and may well be fine now
    RESETTING = "resetting"
    RECOVERED = "recovered"
    WEDGED = "wedged"  # useless until a reset or a reboot
    DAMAGED = "damaged"  # a person has to look at it
    # Conditions, which are reported for as long as they last.
    DOWN = "down"
    UNFIT = "unfit"  # the running job may finish, but no other should start


@dataclass(frozen=True)
class Signal:
    sign: Sign
    text: str
    sequence: int | None = None  # of its line, if it comes from the kernel's log


@dataclass(frozen=True)
class Holder:
    """A process that is using a device."""

    pid: int | None
    command: str = ""

    def __str__(self) -> str:
        if self.pid is None:
            return "an unknown process"
        return f"{self.command} (pid {self.pid})" if self.command else f"pid {self.pid}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One look at one device."""

    answered: bool = True
    telemetry: Telemetry = Telemetry()
    signals: tuple[Signal, ...] = ()
    # None while it is leased, since nobody looks then.
    holders: tuple[Holder, ...] | None = None
    all_holders_known: bool = True


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A device went bad under a job."""

    device: str
    reason: str  # one line, which names the device
    kernel_lines: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a job made of its lease. Times are summed over its devices."""

    leased_seconds: float = 0
    busy_seconds: float | None = None
    mean_utilization: float | None = None
    peak_memory_bytes: int | None = None  # on any one device
