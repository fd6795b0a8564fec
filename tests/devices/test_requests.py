import pytest

from agent.devices.discovery import discover
from agent.devices.requests import Request, Unmet, device_labels, request_for
from agent.protocol.devices import Device, DeviceOptions, Inventory
from tests.support.hosts import amd_host, nvidia_host, tpu_host


@pytest.fixture
def mixed(tmp_path, nvml):
    """Two W7900s, of which one is broken, and three H100s."""
    (nvidia_host(amd_host(tmp_path), nvml, 3) / "dev/dri/renderD128").unlink()
    return discover(tmp_path, DeviceOptions())


AMD = frozenset({"amd-13", "amd-23"})
NVIDIA = frozenset({"nvidia-a1", "nvidia-a2", "nvidia-a3"})


@pytest.mark.parametrize(
    ("labels", "count", "candidates"),
    [
        ("", 0, frozenset()),
        ("gpu", 1, AMD | NVIDIA),
        ("gpu-x2", 2, AMD | NVIDIA),
        ("gpu-x3", 3, NVIDIA),
        ("amd", 1, AMD),
        ("amd-gfx1100", 1, AMD),
        ("gfx1100", 1, AMD),
        ("rdna3", 1, AMD),
        ("AMD-W7900-X2", 2, AMD),
        ("radeon-pro-w7900", 1, AMD),
        ("gpu-x2 w7900 amd-x1", 2, AMD),
        ("nvidia-gpu", 1, NVIDIA),
        ("gpu-h100", 1, NVIDIA),
        ("nvidia-h100-x3", 3, NVIDIA),
        ("sm_90 hopper", 1, NVIDIA),
    ],
)
def test_requests(mixed, labels, count, candidates):
    assert {request_for(labels.split(), mixed)} == {Request(count, candidates)}


@pytest.mark.parametrize(
    ("labels", "label", "reason"),
    [
        ("amd-x4", "amd-x4", "needs 4 devices and the host has 2"),
        ("GPU-x3 amd", "GPU-x3", "needs 3 devices and the host has 2"),
        ("gpu-x4", "gpu-x4", "needs 4 devices and the host has 3 of one vendor"),
        ("amd h100", "h100", "matches no device that also matches 'amd'"),
    ],
)
def test_reasons(mixed, labels, label, reason):
    assert request_for(labels.split(), mixed) == Unmet(label, reason)


@pytest.mark.parametrize(
    "label",
    ["tpu", "amd-h100", "h10", "gfx110", "pro", "80gb", "gpu-x0", "-x2", "", "gpu-x" + "9" * 5000],
    ids=lambda label: label[:10],
)
def test_labels_that_name_nothing(mixed, label):
    assert request_for([label], mixed) == Unmet(label, "matches no label or device of the host")


@pytest.mark.parametrize(
    ("model", "shown", "others", "not_its"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100", "a100-80gb a100-sxm4-80gb", "a10 a100-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090", "rtx-4090 nvidia-4090", "rtx"),
        ("NVIDIA RTX A6000", "a6000", "rtx-a6000", "6000"),
        ("Tesla V100-SXM2-16GB", "v100", "tesla-v100", "sxm2"),
        ("NVIDIA L40S", "l40s", "gpu-l40s", "l4 l40"),
        ("NVIDIA GPU (10de:2330)", "nvidia", "gpu", "10de unknown"),
    ],
)
def test_model_names(model, shown, others, not_its):
    place = {"memory_bytes": None, "pci": "", "numa": None, "nodes": ()}
    device = Device(id="a", vendor="nvidia", model=model, arch="unknown", **place)
    host = Inventory(platform="", architecture="x64", cpus=1, memory_bytes=1, devices=(device,))
    assert shown in device_labels(host)
    assert request_for(others.split(), host) == Request(1, frozenset("a"))
    assert all(isinstance(request_for([label], host), Unmet) for label in not_its.split())


@pytest.mark.parametrize(
    ("label", "whole", "part"),
    [("tpu", 8, 1), ("v5e", 8, 1), ("tpu-x2", 8, 2), ("tpu-v5e-x3", 8, 4), ("tpu-x5", 8, 8)],
)
def test_tpu_requests_round_up(tmp_path, label, whole, part):
    tpu_host(tmp_path)
    for subslices, count in ((False, whole), (True, part)):
        inventory = discover(tmp_path, DeviceOptions(tpu_subslices=subslices))
        assert request_for([label], inventory).count == count


def test_tpu_requests_that_no_slice_meets(tmp_path):
    options = DeviceOptions(tpu_subslices=True, ignore=("tpu-00.04",))
    inventory = discover(tpu_host(tmp_path), options)
    assert request_for(["tpu-x5"], inventory).reason.endswith("largest slice has 4")
    assert isinstance(request_for(["gpu"], inventory), Unmet)
    assert "tpu-x7" not in device_labels(inventory)


def test_the_labels_of_a_host(tmp_path):
    names = ["amd", "gpu", "amd-w7900", "amd-gfx1100", "w7900", "gfx1100"]
    inventory = discover(amd_host(tmp_path), DeviceOptions())
    assert device_labels(inventory) == names + [f"{name}-x2" for name in names]
