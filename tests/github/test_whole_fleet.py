"""Whole jobs on the real runner, while sets compete and the hub and the daemon restart."""

import json
from contextlib import closing

import pytest

from tests.github.conftest import github_agent, record_of
from tests.support.fleet import HOLD, Agent, free_port, until
from tests.support.github_runner import Job

pytestmark = pytest.mark.github


def held(name):
    """It fails without its card, and goes on once it is released."""
    return Job([f"ls /dev/dri/renderD*; touch /__w/began; {HOLD}; echo {name} went on"], name=name)


def wait_until_held(agent):
    until(lambda: list(agent.state.glob("jobs/*/mounts/work/began")), "a step to begin", 120)


def test_two_profiles_take_turns_on_one_card(new_agent, github, engine):
    card = {"devices": "amd-gfx1100-x1"}
    agent = new_agent(profiles={"iree-w7900": card, "jax-w7900": card}).start()

    def offers():
        return [
            s.capacity
            for name, s in sorted(github.sets.items())
            if name in agent.settings["profiles"]
        ]

    until(lambda: offers() == [1, 1], "the card to be offered to both")
    first = github.submit(held("first"), "Linux", "X64", "iree-w7900")
    until(lambda: offers() == [1, 0], "the card to be withdrawn from the other")
    # As if this assignment had crossed the withdrawal.
    second = Job(["ls /dev/dri/renderD*", "exit 3"], name="second", repository="acme/jax")
    github.assign(second, github.sets["jax-w7900"])
    wait_until_held(agent)
    running, waiting = agent.json("status")["jobs"]
    assert (running["repository"], running["workflow"]) == ("acme/iree", "CI")
    assert (waiting["name"], waiting["reason"]) == (
        "jax-w7900",
        "waiting for 1 device: 0 of 1 free",
    )
    assert [runner.job for runner in github.runs.runners.values() if not runner.removed] == [first]

    agent.release(running["id"])
    ended, failed = record_of(agent, first), record_of(agent, second)
    assert (ended["state"], failed["state"], failed["cause"]) == ("succeeded", "failed", "step")
    assert (first.conclusion, second.conclusion) == ("succeeded", "failed")
    assert "renderD" in second.log
    assert "acme/jax: CI / second" in agent("jobs").stdout
    counted = 'name="second",profile="jax-w7900",repository="acme/jax",result="failed"'
    until(lambda: counted in agent.http("/metrics")[1], "the result in the metrics")
    until(lambda: offers() == [1, 1], "the card to be offered to both again")
    assert (len(agent.json("jobs")), agent.leftovers(engine)) == (2, [])


def test_a_job_outlives_its_hub_and_its_daemon(github, engine, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    hub = Agent(
        tmp_path / "hub",
        hub={"listen": address},
        github=github.settings(tmp_path),
        profiles={"lasting": {"devices": "gpu", "reruns": 2}},
    )
    host = github_agent(tmp_path / "host", github)
    with closing(hub), closing(host):
        hub.start("hub")
        (token := tmp_path / "token").write_text(
            hub.json("token", "create", "test-host", "--role", "host")["token"]
        )
        del host.settings["github"]  # a host has no credential of GitHub's
        host.configure(hub={"url": f"http://{address}", "token_file": str(token)})
        host.start()
        job = github.submit(held("lasting job"), "lasting")
        wait_until_held(host)
        id, scale_set = record_of(hub, job, "running")["id"], github.sets["lasting"]
        session = scale_set.session

        hub.stop(kill=True)
        host.stop(kill=True)
        hub.start("hub")
        host.start()
        until(lambda: scale_set.session not in (None, session), "a new session")
        host.release(id)
        ended = record_of(hub, job)
        assert (ended["state"], ended["attempt"], job.conclusion) == ("succeeded", 1, "succeeded")
        assert "lasting job went on" in job.log
        assert github.sets["lasting"] is scale_set
        assert [r.job for r in github.runs.runners.values() if r.pool is scale_set] == [job]
        until(lambda: not host.leftovers(engine), "the clean-up")
        assert [row["id"] for row in hub.json("jobs")] == [id]

        said = [
            f
            for f in json.loads(hub("doctor", "--json", status=None).stdout)["findings"]
            if f["check"] == "github"
        ]
        assert [finding["level"] for finding in said] == ["ok", "ok"]
