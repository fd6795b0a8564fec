"""`run:` steps: their shell, environment, files and commands."""

import json

import pytest

from tests.support.fleet import BUSYBOX, DEBIAN, NONROOT, git, make_repository, one_job, write_files

SETTINGS = {"profiles": {"debian": {"image": DEBIAN}}}


def lines(text):
    return text.splitlines()


def test_a_failing_step_skips_the_rest_and_fails_the_run(agent):
    steps = ["echo first; exit 7", "echo second", {"run": "echo third", "if": "failure()"}]
    out = agent.run(one_job(steps), status=1)
    assert {"first", "third"} <= set(lines(out))
    assert "second" not in lines(out)
    assert "exit status 7" in agent.json("jobs")[-1]["reason"]


def test_env_is_layered_and_the_default_variables_win(agent):
    workflow = one_job(
        [
            'echo "C=file" >> "$GITHUB_ENV"; echo "D=file" >> "$GITHUB_ENV"',
            {"run": 'echo "$A $B $C $D $E $GITHUB_JOB $CI $RUNNER_OS"', "env": {"D": "step"}},
        ],
        env=dict.fromkeys(["B", "C", "D", "GITHUB_JOB"], "job"),
        container={"image": BUSYBOX, "env": dict.fromkeys("ABCDE", "container")},
    ) | {"env": dict.fromkeys("ABCD", "workflow")}
    assert "workflow job file step container test true Linux" in lines(agent.run(workflow))


def test_outputs_and_path_reach_later_steps(agent):
    produce = """
        mkdir bin; printf '#!/bin/sh\\necho "tool ran"\\n' > bin/tool; chmod +x bin/tool
        echo "$PWD/bin" >> "$GITHUB_PATH"
        printf 'text<<END\\none\\ntwo\\nEND\\n' >> "$GITHUB_OUTPUT"
        echo '::set-output name=old::style'
    """
    use = 'tool; echo "${{ steps.a.outputs.text }} ${{ steps.a.outputs.old }}"'
    assert "tool ran\none\ntwo style\n" in agent.run(one_job([{"id": "a", "run": produce}, use]))


def test_values_stay_text(agent):
    value = 'it\'s "$(touch /tmp/ran)" `x` \\ ü\n  second line; exit 3'
    check = 'printf %s "$V" | od -An -v -tx1 | tr -d " \\n"; echo; test ! -e /tmp/ran'
    out = agent.run(one_job([{"run": check, "env": {"V": value}}]))
    assert value.encode().hex() in lines(out)


@pytest.mark.parametrize(
    ("keys", "shell", "expected"),
    [
        ({"runs_on": "debian"}, None, "bash nopipefail"),
        ({"runs_on": "debian"}, "bash", "bash pipefail"),
        ({"container": DEBIAN}, None, "sh nopipefail"),
        ({}, None, "sh nopipefail"),  # the image has no bash
    ],
)
def test_the_shell(agent, keys, shell, expected):
    script = 'false | true && p=nopipefail || p=pipefail; echo "$(cat /proc/$$/comm) $p"'
    step = {"run": script} | ({"shell": shell} if shell else {})
    assert expected in lines(agent.run(one_job([step], **keys)))


def test_a_custom_shell_and_working_directories(agent):
    steps = [
        {"run": "mkdir -p a/b", "working-directory": "."},
        {"run": "import os; print(os.getcwd())", "shell": "python3 -u {0}"},
        {"run": "pwd", "working-directory": "a/b"},
        {"run": "echo unreached", "working-directory": "absent"},
    ]
    workflow = one_job(steps, container=DEBIAN, defaults={"run": {"working-directory": "a"}})
    out = agent.run(workflow, status=1)
    assert {"/__w/project/project/a", "/__w/project/project/a/b"} <= set(lines(out))
    assert "project/absent" in out
    assert "unreached" not in lines(out)


def test_a_windows_shell_fails_by_name(agent):
    out = agent.run(one_job([{"run": "dir", "shell": "cmd"}]), status=1)
    assert "`shell: cmd` needs Windows" in out


PROBE = r"""
import json, os, signal, stat
env = {k: v for k, v in os.environ.items() if not k.startswith(("GITHUB_", "NEEDS-"))}
status = dict(line.split(":\t") for line in open("/proc/self/status") if ":\t" in line)
print("probe", json.dumps({
    "env": {k: v for k, v in env.items() if k != "PWD"},
    "leader": os.getsid(0) == os.getpgid(0) == os.getpid(),
    "status": {k: status[k] for k in ("SigIgn", "SigBlk", "Umask", "Uid", "Groups", "CapEff")},
    "fds": sorted(os.listdir("/proc/self/fd")),
    "pipes": [stat.S_ISFIFO(os.fstat(fd).st_mode) for fd in (1, 2)],
    "stdin": os.read(0, 1).decode(),
    "cwd": os.getcwd(),
}))
print("parent", os.getppid())
"""


def test_a_launched_step_is_like_one_under_docker_exec(agent):
    probe = {"run": PROBE, "shell": "python3 {0}"}
    steps = [probe, probe | {"env": {"NEEDS-EXEC": "1"}}]
    out = lines(agent.run(one_job(steps, container=DEBIAN)))
    launched, executed = (json.loads(line[6:]) for line in out if line.startswith("probe "))
    assert [line for line in out if line.startswith("parent")] == ["parent 1", "parent 0"]
    assert launched == executed
    assert launched["leader"]


def test_a_name_that_sh_cannot_export_arrives(agent):
    step = {"run": "tr '\\0' '\\n' < /proc/$$/environ", "env": {"INPUT_A-B": "x", "IFS": "y"}}
    assert {"INPUT_A-B=x", "IFS=y"} <= set(lines(agent.run(one_job([step]))))


@pytest.mark.parametrize("image", [BUSYBOX, DEBIAN])
def test_a_step_cannot_derail_the_launcher(agent, image):
    steps = [
        "echo 'exit 0'; echo 'pid 1'; echo 'exit 0' > /proc/1/fd/1; cat; cd /; umask 777",
        "kill -9 -1 || true; for s in INT TERM HUP KILL STOP; do kill -s $s 1; done",
        {"run": "kill -9 0", "continue-on-error": True},
        "pwd; exit 5",
    ]
    out = agent.run(one_job(steps, container=image), status=1)
    assert "/__w/project/project" in lines(out)
    assert agent.json("jobs")[-1]["reason"].endswith("exit status 5")


def test_a_background_process_outlives_its_step_and_is_still_heard(agent):
    steps = [
        "(until [ -e go ]; do sleep 0.02; done; echo from the background; touch done) &",
        "touch go; until [ -e done ]; do sleep 0.02; done",
    ]
    assert "from the background" in lines(agent.run(one_job(steps)))


def test_workflow_commands_annotations_and_summaries(agent):
    script = """
        echo '::group::Build'; echo '::endgroup::'
        echo '::error file=a.py,line=3,title=Bad::it%0Abroke'
        echo '::debug::hidden'; echo '::unknown::kept'
        echo '## All good' >> "$GITHUB_STEP_SUMMARY"
    """
    out = agent.run(one_job([script]))
    assert "▷ Build" in lines(out)
    assert out.count("error: a.py:3: Bad: it\nbroke") == 2  # in the log, and in the closing list
    assert "::unknown::kept" in lines(out)
    assert "hidden" not in out
    assert "Summary of test\n## All good" in out


def test_set_env_is_refused(agent):
    assert "is disabled" in agent.run(one_job(["echo '::set-env name=A::b'"]), status=1)


@pytest.mark.parametrize(
    "replace", ['ln -sf {host} "$GITHUB_ENV"', 'rm "$GITHUB_ENV"; mkfifo "$GITHUB_ENV"']
)
def test_the_hosts_files_are_not_read_through_a_steps_files(agent, tmp_path, replace):
    (host := tmp_path / "host-file").write_text("STOLEN=yes\n")
    assert "[]" in lines(agent.run(one_job([replace.format(host=host), 'echo "[$STOLEN]"'])))


@pytest.mark.parametrize("image", [BUSYBOX, NONROOT])
def test_checkout_is_the_working_tree(agent, image):
    make_repository(agent.project, {"kept": "old", "gone": "x", ".gitignore": "*.log\n*.yml\n"})
    write_files(agent.project, {"kept": "edited\n", "new": "x", "build.log": "x"})
    (agent.project / "gone").unlink()
    steps = [{"uses": "actions/checkout@v4"}, 'cat kept; echo *; touch kept; echo "$GITHUB_SHA"']
    out = lines(agent.run(one_job(steps, container=image)))
    assert {"edited", "kept new", git(agent.project, "rev-parse", "HEAD")} <= set(out)


def test_checkout_has_a_working_git_and_none_of_the_users_config(agent):
    make_repository(agent.project, {"file": "old", ".gitignore": "*.yml\n"})
    git(agent.project, "config", "http.extraheader", "private")
    write_files(agent.project, {"file": "edited"})
    steps = [{"uses": "actions/checkout@v4"}, "git status -sb; git log --format=%s; git config -l"]
    out = agent.run(one_job(steps, container=DEBIAN))
    assert {" M file", "Begin"} <= set(lines(out))
    assert "private" not in out
