"""`concurrency` across runs: who waits, who is superseded, and who is cancelled in progress."""

import pytest

from tests.support.fleet import HOLD, one_job

LEVELS = ["run", "job", "call", "called workflow"]


def submit(agent, level, concurrency, *arguments):
    """A run whose one job holds a card until it is released."""
    workflow = one_job([f"echo up; {HOLD}"], runs_on="gpu")
    if level in ("run", "called workflow"):
        workflow["concurrency"] = concurrency
    elif level == "job":
        workflow["jobs"]["test"]["concurrency"] = concurrency
    if level in ("call", "called workflow"):
        called = agent.workflow(workflow | {"on": "workflow_call"}, ".github/workflows/called.yml")
        call = {"uses": f"./{called}"} | ({"concurrency": concurrency} if level == "call" else {})
        workflow = {"on": "push", "jobs": {"call": call}}
    return agent.submit(workflow, *arguments)


def running(agent, run):
    job = agent.wait_for(run, "running")["id"]
    agent.wait_for_line(job, "up")
    return job


def leases(agent):
    return [device["job"] for device in agent.json("status")["devices"] if device["job"]]


@pytest.mark.parametrize("level", LEVELS)
def test_one_runs_and_only_the_newest_waits(agent, level):
    first = running(agent, submit(agent, level, "bench"))
    second, third = (submit(agent, level, group) for group in ("bench", "BENCH"))

    superseded, waiting = agent.job(second), agent.job(third)
    assert (superseded["state"], superseded["started_at"]) == ("cancelled", None)
    assert f"superseded by run {third}" in superseded["reason"]
    assert waiting["state"] == "blocked"
    assert waiting["reason"] == "waiting for the concurrency group 'bench'"
    assert leases(agent) == [first]

    agent.release(first)
    agent.release(running(agent, third))
    assert agent.wait_for(third, "succeeded")["started_at"] >= agent.job(first)["finished_at"]


@pytest.mark.parametrize("level", LEVELS)
def test_cancel_in_progress_stops_the_holder_first(agent, level):
    concurrency = {"group": "bench", "cancel-in-progress": "${{ vars.URGENT == 'yes' }}"}
    first = running(agent, submit(agent, level, concurrency))
    urgent = submit(agent, level, concurrency, "--var", "URGENT=yes")

    agent.release(running(agent, urgent))
    stopped = agent.wait_for(first, "cancelled")
    assert f"superseded by run {urgent}" in stopped["reason"]
    assert agent.wait_for(urgent, "succeeded")["started_at"] >= stopped["finished_at"]


def test_whoever_follows_a_superseded_run_is_told_why(agent):
    workflow = one_job([f"echo up; {HOLD}"])
    workflow["concurrency"] = {"group": "${{ github.ref }}", "cancel-in-progress": True}
    client = agent.spawn("run", agent.workflow(workflow))
    assert "up\n" in iter(client.stdout.readline, "")

    newer = agent.submit(workflow)
    assert f"cancelled: superseded by run {newer}" in client.stdout.read().splitlines()[-1]
    assert client.wait() == 1


def test_a_group_is_of_one_repository_and_a_cancel_hands_it_on(agent, tmp_path):
    workflow = one_job([f"echo up; {HOLD}"], concurrency="deploy-${{ vars.TO }}")
    holder = agent.submit(workflow, "--var", "TO=a")
    waiter = agent.submit(workflow, "--var", "TO=a")
    other_group = agent.submit(workflow, "--var", "TO=b")
    other_repository = agent.run(workflow, "--detach", "--var", "TO=a", cwd=tmp_path / "other")
    for run in (holder, other_group, other_repository.strip()):
        agent.wait_for(run, "running")
    assert agent.job(waiter)["state"] == "blocked"

    agent("cancel", holder)
    agent.wait_for(waiter, "running")


def test_a_job_cannot_wait_for_the_group_of_its_own_run(agent):
    workflow = one_job(["true"], concurrency="same") | {"concurrency": "same"}
    assert "would wait forever for the concurrency group 'same'" in agent.run(workflow, status=1)
