"""Halts and shells, through a real pseudo-terminal."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from tests.support.fleet import DEBIAN, HOLD, NONROOT, free_port, one_job, until, write_files
from tests.support.references import prepare_jax
from tests.support.terminal import Terminal

SETTINGS = {"halt": {"max_jobs": 2}, "profiles": {"careful": {"halt": "failure"}}}
CI_CONNECTION = "google-ml-infra/actions/ci_connection@7f5ca0c"


def halted(agent, workflow, *options):
    job = agent.submit(workflow, *options) + ".1"
    agent.wait_for(job, "halted")
    return job


def test_a_failing_step_is_fixed_retried_and_ends_green(agent):
    steps = [
        'mkdir -p sub bin; echo "$PWD/bin" >> "$GITHUB_PATH"; echo A=earlier >> "$GITHUB_ENV"',
        {
            "name": "Test",
            "run": 'cat fix; echo "B is $B"',
            "working-directory": "sub",
            "env": {"OWN": "step", "TOKEN": "${{ secrets.T }}", "WITH-HYPHEN": "kept"},
        },
        {"run": "echo cleaning", "if": "always()"},
    ]
    file = agent.workflow(one_job(steps, runs_on="gpu", container=DEBIAN))
    with Terminal(agent, "run", file, "--halt", "failure", "--secret", "T=swordfish") as terminal:
        terminal.expect("cat: fix: No such file")
        job = terminal.expect(r"Connect within 10m00s: agent attach (\S+)\n")[1]
        terminal.expect(r"\| cat fix")
        terminal.expect("hold secrets: TOKEN")
        terminal.prompt()
        assert (
            terminal.ask('echo "$A $OWN [$TOKEN] $PWD"')
            == "earlier step [] /__w/project/project/sub"
        )
        assert terminal.ask("printenv WITH-HYPHEN") == "kept"
        assert terminal.ask("echo ${PATH%%:*}") == "/__w/project/project/bin"
        assert "renderD" in terminal.ask("ls /dev/dri")
        assert re.search(rf"agent attach {job}` \(\d+m\d+s left\)", agent("status").stdout)
        assert "cleaning" not in agent.log(job)

        terminal.type("agent retry\r")  # with nothing fixed, it halts again
        terminal.expect("cat: fix: No such file")
        terminal.prompt()
        terminal.ask('echo mended > fix; echo B=set-by-hand >> "$GITHUB_ENV"')
        terminal.type("agent retry\r")
        terminal.expect("^mended\nB is set-by-hand\n")
        assert terminal.wait() == 0
        assert terminal.is_restored
    ended = agent.job(job)
    assert (ended["touched"], ended["reason"]) == (True, "passed after root touched it")
    assert [(s["user"], s["purpose"]) for s in agent.json("sessions", job)] == [
        ("root", "shell")
    ] * 2


def test_the_shell_is_a_real_terminal_and_ours_is_restored_however_it_ends(agent):
    job = halted(agent, one_job(["true"], container=DEBIAN), "--halt", "start")
    with Terminal(agent, "attach", job, rows=30, columns=100) as terminal:
        terminal.prompt()
        assert terminal.ask("stty size; echo $TERM") == "30 100\nxterm"
        terminal.resize(40, 120)
        until(lambda: terminal.ask("stty size") == "40 120", "the new size")
        terminal.type("sh -c 'echo sleep$((6 * 7)); exec sleep 1000'\r")
        terminal.expect("sleep42")
        terminal.type("\x03")
        terminal.prompt()
        terminal.ask("tput setaf 1")
        assert b"\x1b[31m" in terminal.raw

        terminal.type("seq 1000 | less\r")
        terminal.expect("^39\n")
        assert not terminal.is_restored
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == 128 + signal.SIGTERM
        assert terminal.is_restored
        assert terminal.raw.rindex(b"\x1b[?1049l") > terminal.raw.rindex(b"\x1b[?1049h")
    until(
        lambda: agent("attach", job, "--", "pgrep", "less", status=None).returncode, "the hang-up"
    )
    assert agent.job(job)["state"] == "halted"


def test_several_people_in_an_image_that_has_only_sh(agent):
    job = halted(agent, one_job(["echo went on"], container=NONROOT), "--halt", "start")
    with Terminal(agent, "attach", job) as first, Terminal(agent, "attach", job) as second:
        first.prompt()
        second.prompt()
        assert first.ask("id -u; echo [$ENV]") == "1234\n[]"
        first.type("exit 3\r")
        assert first.wait() == 3
        assert "did not halt at a failure" in second.ask("agent retry")
        assert second.ask("agent dance >/dev/null || echo refused") == "refused"
        assert re.match(r"The halt now ends in 1h(29|30)m", second.ask("agent extend -m 60"))
        second.type("agent continue\r")
        assert second.wait() == 0
    agent.wait_for(job, "succeeded")
    assert "went on" in agent.log(job).splitlines()


def test_a_script_edits_the_failed_step_and_retries_from_outside(agent):
    write_files(agent.project, {"act/action.yml": json.dumps(COMPOSITE)})
    steps = [
        {"run": "false", "continue-on-error": True},
        {"uses": "actions/checkout@v4"},
        {"uses": "./act"},
    ]
    job = halted(agent, one_job(steps, runs_on="careful"))
    assert "'inner' failed" in agent.job(job)["reason"]
    done = agent("attach", job, "--", "sh", "-c", "cat; echo err >&2; exit 9", input="in", status=9)
    assert (done.stdout, done.stderr) == ("in", "err\n")
    agent("attach", job, "--", "sh", "-c", "sed -i 's/^exit 1/echo edited/' /__steps/*.sh")
    agent("retry", job)
    agent.wait_for(job, "succeeded")
    assert [x for x in agent.log(job).splitlines() if x in ("once", "edited")] == ["once", "edited"]
    assert "has no container" in agent("attach", job, status=2).stderr


COMPOSITE = {
    "runs": {
        "using": "composite",
        "steps": [
            {"run": "echo once", "shell": "sh"},
            {"name": "inner", "run": "exit 1", "shell": "sh"},
        ],
    }
}


def test_continue_leaves_a_failure_failed_and_cancel_ends_a_halt(agent):
    failing, other = (halted(agent, one_job(["false"]), "--halt", "failure") for _ in range(2))
    third = agent.run(one_job(["false"]), "--halt", "failure", status=1)
    assert "Not halting: 2 jobs are halted here" in third
    agent("continue", failing)
    agent.wait_for(failing, "failed")
    with Terminal(agent, "attach", other) as terminal:
        terminal.prompt()
        terminal.type("agent cancel\r")
        terminal.wait()
    assert agent.wait_for(other, "cancelled")["reason"] == "cancelled by root"


def test_a_running_job_can_be_visited_and_then_halted(agent):
    steps = [
        {"run": f"echo up; {HOLD}", "env": {"AT": "first"}},
        {"run": "true", "env": {"AT": "second"}},
    ]
    job = agent.submit(one_job(steps)) + ".1"
    agent.wait_for_line(job, "up")
    assert agent("attach", job, "--", "sh", "-c", "echo $AT").stdout == "first\n"
    assert "is not halted" in agent("continue", job, status=2).stderr
    agent("halt", job)
    assert agent.job(job)["state"] == "running"
    agent.release(job)
    agent.wait_for(job, "halted")
    assert agent("attach", job, "--", "sh", "-c", "echo $AT").stdout == "second\n"


def test_cp_goes_both_ways(agent, tmp_path):
    job = halted(agent, one_job(["true"], container=NONROOT), "--halt", "start")
    write_files(tmp_path, {"tree/a b/run.sh": "#!/bin/sh\necho ran\n", "tree/-x": "dash"})
    (tmp_path / "tree/big").write_bytes(big := os.urandom(20 << 20))
    agent("cp", tmp_path / "tree", f"{job}:")
    agent("cp", tmp_path / "tree/-x", f"{job}:renamed")
    check = "'tree/a b/run.sh'; cat renamed; touch tree/mine"
    assert agent("attach", job, "--", "sh", "-c", check).stdout == "ran\ndash"

    agent("cp", f"{job}:tree", tmp_path / "back")
    agent("cp", f"{job}:renamed", tmp_path / "back")
    assert (tmp_path / "back/big").read_bytes() == big
    assert (tmp_path / "back/renamed").read_text() == "dash"
    assert subprocess.check_output([tmp_path / "back/a b/run.sh"]) == b"ran\n"
    assert "absent" in agent("cp", f"{job}:absent", tmp_path, status=1).stderr
    assert "Make it" in agent("cp", f"{job}:renamed", f"{tmp_path}/new/", status=2).stderr

    (tmp_path / "link").symlink_to("tree/-x")
    agent("cp", tmp_path / "link", f"{job}:")
    agent("attach", job, "--", "sh", "-c", "rm tree/big; ln -s link other")
    agent("cp", f"{job}:other", tmp_path)
    agent("cp", f"{job}:tree/..", tmp_path / "all")
    assert (tmp_path / "other").read_text() == (tmp_path / "all/renamed").read_text() == "dash"


def test_a_command_that_cannot_start_says_so_on_standard_error(agent):
    job = halted(agent, one_job(["true"]), "--halt", "start")
    for program, status in (("absent", 127), ("./absent", 127), ("/dev/null", 126)):
        done = agent("attach", job, "--", program, status=status)
        assert done.stdout == ""
        assert done.stderr.startswith(f'Cannot start the command: "{program}": ')
    lookalike = "OCI runtime exec failed: as a program may say"
    assert agent("attach", job, "--", "echo", lookalike).stdout == f"{lookalike}\n"
    assert agent("attach", job, "--", "cat", preexec_fn=lambda: os.close(0)).stdout == ""


@pytest.mark.parametrize(
    ("image", "server"),
    [(DEBIAN, "python3 -m http.server -b 127.0.0.1 8000"), (NONROOT, "httpd -f -p 127.0.0.1:8000")],
)
def test_a_port_on_the_jobs_loopback_is_forwarded(agent, image, server):
    job = agent.background(f"echo served > page; exec {server}", "--image", image)
    port = free_port()
    agent.wait_for(job, "running")
    client = agent.spawn("attach", job, "--forward", f"{port}:8000", "--", "sleep", "1000")
    assert "Forwarding" in client.stdout.readline()

    def fetched():
        with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rb") as reply:
            link.sendall(b"GET /page HTTP/1.0\r\n\r\n")
            with suppress(ConnectionResetError):  # the server is not up yet
                return reply.read().endswith(b"\r\n\r\nserved\n")
        return False

    until(fetched, "the page")
    assert fetched()


@pytest.mark.parametrize(
    ("label", "steps"),
    [
        ("Always", [{"uses": CI_CONNECTION}]),
        ("On Error", [{"uses": CI_CONNECTION}, "false"]),
        ("On Error", ["false", {"uses": CI_CONNECTION, "if": "always()"}]),
    ],
)
def test_a_pull_requests_label_halts_it(agent, label, steps):
    payload = {"number": 5, "pull_request": {"labels": [{"name": f"CI Connection Halt - {label}"}]}}
    write_files(agent.project, {"event.json": json.dumps(payload)})
    job = halted(agent, one_job(steps) | {"on": "pull_request"}, "--payload", "event.json")
    assert label in agent.log(job)


def test_halts_end_by_themselves_and_stop_the_clocks(new_agent):
    limits = {"arrive_seconds": 4, "idle_seconds": 2, "leave_seconds": 0.5, "max_seconds": 9}
    agent = new_agent(halt=limits).start()
    halt = {"uses": CI_CONNECTION, "with": {"halt-dispatch-input": "yes"}, "timeout-minutes": 0.03}
    nobody = agent.submit(one_job([halt, "true"])) + ".1"
    failing = agent.submit(one_job(["exit 3"]), "--halt", "failure") + ".1"
    extended = halted(agent, one_job(["true"]), "--halt", "start")
    assert "overall limit" in agent("extend", extended).stdout

    file = agent.workflow(one_job(["true"]))
    for keys, ending in (("", "the shell was idle"), ("exit\r", "everyone has left")):
        with Terminal(agent, "run", file, "--halt", "start") as terminal:
            terminal.prompt()
            terminal.type(keys)
            terminal.expect(f"The halt ends in .*{ending}")
            terminal.expect(f"The halt has ended: {ending}")
            assert terminal.wait() == 0

    assert not agent.wait_for(nobody, "succeeded")["touched"]
    assert "exit status 3" in agent.wait_for(failing, "failed")["reason"]
    agent.wait_for(extended, "succeeded")
    for job, why in ((nobody, "nobody connected"), (extended, "it has reached its overall limit")):
        assert re.search(f"(?s)warning: The halt ends in .*{why}.*has ended: {why}", agent.log(job))


def test_a_halt_outlives_the_daemon_and_waits_for_a_return(new_agent):
    agent = new_agent().start()
    job = halted(agent, one_job(["test -e fix"]), "--halt", "failure")
    with Terminal(agent, "attach", job) as terminal:
        terminal.prompt()
        agent.stop(kill=True)
        assert terminal.wait() == 3
        assert terminal.is_restored
        assert f"agent attach {job}" in terminal.text
    assert agent.start().job(job)["state"] == "halted"
    with Terminal(agent, "attach", job) as terminal:
        terminal.prompt()
        terminal.type("touch fix; agent retry\r")
        terminal.expect("▶ Run test -e fix")
        assert terminal.wait() == 0
    agent.wait_for(job, "succeeded")
    assert agent.log(job).count("Halted because") == 1


def test_the_jax_workflow_halts_shows_its_tpus_and_goes_on(new_agent, engine):
    agent = new_agent()
    arguments = prepare_jax(agent, engine)
    with Terminal(agent, *arguments, "--input", "halt-for-connection=yes") as terminal:
        terminal.expect("Halted as halt-dispatch-input asks")
        terminal.prompt()
        assert terminal.ask("ls /dev/vfio | grep -c '^[0-9]'; echo $JAXCI_TPU_CORES") == "8\n8"
        terminal.type("agent continue\r")
        terminal.expect("▶ Run Bazel TPU tests")
        assert terminal.wait() == 0
