"""Plans that are kept in memory must never differ from the database in any way that matters."""

import pytest
from sqlalchemy import select

from agent.hub import plans
from agent.hub.metrics import REGISTRY
from agent.hub.rows import Target
from agent.hub.store.schema import runs
from agent.protocol.messages import Result
from tests.support.hubs import job, legs, two_hubs
from tests.support.simulated_hosts import Machine


@pytest.fixture
async def hubs(tmp_path, database):
    async with two_hubs(tmp_path, database) as both:
        yield both


def chain(length):
    return {f"j{n}": job(needs=[f"j{n - 1}"][:n]) for n in range(length)}


async def test_two_hubs_take_turns_at_one_run(hubs):
    await hubs[0].join(Machine("a", h100=1))
    await hubs[0].submit(**chain(6))
    for n, turn in enumerate([0, 1, 1, 0, 1, 0]):
        (assignment,) = (await hubs[n % 2].dispatch()).values()
        needs = {f"j{n - 1}": {"result": "success", "outputs": {"n": str(n - 1)}}} if n else {}
        assert (assignment.key, assignment.contexts["needs"]) == (f"j{n}", needs)
        await hubs[turn].finish(assignment.job, n=str(n))
    assert await hubs[1].state("1") == "succeeded"
    assert await hubs[1].db.read(lambda tx: tx.execute(select(runs.c.finished_at)).scalar())


@pytest.mark.parametrize("finisher", [0, 1])
async def test_a_change_that_was_rolled_back_is_forgotten(hubs, finisher):
    hub = hubs[0]
    await hub.join(Machine("a", h100=1))
    await hub.submit(**chain(2))
    await hub.dispatch()

    def doomed(tx):
        hub.hub.planner.finish(tx, Target(1, 1), Result(state="succeeded", outputs={"v": "lost"}))
        raise RuntimeError("roll back")

    with pytest.raises(RuntimeError, match="roll back"):
        await hub.db.write(doomed)
    await hubs[finisher].finish("1.1", v="kept")
    assert (await hub.dispatch())["1.2"].contexts["needs"]["j0"]["outputs"] == {"v": "kept"}


async def test_fail_fast_asks_started_legs_to_stop_and_ends_those_that_wait(hubs):
    hub, other = hubs
    await hub.join(Machine("a", h100=2))
    await hub.submit(test=legs(3))
    await other.dispatch()
    await hub.finish("1.1", "failed")
    assert await hub.jobs("state") == {"1.1": "failed", "1.2": "running", "1.3": "cancelled"}
    assert (await hub.poll("a")).cancel["1.2-1"].count == 1
    assert await hub.dispatch() == {}
    await hub.finish("1.2", "cancelled")
    assert await hub.state("1") == "failed"


async def test_a_group_passes_to_a_run_that_another_hub_took_in(hubs):
    hub, other = hubs
    await hub.join(Machine("a", h100=2))
    await hub.submit(test=job(concurrency="bench"))
    await hub.dispatch()
    await other.submit(test=job(concurrency="bench"))
    assert await hub.dispatch() == {}
    await hub.finish("1.1")
    assert list(await other.dispatch()) == ["2.1"]
    await hub.submit(test=job(concurrency={"group": "bench", "cancel-in-progress": True}))
    assert list((await other.poll("a")).cancel) == ["2.1-1"]
    await other.finish("2.1", "cancelled")
    assert list(await hub.dispatch()) == ["3.1"]


async def test_a_cancel_on_one_hub_holds_for_a_finish_on_the_other(hubs):
    hub, other = hubs
    await hub.join(Machine("a", h100=1))
    await hub.submit(**chain(2))
    await hub.dispatch()
    assert await other.cancel("1") == "running"
    await hub.finish("1.1")
    assert await hub.jobs("state") == {"1.1": "succeeded", "1.2": "cancelled"}


async def test_a_profile_that_is_not_allowed_fails_the_job_when_its_turn_comes(hubs):
    hub, _ = hubs
    await hub.join(Machine("a", h100=1))
    await hub.submit(first=job(), second=job("private", needs="first"))
    await hub.dispatch()
    await hub.finish("1.1")
    assert "is not for ann" in (await hub.jobs("reason"))["1.2"]
    assert await hub.state("1") == "failed"


async def test_a_run_is_read_again_only_once_it_has_been_crowded_out(hubs, monkeypatch):
    hub, loaded, load = hubs[0], [], plans._load
    monkeypatch.setattr(plans, "KEPT_PLANS", 1)
    monkeypatch.setattr(plans, "_load", lambda *a, **k: loaded.append(a[1]) or load(*a, **k))
    await hub.join(Machine("a", h100=8))
    await hub.submit(**chain(3), test=legs(20, **{"max-parallel": 6}))
    await hub.submit(test=job("tpu"))
    while started := await hub.dispatch():
        for id in started:
            await hub.finish(id)
    assert (await hub.state("1"), loaded) == ("succeeded", [1])


async def test_jobs_that_end_on_no_host_are_counted_once(hubs):
    def counts():
        name = "fleet_unstarted_jobs_total"
        return [REGISTRY.get_sample_value(name, {"cause": c}) for c in ("cancelled", "no_host")]

    hub, (cancelled, refused) = hubs[0], counts()
    await hub.join(Machine("a", h100=1))
    await hub.submit(test=legs(3), secret=job("private"))
    (started,) = await hub.dispatch()
    for _ in range(2):
        await hub.cancel("1")
    await hub.finish(started, "cancelled")
    assert counts() == [cancelled + 2, refused + 1]
