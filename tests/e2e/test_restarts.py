"""A job outlives its daemon, and a dead worker leaves nothing behind."""

import os
import signal

import pytest

from agent.worker.cleanup import job_labels
from tests.support.fleet import BUSYBOX, HOLD, one_job, until
from tests.support.hosts import amd_host


@pytest.fixture
def agent(new_agent):
    agent = new_agent(containers={"network": "bridge"})
    amd_host(agent.root)
    return agent.start()


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "stopped"])
def test_a_job_goes_on_and_its_log_has_each_line_once(agent, kill):
    count = (
        "i=0; until [ -e /__w/go ]; do i=$((i+1)); echo line $i; sleep 0.002; done; echo total $i"
    )
    client = agent.spawn("run", agent.workflow(one_job([count], runs_on="gpu-x2")))
    out = [client.stdout.readline() for _ in range(20)]
    queued = agent.background("true", "--runs-on", "gpu")
    for _ in range(2):
        agent.stop(kill)
        agent.start()
    assert [device["job"] for device in agent.json("status")["devices"]] == ["1.1", "1.1"]
    assert agent.job(queued)["state"] == "queued"
    agent.release("1.1")

    out = "".join([*out, client.stdout.read()])
    assert client.wait() == 0
    for log in (out, agent.log("1.1")):
        *counted, total = (x for x in log.splitlines() if x.startswith(("line ", "total ")))
        assert counted == [f"line {i + 1}" for i in range(int(total.split()[1]))]
    agent.wait_for(queued, "succeeded")


def test_a_job_that_ends_while_the_daemon_is_down_is_reported_later(agent, engine):
    job = agent.background(f"echo up; {HOLD}; echo down; exit 4")
    agent.wait_for_line(job, "up")
    agent.stop(kill=True)
    agent.release(job)
    until(lambda: list(agent.state.glob("jobs/*/result.json")), "the result")
    assert not agent.containers(engine)
    assert "exit status 4" in agent.start().wait_for(job, "failed")["reason"]
    assert "down" in agent.log(job).splitlines()


def test_a_dead_worker_ends_its_job_and_frees_its_devices(agent, engine):
    job = agent.background(f"echo up; {HOLD}", "--runs-on", "gpu-x2")
    agent.wait_for_line(job, "up")
    os.kill(agent.worker(job), signal.SIGKILL)
    assert agent.wait_for(job, "failed")["reason"].startswith("its worker process died")
    until(lambda: not agent.leftovers(engine), "the clean-up")
    agent("exec", "--runs-on", "gpu-x2", "--", "true")


def test_orphans_are_removed_at_the_start_and_strangers_are_not(agent, engine, tmp_path):
    agent.stop()
    engine.containers.create(BUSYBOX, labels=job_labels(agent.state, "9.1-1"))
    stranger = engine.containers.create(BUSYBOX, labels=job_labels(tmp_path, "9.1-1"))
    agent.start()
    assert not agent.leftovers(engine)
    stranger.remove()  # which would raise if it were gone
