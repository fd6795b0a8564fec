"""What a host counts of its jobs and devices."""

from agent.devices.discovery import discover
from agent.host.accounts import FORGET_SECONDS, MAX_ACCOUNTS, Accounts
from agent.host.attempt import Record
from agent.host.exporter import device_metrics
from agent.monitoring import OTHER, render
from agent.protocol.devices import DeviceOptions
from agent.protocol.health import Telemetry, Usage
from agent.protocol.messages import DeviceStatus, Result
from agent.protocol.states import Cause
from tests.support.hosts import tpu_host
from tests.support.prometheus import promtool, values

LEASED, BUSY = "fleet_device_leased_seconds_total", "fleet_device_busy_seconds_total"
SUCCESS = Result(state="succeeded", seconds={"steps": 7, "halt": 2, "of a later version": 1})


def record(repository="acme/app", job="1.1"):
    about = {"name": "test", "requests": ["gpu"], "started": 0, "queued_seconds": 40}
    return Record(job=job, ticket=f"{job}-1", repository=repository, profile="big", **about)


def shown(accounts, name, *by, **having):
    return values(render(accounts.collect()).decode(), name, *by, **having)


def test_device_time_accrues_while_a_job_runs_and_is_counted_once():
    accounts = Accounts()
    accounts.charge(record(), Usage(leased_seconds=100, busy_seconds=10), 100)
    accounts.charge(record(job="2.1"), Usage(leased_seconds=5, busy_seconds=5), 100)
    assert shown(accounts, LEASED, "repository", "profile") == {"acme/app big": 105}
    accounts.charge(record(), Usage(leased_seconds=300, busy_seconds=30), 300)
    accounts.job_ended(record(), SUCCESS, Usage(leased_seconds=310, busy_seconds=31), 310)
    assert (shown(accounts, LEASED), shown(accounts, BUSY)) == ({"": 315}, {"": 36})


def test_a_scrape_between_a_jobs_last_reading_and_its_end_does_not_turn_a_counter_back():
    accounts = Accounts()
    accounts.charge(record(), Usage(leased_seconds=12, busy_seconds=6), 12)
    accounts.job_ended(record(), SUCCESS, Usage(leased_seconds=10, busy_seconds=5), 13)
    assert (shown(accounts, LEASED), shown(accounts, BUSY)) == ({"": 12}, {"": 6})


def test_what_was_not_measured_is_absent():
    accounts = Accounts()
    accounts.job_ended(record("no/devices"), SUCCESS, Usage(), 1)
    accounts.job_ended(record("no/sensor"), SUCCESS, Usage(leased_seconds=9), 1)
    assert shown(accounts, LEASED, "repository") == {"no/sensor": 9}
    assert shown(accounts, BUSY) == {}


def test_phases_and_results():
    accounts = Accounts()
    assert shown(accounts, "fleet_jobs_total", "result", cause="disk") == {"failed": 0}
    accounts.job_started(record())
    assert shown(accounts, "fleet_job_phase_seconds_sum", phase="queue") == {"": 40}
    accounts.job_ended(record(), SUCCESS, Usage(), 10)
    accounts.job_ended(record(), Result.failure(Cause.DISK, "full"), Usage(), 10)
    results = shown(accounts, "fleet_jobs_total", "result", "cause")
    assert {key: n for key, n in results.items() if n} == {"succeeded ": 1, "failed disk": 1}
    phases = {"queue": 40, "pull": 0, "start": 0, "steps": 7, "halt": 2, "cleanup": 0}
    assert shown(accounts, "fleet_job_phase_seconds_sum", "phase") == phases


def test_repositories_past_the_cap_are_summed_until_old_ones_make_room():
    accounts, second = Accounts(), Usage(leased_seconds=1)
    for number in range(MAX_ACCOUNTS + 50):
        accounts.job_ended(record(f"acme/{number}"), SUCCESS, second, 0)
    seen = shown(accounts, LEASED, "repository")
    assert (len(seen), seen[OTHER]) == (MAX_ACCOUNTS + 1, 50)
    accounts.job_ended(record("acme/0"), SUCCESS, second, FORGET_SECONDS)
    accounts.job_ended(record("acme/new"), SUCCESS, second, FORGET_SECONDS + 1)
    assert shown(accounts, LEASED, "repository") == {"acme/0": 2, "acme/new": 1}


def test_a_repositorys_name_stays_text():
    accounts, name = Accounts(), 'a"} 1\nup{job="b\\é'
    accounts.charge(record(name + "x" * 1000), Usage(leased_seconds=1), 0)
    promtool("check", "metrics", text=render(accounts.collect()).decode())
    assert shown(accounts, LEASED, "repository") == {name.ljust(100, "x"): 1}


def test_a_device_has_only_the_values_that_it_gave(tmp_path):
    busy, idle = chips = discover(tpu_host(tmp_path, count=2), DeviceOptions()).devices
    status = {busy.id: DeviceStatus(state="leased"), idle.id: DeviceStatus(state="free")}
    telemetry = {busy.id: Telemetry(utilization=0, corrected_errors=0), idle.id: Telemetry()}
    text = render(device_metrics(chips, status, telemetry)).decode()
    assert values(text, "fleet_device_utilization_ratio", "device", "vendor") == {
        f"{busy.id} google": 0
    }
    assert values(text, "fleet_device_errors_total", "device", "kind") == {
        f"{busy.id} corrected": 0
    }
    assert values(text, "fleet_device_state", "device", state="free") == {busy.id: 0, idle.id: 1}
    assert "temperature" not in text
