"""A job's services."""

import json

import pytest

from tests.support.actions import said
from tests.support.fleet import BUSYBOX, HOLD, NONROOT, one_job, until
from tests.support.images import derived_image

SETTINGS = {"containers": {"network": "bridge"}}
SECRET = "hunter2-hunter2"
QUICK = "--health-interval 50ms --health-retries 200"


@pytest.fixture(autouse=True)
def nothing_is_left(agent, engine):
    yield
    until(lambda: not agent.leftovers(engine), "the clean-up")


def web(page, check="wget -qO- localhost", **keys):
    """A service that is slow to start, and then serves what the script `page` prints."""
    return {
        "image": BUSYBOX,
        "command": f'sh -c "sleep 0.3; ({page}) >/tmp/index.html; exec httpd -f -h /tmp"',
        "options": f"{QUICK} --health-cmd '{check}'",
        **keys,
    }


def test_a_job_reaches_healthy_services_by_name(agent, engine):
    health = {"Test": ["CMD", "test", "-e", "/data/up"], "Interval": 50_000_000, "Retries": 200}
    command = ["sh", "-c", "sleep 0.3; echo $PWD $$ >/data/up; sleep 1000"]
    with derived_image(engine, "", Cmd=command, Healthcheck=health, WorkingDir="/tmp") as image:
        services = {
            "web": web("echo $WORD $NVIDIA_VISIBLE_DEVICES $(ls -d /dev/kfd /__w)"),
            "own": {"image": image, "volumes": ["shared:/data"]},
            "left-out": {"image": "${{ vars.UNSET }}"},
        }
        services["web"]["env"] = {"WORD": "hello", "NVIDIA_VISIBLE_DEVICES": "all"}
        same = "job.services.web.network == job.container.network && job.services.web.id != ''"
        steps = [f"echo '>' $(wget -qO- web) $(cat /shared/up) ${{{{ {same} }}}}"]
        container = {"image": BUSYBOX, "volumes": ["shared:/shared"]}
        out = agent.run(one_job(steps, runs_on="gpu", container=container, services=services))
    assert said(out) == ["hello void /tmp 1 true"]


def test_ports_are_on_the_jobs_localhost_and_the_engine_shows_no_port_or_secret(agent, engine):
    check = 'test -n "$KEY" && wget -qO- localhost'
    services = {
        "one": web("echo one; head -c 5000000 /dev/zero", ports=["8080:80", "80:80"]),
        "two": web("echo two $KEY", check, ports=[80], env={"KEY": "${{ secrets.KEY }}"}),
    }
    script = f"""
        echo '>' $(wget -qO- localhost:8080 | wc -c) $(wget -qO- 127.0.0.1 | head -n 1)
        echo '>' $(wget -qO- localhost:${{{{ job.services.two.ports[80] }}}})
        echo up; {HOLD}
    """
    job = agent.submit(one_job([script], services=services), "--secret", f"KEY={SECRET}") + ".1"
    agent.wait_for_line(job, "up")
    assert said(agent.log(job)) == ["5000004 one", "two ***"]
    assert len(shown := [container.attrs for container in agent.containers(engine)]) == 3
    assert SECRET not in json.dumps(shown)
    assert {details["HostConfig"]["LogConfig"]["Type"] for details in shown} == {"none"}
    assert not any(details["HostConfig"]["PortBindings"] for details in shown)
    agent("cancel", job)
    assert agent.wait_for(job)["state"] == "cancelled"


@pytest.mark.parametrize(
    ("then", "options", "problem"),
    [
        ("exit 3", QUICK, "exited with status 3 before it was healthy"),
        ("sleep 1000", "--health-interval 200ms --health-retries 2", "failed its health check 2"),
    ],
)
def test_a_service_that_fails_shows_its_last_output(agent, then, options, problem):
    service = {
        "image": BUSYBOX,
        "env": {"KEY": "${{ secrets.KEY }}"},
        "command": f'sh -c "echo bad password $KEY; {then}"',
        "options": f"{options} --health-cmd false",
    }
    workflow = one_job(["echo '> ran'"], services={"db": service})
    out = agent.run(workflow, "--secret", f"KEY={SECRET}", status=1)
    assert f"The service db {problem}" in out
    assert "bad password ***" in out
    assert not said(out)


def test_a_service_that_dies_later_is_reported(agent):
    service = {"image": BUSYBOX, "command": 'sh -c "echo out of luck; exit 9"'}
    job = agent.submit(one_job([HOLD], services={"db": service})) + ".1"
    until(lambda: "exited with status 9" in agent.log(job), "the warning")
    assert "out of luck" in agent.log(job)
    agent.release(job)
    agent.wait_for(job, "succeeded")


def test_a_service_waits_for_its_health_without_holding_devices(agent):
    service = web("echo", options="--health-interval 1h --health-cmd false")
    waiting = agent.submit(one_job(["true"], runs_on="gpu-x2", services={"db": service})) + ".1"
    until(lambda: "Starting the service" in agent.log(waiting), "the service to start")
    agent("exec", "--runs-on", "gpu-x2", "--image", NONROOT, "--", "true")
    agent("cancel", waiting)
    assert agent.wait_for(waiting)["state"] == "cancelled"


def test_a_host_without_job_networks_says_so(new_agent):
    out = new_agent().run(one_job(["true"], services={"db": BUSYBOX}), status=1)
    assert 'Set containers.network = "bridge"' in out
