"""Room on small disks: one under state_dir, and one under an engine of these tests' own."""

import os
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager

import docker
import pytest

from tests.support.fleet import HOLD, free_port, one_job, until
from tests.support.git import commit
from tests.support.hosts import amd_host
from tests.support.images import derived_image
from tests.support.registry import registry

MIB = 1 << 20
IMAGE_MIB = 8
DISK = {"clean_below": "60MiB", "stop_below": "20MiB", "check_seconds": 0.1, "recent_minutes": 0}


@contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "small", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def leave_free(disk, mib):
    """Makes the disk smaller, which to the agent is the same as filling it."""
    size = shutil.disk_usage(disk).used + mib * MIB
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)


@pytest.fixture(scope="module")
def small_engine(engine, tmp_path_factory):
    """Its address and its disk. It has its own bridge, so it leaves the test bed's alone."""
    name = f"small{os.getpid()}"
    with small_disk(tmp_path_factory.mktemp("engine") / "disk") as disk:
        (disk / "daemon.json").write_text("{}")
        subprocess.run(["ip", "link", "add", name, "type", "bridge"], check=True)
        subprocess.run(["ip", "address", "add", "10.213.0.1/24", "dev", name], check=True)
        address = f"unix:///run/{name}.sock"
        command = ["dockerd", f"-H{address}", f"--bridge={name}", "--iptables=false"]
        command += [f"--data-root={disk}/data", f"--config-file={disk}/daemon.json"]
        command += [f"--exec-root=/run/{name}", f"--pidfile=/run/{name}.pid"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **quiet) as process:
            try:
                until(lambda: not subprocess.call(["docker", "-H", address, "ps"], **quiet))
                yield address, disk
            finally:
                process.terminate()
        subprocess.run(["ip", "link", "delete", name], check=True)


@pytest.fixture
def small(small_engine, monkeypatch):
    """The engine that the test's agents use, with no images and plenty of room."""
    address, disk = small_engine
    monkeypatch.setenv("DOCKER_HOST", address)
    with closing(docker.DockerClient(address, version="auto")) as client:
        leave_free(disk, 400)
        client.containers.prune()
        for image in client.images.list():
            image.remove(force=True)
        client.disk = disk
        client.has = lambda: {
            tag.rpartition(":")[2] for i in client.images.list() for tag in i.tags
        }
        yield client


@pytest.fixture(scope="module")
def app(engine, tmp_path_factory):
    """A repository in a registry. Its tags a to g are different images."""
    with registry(tmp_path_factory.mktemp("registry")) as port:
        for tag in "abcdefg":
            name = f"127.0.0.1:{port}/app:{tag}"
            script = f"echo {tag} >/tag; head -c {IMAGE_MIB * MIB} /dev/zero >/padding"
            with derived_image(engine, script, name):
                assert "error" not in engine.images.push(name)
        yield f"127.0.0.1:{port}/app"


def host(agent):
    return agent.json("status")["host"]


def test_only_our_own_unused_images_go_the_oldest_first_and_no_more_than_needed(
    small, app, new_agent
):
    default, pinned, theirs, renamed, held, old, new = (f"{app}:{tag}" for tag in "abcdefg")
    agent = new_agent(
        disk=DISK,
        containers={"pull": "always", "default_image": default},
        profiles={"typo": {"image": "Not An Image"}, "pinned": {"image": pinned}},
    )
    amd_host(agent.root, 1)
    small.images.pull(theirs)
    agent.start()
    # No container has this image yet: its job is in a step before the one that needs it.
    job = f"{agent.submit(one_job([f'echo begun; {HOLD}', {'uses': f'docker://{held}'}]))}.1"
    agent.wait_for_line(job, "begun")
    for image in (pinned, theirs, renamed, new, old, new):
        agent("exec", "--image", image, "--", "true")
    small.images.get(renamed).tag("mine", "kept")
    kept = {"a", "b", "c", "d", "kept", "e"}
    assert small.has() == kept | {"f", "g"}

    leave_free(small.disk, 60 - IMAGE_MIB // 2)
    until(lambda: "f" not in small.has(), "the oldest image to go")
    agent("exec", "--", "true")
    assert small.has() == kept | {"g"}

    leave_free(small.disk, 5)
    until(lambda: host(agent)["state"] == "unready" and "g" not in small.has(), "the host to stop")
    waiting = agent.background("true")
    why = f"takes no jobs: less than 20 MiB is free in {small.disk}/data"
    until(lambda: why in (agent.job(waiting)["reason"] or ""), "the reason for the wait")
    assert small.has() == kept

    agent.release(job)  # after which its image can go, and that is enough
    agent.wait_for(waiting, "succeeded")
    assert small.has() == kept - {"e"}


def test_mirrors_and_nodes_go_when_state_dir_is_short_and_no_job_could_be_reading_them(
    new_agent, tmp_path
):
    commit(tmp_path / "server/acme/lib", {"action.yml": "runs: {using: composite, steps: []}"})
    with small_disk(tmp_path / "disk") as disk:
        agent = new_agent(
            disk=DISK | {"recent_minutes": 30}, actions={"base_url": (tmp_path / "server").as_uri()}
        )
        agent.state.symlink_to(disk)
        (node := disk / "node/ready/v20.0.0/node").parent.mkdir(parents=True)
        node.write_bytes(bytes(MIB))
        os.utime(node, (0, 0))
        checkout = {"uses": "actions/checkout@v4", "with": {"repository": "acme/lib"}}
        workflow = one_job([checkout, "test -e action.yml", f"echo begun; {HOLD}"])
        job = f"{agent.start().submit(workflow)}.1"
        agent.wait_for_line(job, "begun")
        (mirror,) = disk.glob("mirrors/lib-*")

        leave_free(disk, 10)
        until(lambda: f"free in {agent.state}" in (host(agent)["reason"] or ""), "the host to stop")
        assert agent.http("/readyz")[0] == 503
        assert node.exists()
        leave_free(disk, 40)
        agent.release(job)
        until(lambda: not node.parent.exists(), "Node to go")
        until(lambda: host(agent)["state"] == "ready", "the host to take jobs")
        assert mirror.exists()  # it was just used, and there is room enough for a job

        leave_free(disk, 10)
        until(lambda: not mirror.exists(), "the mirror to go")
        leave_free(disk, 100)
        agent.run(one_job([checkout, "test -e action.yml"]))
        agent.stop()


def test_the_images_that_a_host_could_need_are_pulled_ahead(small, app, new_agent, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    profiles = {
        "typo": {"image": "Not An Image"},
        "card": {"devices": "gpu", "image": "127.0.0.1:1/original:a"},
        "chips": {"devices": "tpu", "image": f"{app}:b"},
    }
    hub = new_agent(hub={"listen": address}, profiles=profiles).start("hub")
    token = tmp_path / "token"
    token.write_text(hub("token", "create", "test-host", "--role", "host").stdout)
    agent = new_agent(
        hub={"url": f"http://{address}", "token_file": str(token)},
        disk={"check_seconds": 0.03},
        containers={"pull": "missing", "image_aliases": {"127.0.0.1:1/original": app}},
        health={"probes": {"amd": {"image": f"{app}:c"}, "nvidia": {"image": f"{app}:d"}}},
    )
    amd_host(agent.root)
    agent.start()
    until(lambda: small.has() >= {"a", "c"}, "the first pulls")
    hub.configure(profiles={"later": {"image": f"{app}:e"}})
    hub.daemon.send_signal(signal.SIGHUP)
    until(lambda: "e" in small.has(), "the new profile's image")
    assert small.has() == {"a", "c", "e"}
    assert agent.daemon_log().count("image_not_pulled_ahead") == 1
    agent.stop()
    hub.stop()


def test_nothing_is_pulled_ahead_for_one_command_or_against_the_settings(small, app, new_agent):
    agent = new_agent(containers={"pull": "missing"}, profiles={"big": {"image": f"{app}:a"}})
    agent("exec", "--image", f"{app}:b", "--", "true")
    assert small.has() == {"b"}
    agent.configure(containers={"pull": "never"})
    agent.start()("exec", "--image", f"{app}:b", "--", "true")
    assert small.has() == {"b"}

    agent.stop()
    agent.configure(containers={"pull": "missing"})
    agent.start().configure(profiles={"later": {"image": f"{app}:c"}})
    agent.daemon.send_signal(signal.SIGHUP)
    until(lambda: small.has() == {"a", "b", "c"}, "the pulls")
