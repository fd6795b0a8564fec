"""What the checks make of things that a simulated host cannot show."""

import subprocess
import sys

import pytest

from agent.host.doctor.devices import judge_opening
from agent.host.doctor.drivers import toolkit
from agent.host.doctor.hub import judge_clock
from agent.protocol.devices import Device, Inventory

GPU = Device(
    id="nvidia-a1",
    vendor="nvidia",
    model="H100",
    arch="sm90",
    memory_bytes=None,
    pci="0000:a1:00.0",
    numa=None,
    nodes=("/dev/nvidia0",),
    uuid="GPU-1",
)


@pytest.mark.parametrize(
    ("why", "simulated", "level", "words"),
    [
        ("", False, "ok", "opened"),
        ("No such device or address", True, "ok", "granted"),
        ("No such device or address", False, "error", "no driver is behind it"),
        ("Operation not permitted", True, "error", "did not grant"),
        ("Permission denied", False, "error", "a group"),
        ("Device or resource busy", False, "warning", "fuser /dev/b"),
        ("missing", True, "error", "/dev/b: missing"),
    ],
)
def test_the_ways_that_opening_a_node_ends(why, simulated, level, words):
    finding = judge_opening("gpu", ["/dev/a ", f"/dev/b {why}"], simulated)
    assert finding.level == level
    assert words in f"{finding.message} {finding.remedy}"


@pytest.mark.parametrize(
    ("theirs", "level", "words"),
    [(105, "ok", "agrees"), (119, "warning", "10s behind"), (10, "error", "1m30s ahead of")],
)
def test_a_slow_answer_is_not_taken_for_a_wrong_clock(theirs, level, words):
    finding = judge_clock(100, theirs, 109)
    assert finding.level == level
    assert words in finding.message


def test_nvidias_way_into_containers_must_really_be_there(tmp_path, monkeypatch):
    def remedy(runtime, **info):
        host = {"platform": "", "architecture": "x64", "cpus": 1, "memory_bytes": 1}
        inventory = Inventory(**host, devices=(GPU,), nvidia_runtime=runtime)
        return toolkit(inventory, info, tmp_path).remedy

    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Install the NVIDIA Container Toolkit" in remedy("hook")
    (tmp_path / "nvidia-container-runtime-hook").touch(0o755)
    assert remedy("hook") is None

    assert "nvidia-ctk cdi generate" in remedy("cdi", CDISpecDirs=["/etc/cdi"])
    (tmp_path / "etc/cdi").mkdir(parents=True)
    (tmp_path / "etc/cdi/nvidia.yaml").write_text("kind: nvidia.com/gpu\ndevices: [{name: GPU-1}]")
    assert "features.cdi" in remedy("cdi")
    assert remedy("cdi", CDISpecDirs=["/etc/cdi"]) is None


CRASHING = """
import os
from agent.host.doctor.examine import examine
from agent.host.doctor.findings import ok

async def crashes(settings):
    yield ok("So far.")
    os.kill(os.getpid(), 9)

async def raises(settings):
    yield ok(str(1 / 0))

for name, finding in examine(None, 60, {"a": crashes, "b": raises}):
    print(name, finding.level, finding.message)
"""


def test_a_check_that_crashes_costs_no_other_finding():
    out = subprocess.check_output([sys.executable, "-c", CRASHING], text=True)
    first, second, third = out.splitlines()
    assert first == "a ok So far."
    assert second.startswith("a error The check's process")
    assert third.startswith("b error The check failed: ZeroDivisionError")
