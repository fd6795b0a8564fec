"""The decisions, at times that a test of the whole cannot wait for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.forges.github import scaling
from agent.forges.github.ledger import job_of, runner_name
from agent.forges.github.scaling import Pause, Runner, Seen, Set, Taken, correction, decide
from agent.forges.github.wire import Item, Statistics
from agent.protocol.states import Cause, JobState

NOW, IDLE = 10_000, 300


def seen(state="running", job="1.1", cause=None, stopped=False, blocked=False, **runner):
    runner = Runner(job=job, profile="p", set=1, **runner)
    return Seen(runner, JobState(state), cause and Cause(cause), stopped, blocked)


def idle(seconds, job="1.1"):
    return seen(job=job, id=5, name="n", asked_at=NOW - seconds)


def decided(runners, assigned, running=0, room=0, **more):
    return decide(Set(id=1, assigned=assigned, running=running, **more), runners, room, IDLE, NOW)


@pytest.mark.parametrize(
    ("age", "assigned", "reason"),
    [(29, 0, None), (30, 0, scaling.UNNEEDED), (299, 1, None), (300, 1, scaling.UNUSED)],
)
def test_an_idle_runner_has_a_grace_and_a_limit(age, assigned, reason):
    retired = [why for _, why in decided([idle(age)], assigned).retire]
    assert retired == [reason] * bool(reason)


def test_the_newest_runner_without_a_lease_is_the_first_to_go():
    runners = [seen("queued", "1.1"), seen("queued", "2.1"), idle(100, "3.1")]
    assert [runner.job for runner, _ in decided(runners, assigned=2).retire] == ["2.1"]


def test_a_job_whose_runner_died_gets_no_other_and_keeps_no_place():
    dead = seen("failed", taken=Taken(), ended_at=NOW - 100)
    decision = decided([dead], assigned=1, running=1, room=1)
    assert (decision.start, decision.offer) == ([], (2, 1))
    assert len(decided([dead], assigned=1, running=0, room=1).start) == 1  # this one is new


def test_nothing_is_started_or_offered_while_runners_fail():
    decision = decided([], assigned=1, room=3, pause=Pause(until=NOW + 1, broken=True))
    assert (decision.start, decision.offer) == ([], (0, 0))


def test_a_count_beyond_reason_fills_no_queue():
    assert len(decided([], assigned=10**9, room=3).start) == 3 + scaling.MAX_QUEUED


@given(st.integers(0, 9), st.integers(0, 4), st.integers(0, 4), st.integers(0, 4))
def test_one_decision_leaves_nothing_for_the_next(assigned, busy, queued, room):
    runners = [seen(taken=Taken())] * busy + [seen("queued", blocked=True)] * queued
    first = decided(runners, assigned + busy, running=busy, room=room)
    assert first.offer.capacity == busy + room
    after = queued + len(first.start) - len(first.retire)
    assert after == assigned
    second = decided(runners[:busy] + [seen("queued")] * after, assigned + busy, running=busy)
    assert (second.start, second.retire) == ([], [])


def test_pauses_double_up_to_a_limit_and_end_with_a_job():
    pause, lengths, failed = Pause(), [], seen("failed", cause="runner")
    for _ in range(9):
        now = pause.until + 1
        pause = scaling.pause_after(scaling.pause_after(pause, failed, now), failed, now)
        lengths.append(pause.until - now)
    assert lengths == [5, 10, 20, 40, 80, 160, 320, 600, 600]
    assert scaling.pause_after(pause, seen("failed", cause="step"), now) == Pause()


def test_a_job_with_no_id_is_known_by_its_request_and_one_with_no_time_by_now():
    scale_set, unset = Set(id=1), {"scaleSetAssignTime": "0001-01-01T00:00:00Z"}
    items = [{"MessageType": "JobAssigned", "runnerRequestId": n} | unset for n in (7, 7, 8)]
    statistics = Statistics.model_validate({"TotalAssignedJobs": 2})
    assert scale_set.hear(statistics, map(Item.model_validate, items), NOW)
    assert scale_set.waiting == {"7": NOW, "8": NOW}


@pytest.mark.parametrize(
    ("state", "cause", "stopped", "word", "shown"),
    [
        ("succeeded", None, False, "Failed", "failed"),
        ("failed", "step", False, "canceled", "cancelled"),
        ("failed", "host_lost", False, "succeeded", "succeeded"),
        ("failed", "host_lost", False, "canceled", None),
        ("cancelled", "cancelled", True, "failed", None),
        ("succeeded", None, False, "some new word", None),
    ],
)
def test_githubs_word_stands_unless_we_know_more(state, cause, stopped, word, shown):
    result = correction(seen(state, cause=cause, stopped=stopped, taken=Taken(), result=word))
    assert (result and result.state) == shown


def test_a_runners_name_fits_and_leads_back_to_its_job():
    name = runner_name("gpu-" * 25, "999999999.1", "0123abcd")
    assert (len(name) <= 64, job_of(name)) == (True, "999999999.1")
