"""Cancel, timeouts and Ctrl-C, and what is left afterwards."""

import re
import signal

import pytest

from agent.cli.client import Client
from agent.cli.submit import Submission
from agent.git.facts import describe
from tests.support.fleet import BUSYBOX, DEBIAN, HOLD, one_job, until

SETTINGS = {"containers": {"network": "bridge"}}
STUBBORN = """
    trap 'echo got INT' INT; trap 'echo got TERM' TERM
    echo up
    while :; do sleep 0.05 || :; done
"""


@pytest.fixture(autouse=True)
def nothing_is_left(agent, engine):
    yield
    until(lambda: not agent.leftovers(engine), "the clean-up")
    assert {device["state"] for device in agent.json("status")["devices"]} == {"free"}


def printed(log, *wanted):
    return [line for line in log.splitlines() if line in wanted]


@pytest.mark.parametrize("env", [{}, {"NEEDS-EXEC": "1"}], ids=["launched", "executed"])
@pytest.mark.parametrize("image", [BUSYBOX, DEBIAN])
def test_cancel_sends_int_then_term_then_kill(agent, image, env):
    steps = [
        "setsid sh -c \"trap 'echo daemon got TERM; exit' TERM; while :; do sleep 0.05; done\" &",
        {"run": STUBBORN, "env": env},
        "echo next",
        {"run": "echo cleaning", "if": "cancelled()"},
    ]
    job = agent.submit(one_job(steps, runs_on="gpu", container=image)) + ".1"
    agent.wait_for_line(job, "up")
    agent("cancel", job)
    assert agent.wait_for(job)["state"] == "cancelled"
    expected = ["got INT", "got TERM", "cleaning", "daemon got TERM"]
    assert printed(agent.log(job), "next", *expected) == expected


def test_a_second_cancel_stops_the_steps_that_run_after_the_first(agent):
    steps = [f"echo up; {HOLD}", {"run": f"echo cleaning; {HOLD}", "if": "always()"}]
    job = agent.submit(one_job([*steps, {"run": "echo last", "if": "always()"}])) + ".1"
    for line in ("up", "cleaning"):
        agent.wait_for_line(job, line)
        agent("cancel", job)
    assert agent.wait_for(job)["state"] == "cancelled"
    assert not printed(agent.log(job), "last")


def test_a_queued_job_is_cancelled_without_running(agent):
    holder = agent.background(HOLD, "--runs-on", "gpu-x2")
    queued = agent.background("echo ran", "--runs-on", "gpu")
    assert "cancelled" in agent("cancel", queued).stdout
    agent.release(holder)
    agent.wait_for(holder, "succeeded")
    assert (agent.job(queued)["state"], agent.log(queued)) == ("cancelled", "")


def test_a_steps_timeout_stops_its_processes_and_no_others(agent):
    steps = [
        "sleep 1001 &",
        {"run": "sleep 1002 & sleep 1003", "timeout-minutes": 0.005},
        {"run": "ps -o args", "if": "failure()"},
    ]
    out = agent.run(one_job(steps), status=1)
    assert printed(out, "sleep 1001", "sleep 1002", "sleep 1003") == ["sleep 1001"]
    assert agent.json("jobs")[-1]["cause"] == "timeout"


def test_a_jobs_timeout_fails_it_despite_continue_on_error(agent):
    workflow = one_job([{"run": HOLD, "continue-on-error": True}], timeout_minutes=0.02)
    assert "the job timed out after 0.02 minutes" in agent.run(workflow, status=1)
    assert agent.json("jobs")[-1]["state"] == "failed"


def test_ctrl_c_cancels_the_run(agent):
    client = agent.spawn("run", agent.workflow(one_job([STUBBORN])))
    assert "up\n" in iter(client.stdout.readline, "")
    client.send_signal(signal.SIGINT)
    assert "got INT" in (out := client.stdout.read())
    assert re.search(r"\nRun \d+ cancelled by \S+\.\n$", out)
    assert client.wait() == 1
    assert agent.json("jobs")[-1]["state"] == "cancelled"


def test_ctrl_c_before_the_hub_has_answered_leaves_no_job_behind(agent):
    class Interrupted(Client):
        def call(self, method, path, body=None):
            answer = super().call(method, path, body)
            if path == "/runs":
                signal.raise_signal(signal.SIGINT)
            return answer

    request = {"command": {"argv": ["sh", "-c", HOLD], "labels": ["gpu"]}}
    with pytest.raises(KeyboardInterrupt), Submission(Interrupted(agent.state)) as submission:
        submission.send(request, describe(agent.project))
    agent.wait_for(agent.json("jobs")[-1]["id"], "cancelled")


def test_a_reader_that_leaves_cancels_the_command(agent):
    client = agent.spawn("exec", "--", "sh", "-c", "while :; do echo y; sleep 0.01; done")
    assert "y\n" in iter(client.stdout.readline, "")
    client.stdout.close()
    client.wait()
    agent.wait_for(agent.json("jobs")[-1]["id"], "cancelled")


def test_volumes_and_awkward_files_are_removed(agent):
    script = "mkdir -p $(seq -s/ 300) locked; touch locked/file; chmod 0 locked; ln -s / root"
    container = {"image": BUSYBOX, "volumes": ["named:/named", "/anonymous"]}
    agent.run(one_job([f"{script}; touch /named/a /anonymous/b"], container=container))


def test_a_killed_container_ends_its_job_with_a_reason(agent, engine):
    job = agent.background(f"echo up; {HOLD}", "--runs-on", "gpu")
    agent.wait_for_line(job, "up")
    agent.containers(engine)[0].kill()
    assert agent.wait_for(job, "failed")["cause"] == "host_lost"
