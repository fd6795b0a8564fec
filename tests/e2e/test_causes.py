"""Why a job ended, and what it used."""

from tests.support.fleet import DEBIAN, HOLD, one_job

SETTINGS = {
    "jobs": {"no_output_minutes": 0.04},
    "profiles": {"small": {"memory": "48MiB", "image": DEBIAN}},
}
GREEDY = "python3 -c 'b\"x\" * (200 << 20)'"


def test_a_step_that_the_kernel_kills_is_out_of_memory(agent):
    job = agent.results(one_job([GREEDY], runs_on="small"))["test"]
    assert job["cause"] == "out_of_memory"
    assert "peak RAM 48 MiB" in job["log"]


def test_an_earlier_steps_kill_is_not_blamed_for_a_later_failure(agent):
    steps = [f"{GREEDY} || true", "exit 137"]
    assert agent.results(one_job(steps, runs_on="small"))["test"]["cause"] == "step"


def test_a_silent_job_is_stopped_and_a_talking_or_halted_one_is_not(agent):
    talking = agent.background("until [ -e /__w/go ]; do echo .; sleep 0.2; done")
    halted = agent.background("true", "--halt", "start")
    agent.wait_for(halted, "halted")
    silent = agent.background(HOLD)
    assert agent.wait_for(silent, "failed")["cause"] == "no_output"
    assert [agent.job(job)["state"] for job in (talking, halted)] == ["running", "halted"]


def test_a_missing_image_says_what_to_do_and_is_not_tried_again_on_the_same_host(agent):
    job = agent.results(one_job(["true"], container="absent:1"), "--reruns", "3")["test"]
    assert (job["cause"], job["attempt"]) == ("image_pull", 1)
    assert "docker pull absent:1" in job["reason"]
