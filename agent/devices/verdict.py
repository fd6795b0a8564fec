"""What to do with a device, given what is remembered of it and a new reading. Pure."""

from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum

from agent.devices.holders import COMMAND_LENGTH
from agent.protocol.health import HealthOptions, Reading, Sign, Signal


class Until(IntEnum):
    """What ends a quarantine, from the least to the most. The operator can end any."""

    GONE = 1  # its cause is no longer seen
    RESET = 2  # the device has been reset, or the host rebooted
    RELEASED = 3


@dataclass(frozen=True)
class Quarantine:
    reason: str
    until: Until
    fatal: bool = True  # whether a job that is on the device is lost
    doubted: bool = False  # it rests on a probe that has not been seen to pass on this host


@dataclass(frozen=True, kw_only=True)
class Record:
    """What is remembered of a device. Only the fields that are compared are worth storing."""

    quarantine: Quarantine | None = None
    suspicion: str | None = None  # why it is due a probe
    resetting: str | None = None
    uncorrected_errors: int | None = None
    log_sequence: int = -1  # the kernel's lines up to this one have been judged
    failures: int = field(default=0, compare=False)  # of jobs, in a row
    unsettled_since: float | None = field(default=None, compare=False)


class Action(StrEnum):
    HEALTHY = "healthy"
    HOLD = "hold"
    PROBE = "probe"
    QUARANTINE = "quarantine"


@dataclass(frozen=True)
class Verdict:
    action: Action
    reason: str | None = None


_UNTIL = {Sign.WEDGED: Until.RESET, Sign.DAMAGED: Until.RELEASED}
SILENT = "Its driver does not answer."


def judge(
    record: Record, reading: Reading, now: float, options: HealthOptions
) -> tuple[Record, Verdict]:
    for signal in news(record, reading):
        record = _after_signal(record, signal)
    record = _after_count(record, reading.telemetry.uncorrected_errors)

    condition = _condition(reading)
    unsettled = _unsettled(record, reading, options)
    if not unsettled:
        record = replace(record, unsettled_since=None)
    elif record.unsettled_since is None:
        record = replace(record, unsettled_since=now)
    elif now - record.unsettled_since >= options.settle_seconds:
        condition = condition or unsettled

    if condition:
        record = quarantined(record, condition)
    elif not unsettled:
        record = _lifted(record, Until.GONE)

    if record.quarantine:
        return record, Verdict(Action.QUARANTINE, record.quarantine.reason)
    if wait := unsettled.reason if unsettled else _occupied(reading, options):
        return record, Verdict(Action.HOLD, wait)
    if record.suspicion:
        return record, Verdict(Action.PROBE, record.suspicion)
    return record, Verdict(Action.HEALTHY)


def news(record: Record, reading: Reading) -> list[Signal]:
    """The signals that have not been judged before."""
    return [s for s in reading.signals if s.sequence is None or s.sequence > record.log_sequence]


def quarantined(record: Record, new: Quarantine) -> Record:
    """The first cause stands, unless the new one is harder to end. A passing one is replaced."""
    old = record.quarantine
    if old is None or (old.until is new.until and (old.doubted or old.until is Until.GONE)):
        return replace(record, quarantine=new)
    graver = new if new.until > old.until else old
    if new.fatal and not old.fatal and graver is old and new.until is not Until.GONE:
        graver = replace(old, reason=f"{new.reason} {old.reason}", fatal=True)
    return replace(record, quarantine=graver)


def fatal_cause(record: Record, reading: Reading) -> str | None:
    """Why the job on the device is lost, if it is."""
    causes = (record.quarantine, _condition(reading))
    return next((cause.reason for cause in causes if cause and cause.fatal), None)


def after_job(record: Record, failed: bool, options: HealthOptions) -> Record:
    """Failures prove nothing, as they are mostly the job's own. They only call for a probe."""
    failures = record.failures + 1 if failed else 0
    if failures < options.failures_before_probe:
        return replace(record, failures=failures)
    return replace(record, failures=0, suspicion=f"Jobs failed on it, {failures} in a row.")


def after_probe(record: Record, failure: str | None, *, doubted: bool = False) -> Record:
    record = replace(record, suspicion=None)
    if failure is None:
        return record
    return quarantined(record, Quarantine(failure, Until.RESET, doubted=doubted))


def confirmed(record: Record) -> Record:
    """The probe that it failed has passed on another device."""
    quarantine = record.quarantine and replace(record.quarantine, doubted=False)
    return replace(record, quarantine=quarantine)


def after_reboot(record: Record) -> Record:
    """The kernel's log and the driver's counters start again."""
    errors = None if record.uncorrected_errors is None else 0
    fresh = replace(record, resetting=None, uncorrected_errors=errors, log_sequence=-1)
    return _lifted(fresh, Until.RESET)


def released(record: Record) -> Record:
    """What has been seen so far is forgiven. A cause that is still there will be seen again."""
    return Record(uncorrected_errors=record.uncorrected_errors, log_sequence=record.log_sequence)


def _after_signal(record: Record, signal: Signal) -> Record:
    if signal.sequence is not None:
        record = replace(record, log_sequence=signal.sequence)
    match signal.sign:
        case Sign.SUSPECT | Sign.GLITCH:
            return replace(record, suspicion=signal.text)
        case Sign.RESETTING:
            return replace(record, resetting=signal.text)
        case Sign.RECOVERED:
            return replace(_lifted(record, Until.RESET), resetting=None, suspicion=signal.text)
        case Sign.WEDGED | Sign.DAMAGED:
            return quarantined(record, Quarantine(signal.text, _UNTIL[signal.sign]))
    return record


def _after_count(record: Record, errors: int | None) -> Record:
    before = record.uncorrected_errors
    if errors is None:
        return record
    if before is not None and errors > before:
        reason = f"Its uncorrectable memory errors rose from {before} to {errors}."
        record = quarantined(record, Quarantine(reason, Until.RELEASED))
    return replace(record, uncorrected_errors=errors)


def _lifted(record: Record, until: Until) -> Record:
    if record.quarantine is None or record.quarantine.until is not until:
        return record
    return replace(record, quarantine=None, suspicion="It has just left quarantine.")


def _condition(reading: Reading) -> Quarantine | None:
    for sign in (Sign.DOWN, Sign.UNFIT):
        for signal in reading.signals:
            if signal.sign is sign:
                return Quarantine(signal.text, Until.GONE, fatal=sign is Sign.DOWN)
    return None


def _unsettled(record: Record, reading: Reading, options: HealthOptions) -> Quarantine | None:
    """What usually passes within moments, as the quarantine that it becomes if it does not."""
    if record.resetting:
        return Quarantine(f"{record.resetting} It has not recovered.", Until.RESET)
    if not reading.answered:
        return Quarantine(SILENT, Until.GONE, fatal=False)
    if reading.holders == () and reading.all_holders_known and (used := _excess(reading, options)):
        return Quarantine(f"{used} are in use, and no process holds it.", Until.GONE, fatal=False)
    return None


def _occupied(reading: Reading, options: HealthOptions) -> str | None:
    allowed = {command[:COMMAND_LENGTH] for command in options.allowed_holders}
    if strangers := [holder for holder in reading.holders or () if holder.command not in allowed]:
        more = f" and {len(strangers) - 3} more" if len(strangers) > 3 else ""
        return f"Held by {', '.join(map(str, strangers[:3]))}{more}."
    if reading.holders == () and (used := _excess(reading, options)):
        return f"{used} are in use, maybe by a process that the agent's user cannot see."
    return None


def _excess(reading: Reading, options: HealthOptions) -> str | None:
    mib = (reading.telemetry.memory_used_bytes or 0) >> 20
    return f"{mib / 1024:.1f} GiB of its memory" if mib > options.idle_memory_mib else None
