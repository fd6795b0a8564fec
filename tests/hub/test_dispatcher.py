"""Rounds of dispatch and the view of the queue, on both databases and across two hubs."""

import asyncio
import time

import pytest

from agent.hub import dispatcher, hosts, plans, views
from agent.hub.dispatcher import Dispatcher
from tests.support.hubs import job, legs, two_hubs
from tests.support.simulated_hosts import Machine


@pytest.fixture
async def hubs(tmp_path, database):
    async with two_hubs(tmp_path, database) as both:
        yield both


async def test_priority_goes_first_until_the_others_have_aged(hubs, monkeypatch):
    hub, _ = hubs
    await hub.join(Machine("a", h100=1))
    with monkeypatch.context() as past:
        then = time.time() - 4 * plans.AGEING_SECONDS
        past.setattr(time, "time", lambda: then)
        aged = await hub.submit(test=job())
    plain = await hub.submit(test=job("h100"))
    raised = await hub.submit(priority=3, test=job())
    urgent = await hub.submit(test=job("urgent"))
    for run in (urgent, aged, raised, plain):
        assert list(await hub.dispatch()) == [f"{run}.1"]
        await hub.finish(f"{run}.1")


async def test_no_hub_promises_a_device_again_before_or_after_the_host_reports(hubs):
    one, other = hubs
    await one.join(Machine("a", h100=3))
    await one.submit(test=job("gpu-x4"))
    await other.round()  # so that it remembers the host as idle
    await one.submit(test=legs(3, "gpu-x2"))
    await one.round()
    for step in (other.poll, other.report, other.poll):
        await asyncio.gather(one.round(), other.round())
        assert list((await one.jobs("host")).values()) == [None, "a", None, None]
        assert (await one.jobs("reason"))["2.2"] == "waiting for 2 devices: 1 of 3 free"
        await step("a")
    await one.finish("2.1")
    assert list(await other.dispatch()) == ["2.2"]


async def test_one_round_fills_the_fleet_in_order_across_pages(hubs):
    hub, _ = hubs
    await hub.join(Machine("a", max_jobs=(slots := dispatcher.PAGE + 5)))
    await hub.submit(test=legs(slots + 2, "linux"))
    assert list(await hub.dispatch()) == [f"1.{n + 1}" for n in range(slots)]


async def test_the_reason_follows_the_fleet_until_the_job_runs(hubs):
    hub, other = hubs
    await hub.submit(test=job("gpu-x2"))

    async def reason():
        await hub.round()
        return (await other.jobs("reason"))["1.1"]

    assert await reason() == "no host has joined yet"
    await other.join(Machine("a", h100=1))
    assert "On a, label 'gpu-x2' needs 2 devices and the host has 1." in await reason()
    await other.join(machine := Machine("a", h100=2))
    await other.db.write(hosts.forget_presence)
    assert await reason() == "a is offline"
    await other.db.write(hosts.arrived, "a", time.time())
    await other.db.write(hosts.drain, "a", "firmware")
    assert await reason() == "a is drained: firmware"
    await other.db.write(hosts.drain, "a", None)
    machine.quarantined = {"h100-1"}
    await other.report("a")
    assert await reason() == "needs 2 devices: 1 of 2 quarantined"
    machine.quarantined = set()
    await other.report("a")
    assert await reason() is None
    assert await hub.jobs("state") == {"1.1": "running"}


async def test_a_host_that_was_forgotten_gets_nothing(hubs):
    hub, _ = hubs
    await hub.join(Machine("a", h100=1))
    await hub.submit(test=job("tpu"))
    await hub.round()
    await hub.db.write(hosts.forget_presence)
    await hub.db.write(hosts.forget, "a")
    await hub.submit(test=job())
    await hub.round()
    assert set((await hub.jobs("reason")).values()) == {"no host has joined yet"}


async def test_a_lone_host_fails_what_it_could_never_run(hubs):
    hub, _ = hubs
    hub.dispatcher = Dispatcher(hub.hub.planner, alone=True)
    await hub.join(Machine("a", h100=1))
    await hub.submit(fits=job(), never=legs(3, "tpu", **{"fail-fast": False}), last=legs(2, "amd"))
    assert list(await hub.dispatch()) == ["1.1"]
    causes = list((await hub.jobs("cause")).values())
    assert (causes.count("no_host"), causes.count("cancelled")) == (4, 1)


async def test_status_shows_the_front_of_a_long_queue_and_counts_the_rest(hubs, monkeypatch):
    hub, _ = hubs
    monkeypatch.setattr(views, "MAX_WAITING_SHOWN", 3)
    await hub.join(Machine("a", h100=1))
    await hub.submit(test=legs(7), report=job(needs="test"))
    await hub.dispatch()
    await hub.submit(priority=1, test=job())
    for view in (await hub.db.read(views.fleet_status), await hub.db.read(views.host_status, "a")):
        assert [job["id"] for job in view["jobs"]] == ["1.1", "2.1", "1.3", "1.4", "1.2"]
        assert view["not_shown"] == {"queued": 4, "blocked": 0}
