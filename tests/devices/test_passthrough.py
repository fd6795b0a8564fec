import os
import resource
from dataclasses import replace
from pathlib import Path

import pytest

from agent.devices.discovery import discover
from agent.devices.passthrough import grantable, is_reserved, passthrough
from agent.protocol.devices import DeviceOptions, Passthrough
from agent.protocol.errors import JobError
from tests.support.hosts import amd_host, tpu_host

NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void", "AMD_VISIBLE_DEVICES": "void"}


@pytest.fixture
def inventory(tmp_path):
    return replace(discover(amd_host(tmp_path), DeviceOptions()), memory_bytes=48 << 30)


def test_no_lease_overrides_what_an_image_presets(inventory, tmp_path):
    assert passthrough([], inventory, tmp_path) == Passthrough(env=NO_GPUS)


def test_an_amd_lease(inventory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lease = passthrough(["amd-23"], inventory, Path("."))
    assert lease.nodes == {
        "/dev/dri/renderD129": f"{tmp_path}/dev/dri/renderD129",
        "/dev/kfd": f"{tmp_path}/dev/kfd",
    }
    assert (lease.env, list(lease.ulimits)) == (NO_GPUS, ["memlock"])


def test_limits_are_lowered_only_where_nobody_may_raise_them():
    wanted = {"memlock": -1, "nofile": 1 << 40}
    assert grantable(wanted, "Name:\tsystemd\nCapBnd:\t000001ffffffffff") == wanted
    assert grantable(wanted, "") == wanted
    assert grantable(wanted, "CapBnd:\t000001fffeffffff") == {
        "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[1],
        "nofile": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    }
    assert grantable({"nofile": 64}, "CapBnd:\t0") == {"nofile": 64}


def run_with(engine, lease, image, script):
    output = engine.containers.run(
        image,
        ["sh", "-c", f"exec 2>&1; {script}; true"],
        devices=[f"{host}:{node}:rwm" for node, host in lease.nodes.items()],
        group_add=list(map(str, lease.groups)),
        ulimits=[{"Name": name, "Soft": n, "Hard": n} for name, n in lease.ulimits.items()],
        shm_size=lease.shm_bytes,
        environment=lease.env,
        network_mode="none",
        remove=True,
    )
    return output.decode().splitlines()


def test_the_kernel_holds_a_container_to_its_lease(engine, tmp_path):
    inventory = discover(tpu_host(tmp_path), DeviceOptions(tpu_subslices=True))
    other = (tmp_path / "dev/vfio/0").stat().st_rdev
    script = (
        "echo /dev/vfio/*; cat /dev/vfio/1;"
        f"mknod /dev/other c {os.major(other)} {os.minor(other)}; cat /dev/other"
    )
    lease = passthrough(["tpu-00.05"], inventory, tmp_path)
    listing, granted, forged = run_with(engine, lease, "fleet-test/busybox", script)
    assert listing == "/dev/vfio/1 /dev/vfio/vfio"
    assert granted.endswith("No such device or address")
    assert forged.endswith("Operation not permitted")


def test_an_image_that_is_not_root_can_open_its_gpu(engine, inventory, tmp_path):
    lease = passthrough(["amd-13"], inventory, tmp_path)
    for groups, error in ((lease.groups, "No such device or address"), ((), "Permission denied")):
        lines = run_with(
            engine, replace(lease, groups=groups), "fleet-test/nonroot", "cat /dev/kfd"
        )
        assert lines[0].endswith(error)


def test_groups_are_those_that_the_nodes_need(tmp_path):
    inventory = discover(tpu_host(tmp_path, count=1), DeviceOptions())
    assert passthrough(["tpu-00.04"], inventory, tmp_path).groups == ()
    node = tmp_path / "dev/vfio/0"
    node.unlink()
    node.touch(0o660)
    assert passthrough(["tpu-00.04"], inventory, tmp_path).groups == (node.stat().st_gid,)


def test_shared_memory_grows_with_the_lease_up_to_half_of_the_host(inventory, tmp_path):
    assert passthrough(["amd-13"], inventory, tmp_path).shm_bytes == 16 << 30
    assert passthrough(["amd-13", "amd-23"], inventory, tmp_path).shm_bytes == 24 << 30


def test_a_node_that_has_gone_since_discovery(inventory, tmp_path):
    (tmp_path / "dev/kfd").unlink()
    with pytest.raises(JobError, match=r"Cannot pass .*/dev/kfd to the job: No such file"):
        passthrough(["amd-13"], inventory, tmp_path)


def test_only_variables_that_widen_a_lease_are_reserved():
    assert all(map(is_reserved, [*NO_GPUS, "NVIDIA_MOFED", "DOCKER_RESOURCE_ANYTHING"]))
    assert not any(map(is_reserved, ["CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "DOCKER_HOST"]))
