"""Starting, finding and asking the daemon, and what is said when something is missing."""

import json
import re
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import HOLD, one_job, until


def test_status_has_the_promised_fields(agent):
    status = agent.json("status")
    assert (status["host"]["name"], status["host"]["state"]) == ("test-host", "ready")
    device = status["devices"][0]
    assert {"id", "model", "memory_bytes", "pci", "numa", "nodes", "job", "reason"} < device.keys()
    assert (device["vendor"], device["arch"], device["state"]) == ("amd", "gfx1100", "free")


def test_metrics_and_logs_tell_of_a_job(agent):
    job = agent.background(f"echo up; {HOLD}", "--runs-on", "gpu")
    agent.wait_for_line(job, "up")

    def total(name, **labels):
        families = text_string_to_metric_families(agent.http("/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    before = total("fleet_jobs_total", result="succeeded")
    assert total("fleet_device_state", state="leased") == 1
    agent.release(job)
    agent.wait_for(job, "succeeded")
    assert total("fleet_device_state", state="free") == 2
    assert total("fleet_jobs_total", result="succeeded") == before + 1
    assert agent.http("/healthz")[0] == 200
    records = map(json.loads, agent.daemon_log().splitlines())
    assert {"job_started", "job_finished"} <= {r["event"] for r in records if r.get("job") == job}


def test_names_stay_text_in_tables(agent):
    agent.run(one_job(["true"], name="a\x1b[2Jb\nc"))
    assert "a\\x1b[2Jb c" in agent("jobs").stdout


@pytest.mark.parametrize("command", ["logs", "cancel"])
@pytest.mark.parametrize("job", ["999.1", "latest", "../x"])
def test_an_unknown_job_is_named(agent, command, job):
    assert job in agent(command, job, status=2).stderr


def test_a_bad_workflow_names_its_line_and_the_near_miss(agent):
    file = agent.workflow("on: push\njobs:\n  a:\n    runs-on: gpu\n    step:\n      - run: x\n")
    assert re.search(r"workflow.yml:5:.*'steps'", agent("run", file, status=2).stderr)


def test_a_second_daemon_on_one_state_folder_is_refused(agent):
    assert "Another agent is using" in agent("serve", status=2).stderr


def test_client_commands_stay_clear_of_the_heavy_libraries(agent):
    for command in (
        ["status"],
        ["jobs"],
        ["exec", "--", "true"],
        ["run", agent.workflow(one_job(["true"]))],
    ):
        imports = agent(*command, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "agent.cli.client" in imports
        assert not re.search(r"\| +(aiohttp|pydantic|docker|asyncio|rich)$", imports, re.MULTILINE)


ASK = """
import os, sys
from agent.cli.client import Client
from agent.protocol.http import RefusedError
client = Client(__import__("pathlib").Path("."))
os.chdir(sys.argv[1]); os.setgid(65534); os.setuid(65534)
print(client.call("GET", "/status")["host"]["name"])
for method, path in [("GET", "/jobs"), ("POST", "/runs"), ("PUT", "/hosts/test-host")]:
    try:
        client.call(method, path, {})
    except RefusedError as error:
        print(error.status)
print([name for name in ("hub.db", "hub.key", "jobs", "blobs") if os.access(name, os.R_OK)])
"""


def test_other_users_may_only_read_status(agent):
    out = subprocess.check_output([sys.executable, "-c", ASK, agent.state], text=True)
    assert out.splitlines() == ["test-host", "403", "403", "403", "[]"]


def test_without_a_daemon_a_run_brings_its_own_and_its_history_can_be_read(new_agent, engine):
    agent = new_agent()
    assert "agent serve" in agent("status", status=3).stderr
    assert "hello" in agent.run(one_job(["echo hello"])).splitlines()
    agent("status", status=3)
    assert not agent.leftovers(engine)
    assert "hello" in agent.log(agent.json("jobs")[0]["id"]).splitlines()


def test_a_standalone_daemon_stays_for_other_commands_jobs(new_agent):
    agent = new_agent()
    first = agent.spawn("exec", "--", "sh", "-c", f"echo up; {HOLD}")
    assert "up\n" in iter(first.stdout.readline, "")
    second = agent.background(HOLD)
    agent.release("1.1")
    assert first.wait() == 0
    agent.release(second)
    until(lambda: agent("status", status=None).returncode == 3, "the daemon to exit")
    assert agent.job(second)["state"] == "succeeded"


@pytest.mark.parametrize("command", [["serve"], ["exec", "--", "true"]])
def test_a_missing_engine_says_what_to_do(new_agent, tmp_path, command):
    done = new_agent()(*command, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}, status=3)
    assert "Install and start Docker" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [["serve"], ["status"], ["exec", "--", "true"]])
def test_a_bad_setting_names_its_line_and_the_near_miss(new_agent, command):
    agent = new_agent()
    agent.config.write_text(f'state_dir = "{agent.state}"\n\n[host]\nmax_job = 3\n')
    assert re.search(r"config.toml:4: .*'max_jobs'", agent(*command, status=2).stderr)


def test_a_dry_run_needs_no_engine(new_agent, tmp_path):
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    out = new_agent().run(one_job(["true"], container="some/image"), "--dry-run", env=no_engine)
    assert "some/image" in out
