"""What breaks on a host ends its job with a named reason, and leaves nothing behind."""

import json
import os
import signal
import subprocess
from contextlib import closing, suppress

import docker
import pytest

from tests.support.cluster import Switch
from tests.support.fleet import BUSYBOX, HOLD, Agent, one_job, until
from tests.support.hosts import amd_host


class OwnEngine:
    """In a namespace of its own, where its bridges and rules do not disturb the shared one's."""

    def __init__(self, folder, namespace):
        self.folder = folder
        self.host = f"unix://{folder}/docker.sock"
        self.client = docker.DockerClient(self.host, version="1.41")
        self._namespace = namespace
        (folder / "daemon.json").write_text("{}")

    def start(self):
        command = ["nsenter", f"--net=/run/netns/{self._namespace}", "dockerd", f"-H{self.host}"]
        command += [f"--config-file={self.folder}/daemon.json", f"--pidfile={self.folder}/pid"]
        command += [f"--data-root={self.folder}/data", f"--exec-root=/run/{self._namespace}"]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            ask = ["docker", "--host", self.host, "version"]
            return not subprocess.run(ask, capture_output=True, check=False).returncode

        until(answers, "the engine")

    def stop(self):
        self._process.terminate()
        self._process.wait(60)


@pytest.fixture(scope="module")
def own_engine(engine, tmp_path_factory):
    with closing(Switch()) as switch:
        own = OwnEngine(tmp_path_factory.mktemp("engine"), switch.add("engine")[0])
        own.start()
        try:
            own.client.images.load(engine.api.get_image(BUSYBOX))
            yield own
        finally:
            own.client.close()
            own.stop()


@pytest.fixture(scope="module")
def agent(own_engine, tmp_path_factory):
    """Its jobs' folders are on a disk of 8 MiB."""
    folder = tmp_path_factory.mktemp("agent")
    (jobs := folder / "state/jobs").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", jobs], check=True)
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Agent(folder, containers={"network": "bridge"})) as agent,
    ):
        patch.setenv("DOCKER_HOST", own_engine.host)
        amd_host(agent.root)
        yield agent.start()
    subprocess.run(["umount", "--lazy", jobs], check=True)


@pytest.fixture(autouse=True)
def nothing_is_left(agent, own_engine):
    yield
    until(lambda: not agent.leftovers(own_engine.client), "the clean-up")
    agent("exec", "--runs-on", "gpu-x2", "--", "true")
    until(lambda: not agent.leftovers(own_engine.client), "the clean-up")


def holding(agent, *options):
    job = agent.background(f"echo up; {HOLD}", "--runs-on", "gpu-x2", *options)
    agent.wait_for_line(job, "up")
    return job


def test_an_engine_restart(agent, own_engine):
    job = holding(agent)
    own_engine.stop()
    try:
        until(lambda: agent.json("status")["host"]["state"] == "unready", "the host to notice")
        waiting = agent.background("true")
        until(lambda: "engine does not answer" in (agent.job(waiting)["reason"] or ""), "why")
    finally:
        own_engine.start()
    ended = agent.wait_for(job, "failed")
    assert "Docker restarted" in ended["reason"]
    assert ended["cause"] == "host_lost"
    agent.wait_for(waiting, "succeeded")


def test_a_reboot(agent, own_engine):
    job = holding(agent, "--reruns", "1")
    agent.stop(kill=True)
    os.kill(agent.worker(job), signal.SIGKILL)
    for container in agent.containers(own_engine.client):
        container.kill()
    (record,) = agent.state.glob(f"jobs/{job}-1/record.json")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"started": 1})
    )  # before the boot
    agent.start()

    until(lambda: agent.log(job).splitlines().count("up") == 2, "the second attempt")
    assert "Attempt 1 failed: the host rebooted." in agent.log(job)
    until(lambda: not record.parent.exists(), "the first attempt's folder to go")
    agent.release(job)
    agent.wait_for(job, "succeeded")


@pytest.mark.parametrize(
    "script",
    ["seq 3000000", "cat /dev/zero > big", "cat /dev/zero > big 2>&- || true"],
    ids=["by its log", "by its files", "by a step that passes"],
)
def test_a_disk_that_a_job_fills(agent, script):
    steps = [script, "echo next"]
    (ended,) = agent.results(one_job(steps, runs_on="gpu-x2")).values()
    assert (ended["state"], ended["cause"]) == ("failed", "disk"), ended["reason"]


def test_a_disk_that_is_full_already(agent):
    with suppress(OSError):
        (filler := agent.state / "jobs/filler").write_bytes(bytes(8 << 20))
    try:
        ended = agent.wait_for(agent.background("true", "--runs-on", "gpu-x2"), "failed")
    finally:
        filler.unlink()
    assert ended["cause"] == "disk"
