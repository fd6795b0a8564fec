from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.devices.verdict import Action, Record, Until, after_job, after_probe, after_reboot, judge
from agent.protocol.health import HealthOptions, Holder, Reading, Sign, Signal, Telemetry

OPTIONS = HealthOptions()
FULL = Reading(telemetry=Telemetry(memory_used_bytes=8 << 30), holders=())


def actions(readings, record=None):
    """One reading in each time that a device has to settle."""
    record, seen = record or Record(), []
    for number, reading in enumerate(readings):
        record, verdict = judge(record, reading, number * OPTIONS.settle_seconds, OPTIONS)
        seen.append(verdict.action)
    return seen


def errors(*counts):
    return [Reading(telemetry=Telemetry(uncorrected_errors=count)) for count in counts]


def test_only_new_errors_count():
    assert actions(errors(5, None, 5, 0, 1)) == ["healthy"] * 4 + ["quarantine"]
    assert actions(errors(2), after_reboot(Record(uncorrected_errors=5))) == ["quarantine"]


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        (FULL, ["hold", "quarantine"]),
        (replace(FULL, all_holders_known=False), ["hold", "hold"]),
        (replace(FULL, holders=(Holder(7, "python3"),)), ["hold", "hold"]),
        (replace(FULL, holders=None), ["healthy", "healthy"]),
    ],
    ids=["leaked", "unknown", "held", "leased"],
)
def test_memory_is_a_leak_only_if_nobody_can_be_holding_it(reading, expected):
    assert actions([reading] * 2) == expected


def test_silence_does_not_end_a_passing_quarantine_and_a_probe_follows_it():
    down = Reading(signals=(Signal(Sign.DOWN, "Dead."),))
    assert actions([down, Reading(answered=False), Reading()]) == ["quarantine"] * 2 + ["probe"]


def test_a_crowd_of_holders_is_cut_short():
    reading = Reading(holders=(Holder(None), *map(Holder, range(1, 40))))
    reason = judge(Record(), reading, 0, OPTIONS)[1].reason
    assert reason == "Held by an unknown process, pid 1, pid 2 and 37 more."


@given(st.lists(st.booleans()))
def test_failures_alone_never_quarantine(outcomes):
    record = Record()
    for failed in outcomes:
        record, verdict = judge(after_job(record, failed, OPTIONS), Reading(), 0, OPTIONS)
        assert verdict.action in (Action.HEALTHY, Action.PROBE)


@given(st.lists(st.tuples(st.lists(st.sampled_from(Sign)), st.booleans(), st.booleans())))
def test_nothing_but_the_operator_lifts_damage(steps):
    record, _ = judge(Record(), Reading(signals=(Signal(Sign.DAMAGED, "Bad."),)), 0, OPTIONS)
    for number, (signs, answered, rebooted) in enumerate(steps):
        reading = Reading(signals=tuple(Signal(sign, sign) for sign in signs), answered=answered)
        record = after_reboot(record) if rebooted else record
        record, verdict = judge(record, reading, number * 100, OPTIONS)
        assert (verdict.reason, record.quarantine.until) == ("Bad.", Until.RELEASED)


def test_options_must_be_positive():
    with pytest.raises(ValueError, match="idle_seconds must be above 0"):
        HealthOptions(idle_seconds=0)


def test_real_evidence_replaces_a_doubted_probes_and_is_not_replaced_by_it():
    wedged = Reading(signals=(Signal(Sign.WEDGED, "Xid 79."),))
    record, _ = judge(after_probe(Record(), "It failed.", doubted=True), wedged, 0, OPTIONS)
    assert (record.quarantine.reason, record.quarantine.doubted) == ("Xid 79.", False)
    assert after_probe(record, "It failed.", doubted=True) == record
