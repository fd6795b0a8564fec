"""Whole jobs in GitHub's real runner, on the real engine. Each is slow, so each shows much."""

import json
from contextlib import closing

import pytest

from tests.github.conftest import github_agent, record_of
from tests.support.fleet import BUSYBOX, DEBIAN, HOLD, NONROOT, until
from tests.support.github_runner import Job
from tests.support.images import derived_image

pytestmark = pytest.mark.github

PROFILES = {
    "card": {"devices": "amd-gfx1100-x1"},
    "halting": {"halt": "failure"},
    "granted": {"grants": {"devices": ["/dev/fuse"]}, "allow": ["repo:acme/iree"]},
    "private": {"allow": ["repo:acme/iree"]},
    "refused": {"devices": "amd-gfx1100-x1"},
}
SECRET = "hunter2-hunter2"
TOKEN = "${{ secrets.TOKEN }}"
# The kernel answers ENXIO for a simulated device that is leased, and EPERM for any other.
DEVICES = """
    echo "cards: $(ls /dev/dri | grep -c render)"
    mknod /tmp/other c 240 200 && cat /tmp/other 2>&1 || :
    cat /dev/kfd 2>&1 || :
    test ! -e /var/run/docker.sock
"""
# As much of the stock action as its protocol needs.
WAITER = """
    cat > /tmp/wait.py <<'END'
    import json, os, socket
    server = socket.create_server(("127.0.0.1", 12455))
    message = None
    while message != "connection_closed":
        with server.accept()[0] as link:
            print("heard", message := link.recv(1024).decode().strip(), flush=True)
            if message == "env_state_requested":
                link.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
            if message == "connection_established":
                open("/tmp/established", "w")
    END
    GITHUB_PLACE=waiting python3 /tmp/wait.py
"""


@pytest.fixture(scope="module")
def web(engine):
    serve = ["sh", "-c", 'echo "page $PAGE" >/tmp/index.html; exec httpd -fh /tmp']
    with derived_image(engine, "true", Cmd=serve) as image:
        options = "--health-cmd 'wget -qO- 127.0.0.1' --health-interval 100ms --health-retries 99"
        yield {"image": image, "env": {"PAGE": TOKEN}, "ports": ["8080:80"], "options": options}


@pytest.fixture(scope="module")
def agent(github, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    with closing(github_agent(folder, github, cards=2, profiles=PROFILES)) as agent:
        yield agent.start()


def ended(agent, job, state, conclusion=None):
    seen = record_of(agent, job)
    until(lambda: not list(agent.state.glob(f"jobs/{seen['id']}-*")), "its clean-up")
    log = agent.log(seen["id"])
    assert (seen["state"], job.conclusion) == (state, conclusion or state), f"{job.log}{log}"
    assert SECRET not in f"{job.log} {log} {agent.daemon_log()} {seen}"
    return seen


def reach(agent, job, name="ready"):
    """Waits for a step to make that file in /__w, and returns it."""

    def made():
        assert job.conclusion is None, job.log
        return next(agent.state.glob(f"jobs/*/mounts/work/{name}"), None)

    return until(made, f"a step to make {name}", seconds=120)


def inspected(agent, engine, job, count):
    """What the engine tells of the job's containers, while a step holds it."""
    ready, containers = reach(agent, job), agent.containers(engine)
    shown = json.dumps([[each.attrs, each.top()] for each in containers])
    ready.with_name("go").touch()
    assert len(containers) == count
    return shown


def failed_runner(agent):
    def found():
        return next((row for row in agent.json("jobs") if row.get("cause") == "runner"), None)

    return until(found, "a runner to fail")


def test_a_plain_job_has_its_card_a_service_and_a_runner_that_it_cannot_alter(
    agent, github, engine, web
):
    steps = [
        f"{DEVICES}\n    touch /__runner/bin/x /__runner/externals/x /__hooks/x || :",
        """node -e 'fetch("http://127.0.0.1:8080").then(r => r.text()).then(console.log)'""",
        f"touch /__w/ready; {HOLD}",
    ]
    job = Job(steps, name="plain", services={"web": web}, secrets={"TOKEN": SECRET})
    github.submit(job, "card")
    shown = inspected(agent, engine, job, count=2)
    seen = ended(agent, job, "succeeded")
    assert not [text for text in (SECRET, job.runner.token, job.runner.config) if text in shown]
    assert "cards: 1" in job.log
    assert "/dev/kfd: No such device or address" in job.log
    assert "/tmp/other: Operation not permitted" in job.log
    assert job.log.count("Read-only file system") == 3
    assert "page ***" in job.log.splitlines()
    assert f"agent attach {seen['id']}" in job.log
    booked = 'fleet_device_leased_seconds_total{profile="card",repository="acme/iree"}'
    assert booked in agent.http("/metrics")[1]
    assert not agent.leftovers(engine)


def test_a_container_job_has_the_same_lease_its_services_and_docker_actions(
    agent, github, engine, web
):
    action = f"""
        mkdir action bin; cd action
        echo 'runs: {{using: docker, image: Dockerfile, args: ["two words"]}}' >action.yml
        echo 'echo "built got [$1] and $(ls /dev/dri | grep -c render) card"' >main.sh
        echo 'echo "said=$(cat action/action.yml | wc -l)" >>$GITHUB_OUTPUT' >>main.sh
        printf 'FROM {BUSYBOX}\\nCOPY main.sh /\\nENTRYPOINT ["sh", "/main.sh"]' >Dockerfile
        echo 'echo "tool as $(id -u), $CI, $OWN, $SAID"' >../bin/tool; chmod +x ../bin/tool
        echo "$GITHUB_WORKSPACE/bin" >>$GITHUB_PATH
    """
    steps = [
        DEVICES,
        "seq 200000",  # faster than the runner takes it
        action,
        {"uses": "./action", "id": "built"},
        {"uses": f"docker://{BUSYBOX}", "with": {"args": "wget -qO- site"}},
        {"run": "tool; cat $GITHUB_EVENT_PATH", "env": {"SAID": "${{ steps.built.outputs.said }}"}},
        {"run": f"touch /__w/ready; {HOLD}", "env": {"A-SECRET": TOKEN}},
    ]
    options = "--gpus all --device /dev/kfd --device /dev/dri --ipc host"
    container = {"image": NONROOT, "options": options, "env": {"OWN": TOKEN}}
    job = Job(
        steps,
        name="container",
        container=container,
        services={"site": web},
        secrets={"TOKEN": SECRET},
        event={"mark": "the event"},
    )
    github.submit(job, "card")
    shown = inspected(agent, engine, job, count=3)
    ended(agent, job, "succeeded")
    assert SECRET not in shown
    assert "docker.sock" not in shown
    lines = job.log.splitlines()
    assert {"cards: 1", "built got [two words] and 1 card", "page ***", "200000"} <= set(lines)
    assert "tool as 1234, true, ***, 1" in lines
    assert "'/dev/kfd': No such device or address" in job.log
    assert '"mark": "the event"' in job.log
    assert not agent.leftovers(engine)


def test_options_that_leave_the_container_fail_the_job_by_name(agent, github):
    container = {"image": BUSYBOX, "options": "--privileged", "volumes": ["/srv:/host"]}
    job = Job(
        [{"run": "echo step $((1 + 1))", "if": "always()"}], name="options", container=container
    )
    github.submit(job, "card")
    assert ended(agent, job, "failed")["cause"] == "workflow"
    assert "--privileged" in job.log
    assert "/srv:/host" in job.log
    assert "step 2" not in job.log


def test_cancelling_on_github_reaches_the_process_in_the_container(agent, github):
    script = "trap 'echo got $((1 + 1)); exit 0' INT; touch /__w/ready; while :; do sleep 0.1; done"
    job = Job(
        [script, {"run": "echo then $((1 + 2))", "if": "always()"}],
        name="cancelled",
        container=BUSYBOX,
    )
    github.submit(job, "card")
    reach(agent, job)
    github.cancel(job)
    ended(agent, job, "cancelled", conclusion="canceled")
    assert {"got 2", "then 3"} <= set(job.log.splitlines())


def test_a_step_whose_container_dies_fails_and_cancelling_here_tells_github(agent, github, engine):
    steps = [
        "touch /__w/ready; sleep 600",
        {"uses": f"docker://{BUSYBOX}", "with": {"args": f'sh -c "touch /__w/next; {HOLD}"'}},
    ]
    steps[1]["if"] = "failure()"
    job = Job(steps, name="dying", container=BUSYBOX)
    github.submit(job, "card")
    reach(agent, job)
    next(each for each in agent.containers(engine) if each.name.endswith("-job")).kill()
    reach(agent, job, "next")
    agent("cancel", record_of(agent, job, "running")["id"])
    ended(agent, job, "cancelled", conclusion="failed")
    assert ("Step 1", "failed") in job.outcomes
    assert not agent.leftovers(engine)


def test_a_waiting_action_and_then_a_failure_halt_the_job_in_its_container(agent, github):
    steps = [
        {"run": "exit 3", "continue-on-error": True},
        WAITER,
        {"run": "echo left >/tmp/behind; exit 4", "env": {"KEY": TOKEN}},
    ]
    job = Job(steps, name="halted", container=DEBIAN, secrets={"TOKEN": SECRET})
    github.submit(job, "halting")
    ident = record_of(agent, job, "halted")["id"]
    assert "ci_connection" in agent.job(ident)["reason"]
    script = "until [ -e /tmp/established ]; do sleep 0.05; done; echo $GITHUB_PLACE"
    assert agent("attach", ident, "--", "sh", "-c", script).stdout == "waiting\n"
    agent("continue", ident)

    until(lambda: "because it failed" in (agent.job(ident)["reason"] or ""), "the second halt")
    said = agent("attach", ident, "--", "sh", "-c", 'cat /tmp/behind; pwd; echo "[$KEY]"').stdout
    assert said.split() == ["left", "/__w/iree/iree", "[]"]
    assert job.conclusion is None
    assert "Only GitHub" in agent("retry", ident, status=2).stderr
    agent("continue", ident)
    assert ended(agent, job, "failed")["cause"] == "step"
    assert "heard connection_closed" in job.log


FORK = {"pull_request": {"head": {"repo": {"full_name": "someone/iree"}}}}


@pytest.mark.parametrize(
    ("profile", "whose", "why"),
    [
        ("granted", {"event_name": "pull_request", "event": FORK}, "no job of a fork"),
        ("private", {"repository": "acme/other"}, "is not for acme/other"),
    ],
)
def test_no_step_runs_of_a_job_that_may_not_use_the_profile(agent, github, profile, whose, why):
    steps = [{"run": "echo step $((1 + 1))", "if": "always()"}]
    job = github.submit(Job(steps, name=f"not for {profile}", **whose), profile)
    assert record_of(agent, job)["state"] == "failed"
    assert until(lambda: job.conclusion) == "failed"
    assert why in job.log
    assert "step 2" not in job.log


def test_a_refused_version_is_named(agent, github, monkeypatch):
    monkeypatch.setattr(github.runs, "refuses_version", True)
    job = github.submit(Job(["true"], name="refused"), "refused")
    assert "GitHub refuses version 2." in failed_runner(agent)["reason"]
    github.cancel(job)


def test_a_runner_that_cannot_connect_is_given_up(new_agent, github):
    agent = new_agent(
        profiles={"offline": {"devices": "amd-gfx1100-x1"}},
        containers={"network": "none"},
        runner={"connect_seconds": 0.5},
    ).start()
    job = github.submit(Job(["true"], name="offline"), "offline")
    assert "runner.connect_seconds" in failed_runner(agent)["reason"]
    github.cancel(job)
    assert "\nfleet_runner_outdated_seconds 0" in agent.http("/metrics")[1]
