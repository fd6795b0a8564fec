"""The corners of the protocol, from the stand-in's queue to a host's orders."""

import json
import time

import pytest
from aiohttp import web

from agent.config import Profile
from agent.forges.forge import Forge
from agent.forges.github import scaling
from agent.forges.github.ledger import Ledger
from agent.hub import hosts
from agent.hub.metrics import REGISTRY
from agent.protocol.messages import Phase
from tests.forges.github.conftest import eventually
from tests.support.github_runner import Job

TWO = {"a": {"devices": "gpu"}, "b": {"devices": "gpu"}}


def job(name="build", **more):
    return Job([], name=name, **more)


def refusal(status, exception):
    return web.json_response({"typeName": exception}, status=status)


async def offered(github, capacities):
    """Waits until the sets' latest polls have these capacities, and returns the first set."""
    await eventually(
        lambda: capacities.items() <= {n: s.capacity for n, s in github.sets.items()}.items()
    )
    return github.sets[next(iter(capacities))]


async def heard(scale_set):
    await eventually(lambda: not (scale_set.items or scale_set.messages))


async def running(github, fleet, label="gpu-ci", **about):
    """A job that a runner has taken, and the runner's ticket."""
    github.submit(job(**about), label)
    ticket = await fleet.lease()
    return github.take(await fleet.register(ticket)), ticket


def metric(name, /, **labels):
    return REGISTRY.get_sample_value(f"fleet_{name}", labels)


async def test_a_job_from_the_queue_to_its_result(github, new_fleet, database):
    fleet = await new_fleet(database=database)
    scale_set = await offered(github, {"gpu-ci": 1})
    assert scale_set.labels == ["gpu-ci", "self-hosted", "Linux", "X64"]
    counted = {"repository": "acme/iree", "workflow": "ci.yml", "name": "whole"}
    counted |= {"profile": "gpu-ci", "result": "succeeded"}
    before = metric("github_jobs_total", **counted) or 0

    whole = github.submit(job("whole"), "linux", "gpu-ci")
    ticket = await fleet.lease()
    assert not github.runs.runners
    assert github.take(await fleet.register(ticket)) is whole
    await fleet.job(ticket, repository="acme/iree", workflow="ci.yml", name="whole")
    await fleet.tell(ticket, repository="acme/iree", workflow="CI")

    await fleet.finish(ticket)
    await eventually(lambda: github.count("remove_runner"))  # and GitHub still counts the job
    github.complete(whole)
    github.tell(scale_set, "JobCompleted", whole, result="succeeded")
    await heard(scale_set)
    [shown] = await fleet.jobs()
    assert (shown["workflow"], shown["name"], shown["state"]) == ("CI", "whole", "succeeded")
    assert metric("github_jobs_total", **counted) == before + 1
    assert scale_set.capacity == max(scale_set.capacities) == 1


async def test_sets_are_adopted_and_kept_and_follow_a_reload(github, new_fleet):
    old = github.add_set("a", "a", group=4)
    fleet = await new_fleet(TWO | {"own": {"allow": ["user:ann"]}}, runner_group="GPU hosts")
    assert await offered(github, {"a": 1, "b": 1}) is old
    assert {name: s.group for name, s in github.sets.items()} == {"a": 4, "b": 4}
    await fleet.disconnect()
    assert not any(s.session for s in github.sets.values())

    fleet.connect()
    await eventually(lambda: all(s.session for s in github.sets.values()))
    fleet.hub.planner.profiles = {"c": Profile(devices=["gpu"], github_labels=["C", "ARM64"])}
    assert (await offered(github, {"c": 1})).labels == ["c", "ARM64"]
    assert [name for name, s in github.sets.items() if s.session] == ["c"]
    assert github.count("create_set") == 2


async def test_one_card_is_offered_to_both_sets_and_then_to_one(github, new_fleet):
    fleet = await new_fleet(TWO)
    await offered(github, {"a": 1, "b": 1})
    first, ticket = await running(github, fleet, "a")
    await offered(github, {"a": 1, "b": 0})
    assert 0 not in github.sets["a"].capacities[github.sets["a"].capacities.index(1) :]

    # Assignments that crossed the withdrawal wait here, and the oldest goes first.
    github.assign(job("newer"), github.sets["a"])
    await fleet.job("2.1", state="queued")
    github.assign(job("older"), github.sets["b"], at=time.time() - 60)
    await fleet.job("3.1", state="queued")
    github.complete(first)
    await fleet.finish(ticket)
    assert github.take(await fleet.register(await fleet.lease())).name == "older"
    await offered(github, {"a": 0, "b": 1})
    assert len(github.runs.runners) == 2


async def test_what_is_quarantined_drained_or_halted_is_not_offered(github, new_fleet):
    fleet = await new_fleet(cards=2)
    await offered(github, {"gpu-ci": 2})
    fleet.machine.quarantined.add("h100-1")
    await fleet.report()
    await offered(github, {"gpu-ci": 1})
    failing, ticket = await running(github, fleet)
    for reason, capacity in (("repairs", 0), (None, 1)):
        await fleet.hub.db.write(hosts.drain, "h", reason)
        await offered(github, {"gpu-ci": capacity})
    fleet.machine.phases[ticket] = Phase.HALTED
    await fleet.report()
    await offered(github, {"gpu-ci": 0})
    fleet.machine.quarantined.clear()
    await fleet.report()
    await offered(github, {"gpu-ci": 2})  # GitHub counts the halted job, for as long as it is open
    github.complete(failing, "failed")
    await offered(github, {"gpu-ci": 1})


async def test_only_jobs_that_can_start_are_acquired(github, new_fleet):
    github.must_acquire = True
    scale_set = github.add_set("gpu-ci", "gpu-ci")
    scale_set.available[7] = job("from before the start")
    fleet = await new_fleet()
    for name in ("second", "third"):
        github.submit(job(name), "gpu-ci")
    for name, left in (("from before the start", 2), ("second", 1), ("third", 0)):
        taken = github.take(await fleet.register(ticket := await fleet.lease()))
        await heard(scale_set)
        assert (taken.name, len(scale_set.available)) == (name, left)
        github.complete(taken)
        await fleet.finish(ticket)
    assert len(await fleet.jobs()) == 3


async def test_a_spare_runner_is_retired_on_the_server_first(github, new_fleet, monkeypatch):
    monkeypatch.setattr(scaling, "GRACE_SECONDS", 0)
    fleet = await new_fleet()
    scale_set = await offered(github, {"gpu-ci": 1})
    jobs = [github.assign(job(), scale_set) for _ in range(2)]
    runner = github.runner(await fleet.register(ticket := await fleet.lease()))
    await fleet.job("2.1", state="queued")
    github.cancel(jobs[0])
    await fleet.job("2.1", state="cancelled", reason=scaling.UNNEEDED)
    assert not runner.removed

    github.faults["remove_runner"].append(web.Response(status=500))
    github.cancel(jobs[1])
    assert [*await fleet.orders("cancel")] == [ticket]
    assert runner.removed
    await fleet.register(ticket, status=409)
    await fleet.finish(ticket, "failed", cause="runner")
    await fleet.job(ticket, state="cancelled", reason=scaling.UNNEEDED)
    ledger = Ledger(Forge("github", fleet.hub))
    assert not await fleet.hub.db.write(ledger.seen)


async def test_a_runner_that_turns_out_to_be_busy_is_left_alone(github, new_fleet):
    fleet = await new_fleet()
    github.faults["remove_runner"] += [refusal(400, "JobStillRunningException") for _ in range(9)]
    github.submit(job(), "gpu-ci")
    name = await fleet.register(ticket := await fleet.lease())
    fleet.lose_patience()
    await eventually(lambda: github.count("remove_runner"))
    github.take(name)
    await fleet.job(ticket, name="build")
    assert "no further runner" in await fleet.register(ticket, status=409)
    await fleet.finish(ticket, "failed", cause="host_lost", reason="gone")
    await fleet.job(ticket, state="failed", cause="host_lost", attempt=1)


async def test_a_runner_whose_job_never_reached_it_is_retired(github, new_fleet):
    fleet = await new_fleet()
    missed, ticket = await running(github, fleet)
    github.complete(missed, "canceled")
    await heard(github.sets["gpu-ci"])
    fleet.lose_patience()
    assert (await fleet.orders("cancel"))[ticket]["reason"] == scaling.MISSED


async def test_a_count_that_is_too_high_keeps_no_card_and_no_job_out(
    github, new_fleet, monkeypatch
):
    monkeypatch.setattr(scaling, "FIRST_PAUSE_SECONDS", 600)
    github.add_set("gpu-ci", "gpu-ci").miscount = 1
    fleet = await new_fleet()
    await fleet.register(ticket := await fleet.lease())
    fleet.lose_patience()
    assert (await fleet.orders("cancel"))[ticket]["reason"] == scaling.UNUSED
    await fleet.finish(ticket, "cancelled", cause="cancelled")
    await offered(github, {"gpu-ci": 2})
    assert len(await fleet.jobs()) == 1
    github.submit(job(), "gpu-ci")
    await fleet.lease()


async def test_a_count_that_is_too_low_is_reported(github, new_fleet):
    await new_fleet()
    scale_set = await offered(github, {"gpu-ci": 1})
    before, scale_set.miscount = metric("github_mismatches_total", profile="gpu-ci"), -1
    github.assign(job(), scale_set)
    await heard(scale_set)
    assert metric("github_mismatches_total", profile="gpu-ci") == before + 1


async def test_a_runner_that_fails_is_replaced_after_a_pause(github, new_fleet, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST_PAUSE_SECONDS", 0.5)
    fleet = await new_fleet()
    github.submit(job(), "gpu-ci")
    runner = github.runner(await fleet.register(ticket := await fleet.lease()))
    await fleet.finish(ticket, "failed", cause="runner")
    assert github.take(await fleet.register(await fleet.lease())).name == "build"
    first, second = await fleet.jobs()
    assert second["queued_at"] >= first["finished_at"] + 0.5
    assert runner.removed


@pytest.mark.parametrize("github_first", [True, False])
async def test_githubs_result_stands_against_a_forged_one(github, new_fleet, github_first):
    fleet = await new_fleet()
    taken, ticket = await running(github, fleet)
    if github_first:
        github.complete(taken, "failed")
        await heard(github.sets["gpu-ci"])
    await fleet.finish(ticket, "succeeded")
    if not github_first:
        github.complete(taken, "failed")
    await fleet.job(ticket, state="failed", cause="step")
    assert (await fleet.api.call(await fleet.api.token("user"), "GET", "/jobs/1"))[
        "state"
    ] == "failed"


async def test_a_job_that_has_started_is_never_repeated(github, new_fleet):
    fleet = await new_fleet({"gpu-ci": {"devices": "gpu", "reruns": 3}})
    _, ticket = await running(github, fleet)
    await heard(github.sets["gpu-ci"])
    await fleet.finish(ticket, "failed", cause="device_fault")
    await eventually(lambda: github.count("remove_runner"))
    assert [(j["state"], j["attempt"]) for j in await fleet.jobs()] == [("failed", 1)]


async def test_a_job_of_another_repository_is_refused_or_else_stopped(github, new_fleet):
    fleet = await new_fleet({"gpu-ci": {"devices": "gpu", "allow": ["repo:acme/iree"]}}, cards=2)
    _, refused = await running(github, fleet, repository="acme/other")
    await fleet.job(refused, repository="acme/other")
    answer = await fleet.tell(refused, status=403, repository="acme/iree")
    assert "is not for acme/other" in answer["error"]

    github.submit(job(repository="acme/third"), "gpu-ci")
    name = await fleet.register(admitted := await fleet.lease())
    await fleet.tell(admitted, repository="acme/iree")
    github.take(name)
    cancels = await fleet.orders("cancel")
    assert cancels.keys() == {admitted}
    assert "is not for acme/third" in cancels[admitted]["reason"]


async def test_a_config_is_never_handed_out_twice(github, new_fleet):
    fleet = await new_fleet()
    github.submit(job(), "gpu-ci")
    ticket = await fleet.lease()
    github.faults["register"] += [None, refusal(409, "AgentExistsException")]
    assert "HTTP 502" in await fleet.register(ticket, status=503)
    assert "HTTP 409" in await fleet.register(ticket, status=503)
    await fleet.register(ticket)
    last = await fleet.register(ticket)
    assert [(r.name == last, r.removed) for r in github.runs.runners.values()] == [
        (False, True),
        (False, True),
        (True, False),
    ]


async def test_a_lease_is_given_back_if_github_registers_no_runner(github, new_fleet):
    fleet = await new_fleet()
    github.submit(job(), "gpu-ci")
    ticket = await fleet.lease()
    for operation in ("register", "find_runner"):
        github.faults[operation] += [web.Response(status=503) for _ in range(9)]
    await fleet.register(ticket, status=503)
    fleet.lose_patience()
    assert [*await fleet.orders("cancel")] == [ticket]


async def test_expired_tokens_are_renewed_within_the_session(github, new_fleet):
    fleet = await new_fleet()
    session = (scale_set := await offered(github, {"gpu-ci": 1})).session
    github.expire_tokens()
    await running(github, fleet)
    assert github.count("admin_token") == 2
    assert scale_set.session == session


async def test_odd_replies_leave_the_session_as_it_is(github, new_fleet):
    scale_set = github.add_set("gpu-ci", "gpu-ci")
    github.faults["poll"] += [web.Response(text=text) for text in ("", "<html>", "{}", "[1]")]
    github.faults["poll"] += [web.Response(status=status) for status in (202, 500)]
    github.faults["acknowledge"].append(None)
    known = {"messageType": "RunnerScaleSetJobMessages"}
    items = [5, {"messageType": "JobPaused"}, {"messageType": "JobStarted", "runnerName": "x"}]
    scale_set.messages += [
        {"messageId": 1, "messageType": "Other", "body": "?"},
        {"messageId": 2, "body": None, "statistics": None} | known,
        {"messageId": 3, "body": "[{"} | known,
        {"messageId": 4, "body": json.dumps(items)} | known,
    ]
    await running(github, await new_fleet())
    assert github.count("open_session") == 1


async def test_retry_after_holds_back_every_set(github, new_fleet):
    github.faults["find_set"].append(web.Response(status=429, headers={"Retry-After": "1"}))
    await new_fleet(TWO)
    await offered(github, {"a": 1, "b": 1})
    limited = next(at for name, at in github.calls if name == "find_set")
    assert min(at for name, at in github.calls if name == "open_session") >= limited + 1


async def test_our_own_orphan_is_closed_and_anothers_session_is_waited_for(github, new_fleet):
    scale_set = github.add_set("gpu-ci", "gpu-ci")
    scale_set.session = "another fleet's"
    fleet = await new_fleet()
    await eventually(lambda: github.count("open_session") > 2)
    assert not github.count("close_session")
    scale_set.session = None
    await offered(github, {"gpu-ci": 1})

    github.faults["close_session"].append(web.Response(status=500))
    await fleet.disconnect()
    assert (orphan := scale_set.session)
    fleet.connect()
    await running(github, fleet)
    assert scale_set.session != orphan


async def test_a_set_that_vanishes_is_made_again(github, new_fleet):
    github.faults["open_session"].append(
        web.json_response({"sessionId": "s", "messageQueueUrl": ""})
    )
    fleet = await new_fleet()
    github.submit(job(), "gpu-ci")
    await fleet.register(ticket := await fleet.lease())
    await heard(github.sets["gpu-ci"])
    old = github.sets.pop("gpu-ci")
    assert (await fleet.orders("cancel"))[ticket]["reason"] == scaling.ORPHANED
    await fleet.finish(ticket, "cancelled", cause="cancelled")
    taken, _ = await running(github, fleet, name="after")
    assert (taken.name, taken.runner.pool is old) == ("after", False)


@pytest.mark.postgres
async def test_one_hub_listens_and_any_registers(github, new_fleet, postgres, monkeypatch):
    identities = iter(("first", "second"))
    monkeypatch.setattr("agent.forges.forge.hub_identity", lambda _: next(identities))
    leader = await new_fleet(database=(url := postgres.new_database()))
    await offered(github, {"gpu-ci": 1})
    other = await new_fleet(database=url)
    taken, ticket = await running(github, other)
    assert github.count("open_session") == 1
    await leader.disconnect()
    await other.finish(ticket)
    github.complete(taken, "canceled")
    await other.job(ticket, name="build", state="cancelled")
    assert (github.count("open_session"), len(await other.jobs())) == (2, 1)
