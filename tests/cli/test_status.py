"""`agent status`, and its live view."""

import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from subprocess import PIPE

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.screen import screen
from tests.support.fleet import HOLD, Agent
from tests.support.hosts import amd_host, pci_folder
from tests.support.terminal import Terminal

SENSORS = {"memory_used_bytes": 30 << 30, "temperature_celsius": 71.2, "power_watts": 254}


def device(number, state="leased", **telemetry):
    about = {"id": f"nvidia-{number:02x}", "model": "H100", "memory_bytes": 80 << 30}
    job = "7.1" if state == "leased" else None
    return about | {"state": state, "job": job, "reason": None, "telemetry": telemetry}


def job(number=1, state="running", name="train", reason=None):
    times = {"started_at": None, "halted_until": None}
    return {
        "id": f"7.{number}",
        "name": name,
        "state": state,
        "host": "a",
        "reason": reason,
    } | times


def host(devices, jobs=(), name="a", state="ready", reason=None):
    about = {"platform": "Linux", "cpus": 8, "memory_bytes": 1 << 36}
    named = {"name": name, "state": state, "reason": reason}
    return {"host": named | about, "devices": devices, "jobs": jobs}


def shown(view, width=80, height=24):
    return "\n".join(line.plain for line in screen(view, width, height))


def test_a_few_devices_have_a_line_each():
    reason = "waiting for 2 devices: 1 of 2 free (on a, best of 12 hosts)"
    devices = [device(1, utilization=0.82, **SENSORS), device(2, "free")]
    assert shown(host(devices, [job(), job(2, "queued", "lint", reason)])).splitlines() == [
        "a  ready  Linux, 8 CPUs, 64 GiB",
        "2 x H100  1 free, 1 leased",
        "",
        "DEVICE     STATE   BUSY             GiB    TEMP  POWER  JOB",
        "nvidia-01  leased  ■■■■■■■■··  82%  30/80  71°C  254W   7.1 train",
        "nvidia-02  free    -                -/80   -     -",
        "",
        "JOB  NAME   STATE    TIME  REASON",
        "7.1  train  running",
        "7.2  lint   queued",
        f"  {reason}",
    ]


def test_64_devices_fit_on_a_small_screen_with_some_jobs():
    devices = [device(n, utilization=1) for n in range(62)] + [device(62), device(63, "free")]
    text = shown(host(devices, [job(n, "queued") for n in range(200)]))
    assert len(re.findall(r"nvidia-\w\w ■■■ 100%", text)) == 62
    assert re.search("nvidia-3e 7.1\n.*nvidia-3f free\n", text)
    assert text.endswith("\nand at least 198 queued")


def test_of_too_many_hosts_those_in_trouble_are_shown():
    hosts = [host([device(1, utilization=0.5)], name=f"host-{n:03}") for n in range(500)]
    hosts += [
        host([device(1, "quarantined")], name="sick"),
        host([device(1)], name="gone", state="offline", reason="gone is offline"),
        host([], name="off", state="drained", reason="off is drained: new driver"),
    ]
    lines = [" ".join(line.split()) for line in shown({"hosts": hosts, "jobs": []}).splitlines()]
    assert lines[:2] == [
        "Hosts 1 drained, 1 offline, 501 ready",
        "Devices 500 leased, 1 quarantined",
    ]
    assert lines[4:8] == [
        "gone offline - - 1 x H100",
        "off drained - - new driver",
        "sick ready 0/1 - 1 quarantined",
        "host-000 ready 1/1 ■■■■■····· 50% 1 x H100",
    ]
    assert lines[-3:] == ["and 486 ready", "", "No jobs."]


@given(
    devices=st.integers(0, 100),
    jobs=st.integers(0, 30),
    words=st.sampled_from(["", "[bold]x[/]", "\x1b[2J\n\a", "模型" * 60]),
    of_fleet=st.booleans(),
    width=st.integers(1, 200),
    height=st.integers(1, 60),
)
def test_any_status_stays_on_the_screen_and_stays_text(
    devices, jobs, words, of_fleet, width, height
):
    listed = [job(n, name=words, reason=words) for n in range(jobs)]
    view = host([device(n) | {"reason": words} for n in range(devices)], listed, reason=words)
    lines = screen({"hosts": [view], "jobs": listed} if of_fleet else view, width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)


@pytest.fixture(scope="module")
def agent(engine, tmp_path_factory):
    """Its first device is 82% busy with a job."""
    with closing(Agent(tmp_path_factory.mktemp("agent"), health={"busy_seconds": 0.1})) as agent:
        amd_host(agent.root)
        (pci_folder(agent.root, "0000:13:00.0") / "gpu_busy_percent").write_text("82\n")
        agent.start().wait_for(agent.background(HOLD, "--runs-on", "gpu"), "running")
        yield agent


def test_the_live_view_outlasts_a_restart_and_leaves_quietly(agent):
    with Terminal(agent, "status", "--watch") as terminal:
        terminal.expect("amd-13 +leased +■{8}·· +82%")
        agent.stop()
        terminal.expect("No answer since")
        (pci_folder(agent.root, "0000:23:00.0") / "gpu_busy_percent").write_text("10\n")
        agent.start()
        terminal.expect("amd-23 +free +■·{9} +10%")
        terminal.type("\x03")
        assert terminal.wait() == 0
        assert terminal.is_restored
    assert b"\x1b[36m" in terminal.raw
    assert terminal.raw.endswith(b"\x1b[?1049l")  # back on the shell's own screen


def test_no_color(agent, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with Terminal(agent, "status", "--watch", "--fleet") as terminal:
        terminal.expect("test-host +ready +1/2 +■")
        terminal.process.terminate()
        assert terminal.wait() == 0
    assert not re.search(rb"[\[;][349]\d[;m]", terminal.raw)
    assert terminal.raw.endswith(b"\x1b[?1049l")


def test_piped_it_is_plain_text_or_lines_of_json(agent):
    plain = agent.spawn("status", "--watch", env=agent.env | {"FORCE_COLOR": "1"})
    data = agent.spawn("status", "--watch", "--json")
    assert json.loads(data.stdout.readline())["devices"][0]["telemetry"]["utilization"] == 0.82
    assert plain.stdout.readline().startswith("test-host  ready")
    plain.send_signal(signal.SIGINT)
    rest = plain.stdout.read()
    assert plain.wait() == 0
    assert re.search("amd-13 .* leased +82%", rest)
    assert "\x1b" not in rest
    assert "Aborted" not in rest


def test_watching_nothing_is_an_error(tmp_path):
    assert "No agent answers" in Agent(tmp_path)("status", "--watch", status=3).stderr


def test_a_plain_status_imports_no_heavy_library(agent):
    traced = agent("status", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)$", traced.stderr, re.MULTILINE))
    assert imported & {"click", "rich", "pydantic", "aiohttp"} == {"click"}


def test_a_daemon_that_hangs_is_said_to_be_away(agent):
    impatient = "from agent.cli import main, watch; watch.PATIENCE_SECONDS = 2; main.main()"
    command = [sys.executable, "-c", impatient, "status", "--watch"]
    with subprocess.Popen(command, env=agent.env, stdout=PIPE, stderr=PIPE, text=True) as watcher:
        try:
            assert watcher.stdout.readline().startswith("test-host")
            agent.daemon.send_signal(signal.SIGSTOP)
            assert watcher.stderr.readline().startswith("No answer since")
        finally:
            agent.daemon.send_signal(signal.SIGCONT)
            watcher.kill()
