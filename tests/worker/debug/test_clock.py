import pytest

from agent.config import Halt
from agent.worker.debug.clock import HaltClock


@pytest.fixture
def clock():
    return HaltClock(Halt(), began=1000)


def test_nobody_arriving_has_ten_minutes_and_a_warning(clock):
    assert clock.expiry() == (1600, "nobody connected", 1480, False)


def test_activity_keeps_it_going_up_to_the_overall_limit(clock):
    clock.activity(1100)
    assert clock.expiry()[:2] == (2900, "the shell was idle")
    clock.activity(15000)
    assert (clock.expiry().at, clock.expiry().is_last) == (15400, True)


@pytest.mark.parametrize(("for_good", "at"), [(True, 1230), (False, 2100)])
def test_a_dropped_link_is_waited_for_longer_than_a_closed_shell(clock, for_good, at):
    clock.deserted(1200, for_good)
    assert 1200 < clock.expiry().warn_at < clock.expiry().at == at


def test_an_extension_adds_up_and_outlasts_leaving(clock):
    clock.extend(100)
    clock.extend(100)
    clock.deserted(1010, for_good=True)
    assert clock.expiry().at == 1800


def test_the_overall_limit_counts_earlier_halts():
    clock = HaltClock(Halt(), began=0, used=14300)
    clock.extend(5000)
    assert clock.expiry().at == 100
