import os
import stat
import subprocess
import sys

import pytest

from agent.devices.discovery import discover
from agent.devices.requests import request_for
from agent.devices.simulated import KINDS, simulate
from agent.protocol.devices import DeviceOptions
from agent.protocol.errors import UsageError


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_serves_its_own_name_and_says_that_it_is_simulated(tmp_path, kind):
    simulate(kind, tmp_path)
    inventory = discover(tmp_path, DeviceOptions())
    assert inventory.platform.startswith("Simulated host")
    assert request_for([kind], inventory).count == len(inventory.devices)
    assert not any(device.fault for device in inventory.devices)


def test_a_simulation_replaces_the_last_one(tmp_path):
    simulate("tpu-v5e-x8", tmp_path)
    simulate("amd-w7900-x2", tmp_path)
    assert [d.id for d in discover(tmp_path, DeviceOptions()).devices] == ["amd-13", "amd-23"]


def test_other_files_are_never_replaced(tmp_path):
    (tmp_path / "dev/project").mkdir(parents=True)
    with pytest.raises(UsageError, match="dev exists and is not simulated"):
        simulate("amd-w7900-x2", tmp_path)
    assert (tmp_path / "dev/project").is_dir()


def test_without_mknod_the_nodes_still_lead_to_a_device(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "mknod", refuse)
    simulate("amd-w7900-x2", tmp_path)
    assert stat.S_ISCHR((tmp_path / "dev/kfd").stat().st_mode)
    assert [device.fault for device in discover(tmp_path, DeviceOptions()).devices] == [None, None]


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        (["amd-w7900-x2"], 0, ""),
        (["amd-w7900"], 2, "Did you mean 'amd-w7900-x2'?"),
        ([], 2, "Usage"),
    ],
)
def test_the_command(tmp_path, kind, status, message):
    command = [sys.executable, "-m", "agent.devices.simulated", *kind, tmp_path / "host"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, (tmp_path / "host").exists()) == (status, status == 0)
    assert message in result.stderr
