"""The last lines of a job's log, which only the daemon can write: its use, and a device's fault."""

from agent.protocol.frames import Kind
from agent.protocol.health import Fault, Usage
from agent.protocol.messages import Result
from agent.protocol.states import Cause, JobState
from agent.protocol.units import duration, size


def is_suspect(result: Result) -> bool:
    """Whether a device may be why it failed. A runner that got no job has not touched one."""
    return result.state is JobState.FAILED and result.cause is not Cause.RUNNER


def blamed(result: Result, fault: Fault | None) -> Result:
    """A job that failed on a device that failed was let down, whatever its step made of that."""
    if fault is None or not is_suspect(result):
        return result
    update = {"cause": Cause.DEVICE_FAULT, "reason": fault.reason, "exit_status": None}
    return result.model_copy(update=update)


def lines(result: Result, usage: Usage, fault: Fault | None) -> list[tuple[Kind, str]]:
    said = []
    if fault:
        said.append(
            (Kind.ERROR if result.cause is Cause.DEVICE_FAULT else Kind.WARNING, fault.reason)
        )
        said += [(Kind.NOTE, f"kernel: {line}") for line in fault.kernel_lines]
    facts = [
        result.peak_memory_bytes and f"peak RAM {size(result.peak_memory_bytes)}",
        usage.peak_memory_bytes and f"peak device memory {size(usage.peak_memory_bytes)}",
        usage.mean_utilization is not None and f"mean utilisation {usage.mean_utilization:.0%}",
        usage.leased_seconds and f"device time {duration(usage.leased_seconds)}",
    ]
    if known := [fact for fact in facts if isinstance(fact, str)]:
        said.append((Kind.NOTE, f"Used: {', '.join(known)}"))
    return said
