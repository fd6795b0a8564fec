"""The command in odd surroundings: its streams, its folder, and text that is not UTF-8."""

import os
import subprocess

import pytest

from tests.support.fleet import HOLD, one_job

LATIN_1 = os.fsdecode(b"caf\xe9")


def test_closed_streams_are_no_obstacle(agent):
    agent("exec", "--", "sh", "-c", "echo hi; exit 7", preexec_fn=lambda: os.close(1), status=7)
    assert agent("exec", "--", "echo", "hi", preexec_fn=lambda: os.close(2)).stdout == "hi\n"


def test_output_to_a_full_disk_cancels_the_command(agent):
    with open("/dev/full", "w") as full:
        streams = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        done = agent("exec", "--", "sh", "-c", f"echo hi; {HOLD}", status=1, **streams)
    assert done.stderr.endswith("Cannot write: No space left on device. Free some space.\n")
    agent.wait_for(agent.json("jobs")[-1]["id"], "cancelled")


def test_a_folder_and_a_terminal_need_not_be_utf_8(agent):
    (folder := agent.project / LATIN_1).mkdir()
    (folder / "file").write_text("checked out\n")
    workflow = one_job([{"uses": "actions/checkout@v4"}, "cat file"], name="日本")
    out = agent.run(workflow, cwd=folder, env={"PYTHONIOENCODING": "latin-1"})
    assert "checked out\n" in out
    assert r"\u65e5\u672c" in out


def test_an_argument_that_is_not_utf_8_is_named_and_not_shown(agent):
    file = agent.workflow(one_job(["true"]))
    error = agent("run", file, "--secret", f"KEY={LATIN_1}", status=2).stderr
    assert "'secrets' is not UTF-8" in error
    assert "caf" not in error


def test_a_removed_folder_is_named(agent):
    done = agent("exec", "--", "true", preexec_fn=agent.project.rmdir, status=2)
    assert "current folder has been removed" in done.stderr


def test_the_log_of_a_job_that_never_ran_says_why(agent):
    job = agent.background("true", "--runs-on", "tpu")
    assert f"Job {job} failed: no host can run it" in agent("logs", job).stderr
    assert "it is empty" in agent("logs", "", status=2).stderr


@pytest.mark.parametrize("env", [{}, {"NEEDS-EXEC": "1"}], ids=["launched", "executed"])
def test_a_step_that_cannot_start_says_what_is_missing(agent, env):
    step = {"run": "pass", "env": env, "continue-on-error": True}
    out = agent.run(one_job([step | {"shell": "python"}, step | {"working-directory": "absent"}]))
    lines = out.splitlines()
    program, folder = (lines[n + 1] for n, line in enumerate(lines) if line == "▶ Run pass")
    assert "python" in program
    assert "PATH" in program
    assert "/__w/project/project/absent" in folder
    assert not any(word in program + folder for word in ("setsid", "OCI", "sh:"))
    assert "exit status 127" in out
