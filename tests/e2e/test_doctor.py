"""`agent doctor`, on sound hosts and on broken ones."""

import json
import socket

from agent.devices import locks
from tests.support.faults import Faults
from tests.support.fleet import HOLD, NONROOT, free_port
from tests.support.hosts import amd_host, nvidia_host, tpu_host
from tests.support.nvml import nvml, nvml_library

__all__ = ["nvml", "nvml_library"]


def examine(agent, *arguments, status=0, **options):
    """Each check's findings, as lines."""
    report = json.loads(agent("doctor", "--json", *arguments, status=status, **options).stdout)
    assert report["ok"] == (status == 0)
    said = {}
    for finding in report["findings"]:
        assert bool(finding["remedy"]) == (finding["level"] != "ok"), finding
        line = f"{finding['level']}: {finding['message']} {finding['remedy'] or ''}\n"
        said[finding["check"]] = said.get(finding["check"], "") + line
    return said


def test_a_sound_host_with_no_daemon(new_agent, engine):
    containers = {"network": "bridge", "blocked_ranges": ["192.0.2.0/24"], "default_image": NONROOT}
    agent = new_agent(containers=containers)
    tpu_host(amd_host(agent.root), "v4", 4, vfio=False)
    said = examine(agent)
    assert "warning: This is a simulated host" in said["devices"]
    for lease in ("amd-13", "amd-23", "tpu-00.04, tpu-00.05, tpu-00.06, tpu-00.07"):
        assert f"ok: {lease}: granted to a container" in said["devices"]
    assert "ok: A container with no lease is denied" in said["devices"]
    assert "ok: Firewall rules keep jobs from 192.0.2.0/24" in said["network"]
    assert "warning: No daemon is running" in said["daemon"]
    assert not agent.state.exists()
    assert not locks.held_elsewhere(agent.root, ["amd-13", "amd-23"])


def test_beside_a_daemon_only_free_devices_are_opened(new_agent, nvml):
    agent = new_agent()
    faults = Faults(nvidia_host(agent.root, nvml, 4), nvml)
    job = agent.start().background(f"echo begun; {HOLD}", "--runs-on", "gpu")
    agent.wait_for_line(job, "begun")
    by_job = sorted(agent.json("status")["devices"], key=lambda device: not device["job"])
    leased, out, held, free = (device["id"] for device in by_job)
    agent("quarantine", out, "--reason", "fan")
    with faults.holder(held) as pid:
        said = examine(agent)
    assert f"ok: {leased}: leased, and so left alone" in said["devices"]
    assert f"{out} is quarantined, and was not opened. The operator took it" in said["devices"]
    assert f"{held} is not free, and was not opened. Held by trainer (pid {pid})" in said["devices"]
    assert f"ok: {free}: granted" in said["devices"]
    assert said["devices"].count("granted") == 1
    assert "nvidia 580.105.08" in said["drivers"]
    assert "takes jobs" in said["daemon"]
    assert agent.job(job)["state"] == "running"


def test_with_the_engine_and_the_hub_down_the_rest_is_still_reported(new_agent, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    token.chmod(0o644)
    agent = new_agent(
        hub={"url": f"http://127.0.0.1:{free_port()}", "token_file": str(token)},
        disk={"stop_below": "1PiB"},
    )
    (amd_host(agent.root) / "dev/dri/renderD129").unlink()
    agent.state.write_text("not a folder")
    nowhere = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    said = examine(agent, status=1, env=nowhere)
    assert "error: Cannot reach the engine" in said["engine"]
    assert "Check hub.url" in said["hub"]
    assert "warning: It was not compared" in said["clock"]
    assert "error: amd-23: /dev/dri/renderD129 is missing. Reload" in said["drivers"]
    assert "the host takes no jobs" in said["disk"]
    assert f"error: This user cannot write to {agent.state}" in said["permissions"]
    assert f"chmod o-r {token}" in said["permissions"]
    assert "Install and start Docker" in agent("doctor", status=1, env=nowhere).stdout


def test_an_engine_a_hub_and_a_driver_that_hang_do_not_hang_it(new_agent, nvml, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        agent = new_agent(hub={"url": f"http://{address}", "token_file": str(token)})
        with Faults(nvidia_host(agent.root, nvml), nvml).hung("nvidia-a1"):
            said = examine(agent, "--timeout=1", status=1, env={"DOCKER_HOST": f"tcp://{address}"})
    for check in ("engine", "hub", "drivers", "devices"):
        assert "did not end within 1 s" in said[check]
    assert "is writable" in said["permissions"]


def test_a_hosts_token_and_its_clock_are_checked_against_a_real_hub(new_agent, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    hub = new_agent(hub={"listen": address}).start("hub")
    token = tmp_path / "token"
    agent = new_agent(
        hub={"url": f"http://{address}", "token_file": str(token)},
        containers={"default_image": "fleet-test/absent"},
    )
    token.write_text(hub("token", "create", "test-host", "--role", "host").stdout)
    said = examine(agent)
    assert "lets this host be test-host" in said["hub"]
    assert "ok: It agrees" in said["clock"]
    assert "docker pull fleet-test/absent" in said["engine"]
    said = examine(agent, status=1, env={"FLEET_HOST__NAME": "other"})
    assert "the host 'test-host', and not of the host 'other'" in said["hub"]
    token.write_text("fleet_host_revoked")
    assert "turns this host's token away" in examine(agent, status=1)["hub"]
    hub.stop()
