import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from agent.devices import nvidia
from agent.devices.discovery import discover
from agent.devices.passthrough import passthrough
from agent.devices.simulated import Tree
from agent.protocol.devices import Device, DeviceOptions, Link
from tests.support.hosts import nvidia_host
from tests.support.nvml import GPU_IS_LOST

UUID = "GPU-00000000-0000-4000-8000-000000000000"


@pytest.fixture
def root(tmp_path, nvml):
    return nvidia_host(tmp_path, nvml)


def test_a_gpu(root):
    Tree(root).pci("0000:a1:00.1", (0x10DE, 0x22BA), 0x040300, "snd_hda_intel", 0)
    Tree(root).pci("0000:b0:00.0", (0x10DE, 0x22A3), 0x068000, "nvidia-nvswitch", 0)
    inventory = discover(root, DeviceOptions())
    assert len(inventory.devices) == 2
    assert inventory.devices[0] == Device(
        id="nvidia-a1",
        vendor="nvidia",
        model="NVIDIA H100 80GB HBM3",
        arch="sm90",
        aliases=("hopper",),
        memory_bytes=81559 << 20,
        pci="0000:a1:00.0",
        numa=0,
        uuid=UUID,
        nodes=("/dev/nvidia1",),
        shared_nodes=("/dev/nvidiactl", "/dev/nvidia-uvm"),
    )
    assert (inventory.drivers["nvidia"], inventory.drivers["cuda"]) == ("580.105.08", "13.0")


@pytest.mark.parametrize("call", ["handle", "bus_id", "uuid", "memory_mib"])
def test_a_lost_gpu_keeps_its_place(root, nvml, call):
    nvml.gpus[0][call] = GPU_IS_LOST
    nvml.save()
    lost, working = discover(root, DeviceOptions()).devices
    assert (lost.id, lost.model, lost.arch) == ("nvidia-a1", working.model, "sm90")
    assert (lost.fault, working.fault) == ("The GPU has fallen off the bus. Reboot the host.", None)


@pytest.mark.parametrize(
    ("code", "words"),
    [(9, "modprobe nvidia"), (12, "Install"), (18, "Reboot"), (4, "refused"), (999, "error 999")],
)
def test_when_nvml_does_not_start_every_gpu_says_why(root, nvml, code, words):
    nvml.system["driver"] = f"!{code}"
    nvml.save()
    Tree(root).file("proc/driver/nvidia/gpus/0000:a1:00.0/information", "Model: \t NVIDIA L4")
    devices = discover(root, DeviceOptions()).devices
    assert [device.model for device in devices] == ["NVIDIA L4", "NVIDIA GPU (10de:2330)"]
    assert all(words in device.fault for device in devices)


def test_values_that_a_gpu_does_not_give_are_omitted(root, nvml):
    nvml.gpus[0] |= {"name": "\udcf8", "memory_mib": "!3", "capability": "!13", "mig": "!3"}
    nvml.save()
    device = discover(root, DeviceOptions()).devices[0]
    assert (device.model, device.arch, device.memory_bytes) == ("NVIDIA GPU", "unknown", None)
    assert device.fault is None


def test_a_gpu_in_mig_mode_is_left_out_with_the_reason(root, nvml):
    nvml.gpus[0]["mig"] = 1
    nvml.save()
    inventory = discover(root, DeviceOptions())
    assert [device.id for device in inventory.devices] == ["nvidia-a2"]
    assert inventory.notes[0].startswith("nvidia-a1 is left out: it is in MIG mode.")


def test_gpus_are_found_without_a_pci_bus(root, nvml):
    shutil.rmtree(root / "sys")
    nvml.gpus[0]["handle"] = GPU_IS_LOST
    nvml.save()
    inventory = discover(root, DeviceOptions())
    assert [(device.id, device.fault) for device in inventory.devices] == [("nvidia-a2", None)]
    assert "fallen off the bus" in inventory.notes[0]


def test_nvlinks(tmp_path, nvml):
    nvidia_host(tmp_path, nvml, 4)
    first, second, third, fourth = nvml.gpus
    first["links"] = [third["bus_id"], "down", third["bus_id"]]
    third["links"] = [first["bus_id"]] * 2
    second["links"] = fourth["links"] = ["switch"] * 18
    nvml.save()
    assert discover(tmp_path, DeviceOptions()).links == (
        Link(kind="nvlink", devices=("nvidia-a2", "nvidia-a4"), width=18),
        Link(kind="nvlink", devices=("nvidia-a1", "nvidia-a3"), width=2),
    )


@pytest.mark.parametrize(
    ("runtime", "requests", "visible"),
    [
        (None, {}, "void"),
        ("hook", {"nvidia": (UUID,)}, UUID),
        ("cdi", {"cdi": (f"nvidia.com/gpu={UUID}",)}, "void"),
    ],
)
def test_the_ways_into_a_container(root, runtime, requests, visible):
    inventory = replace(discover(root, DeviceOptions()), nvidia_runtime=runtime)
    lease = passthrough(["nvidia-a1"], inventory, root)
    assert (lease.requests, lease.env["NVIDIA_VISIBLE_DEVICES"]) == (requests, visible)
    assert set(lease.nodes) == {"/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"}
    assert "CUDA_VISIBLE_DEVICES" not in lease.env


def test_a_simulated_host_uses_no_toolkit(root):
    assert discover(root, DeviceOptions(nvidia_runtime="cdi")).nvidia_runtime is None


def test_choosing_the_runtime(tmp_path, monkeypatch):
    def choice(**options):
        return nvidia.choose_runtime(tmp_path, DeviceOptions(**options), [UUID])

    tree = Tree(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    tree.file("etc/cdi/stale.yaml", "kind: nvidia.com/gpu\ndevices:\n- name: GPU-other")
    assert choice() is None
    tree.file("var/run/cdi/nvidia.yaml", f"kind: nvidia.com/gpu\ndevices:\n- name: {UUID}")
    assert choice() == "cdi"
    tree.place("bin/nvidia-container-runtime-hook").touch(0o755)
    assert choice() == "hook"
    assert choice(nvidia_runtime="cdi") == "cdi"


def test_a_real_host_without_the_toolkit_says_so(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    pci = nvidia.sysfs.pci_functions(root)
    devices = nvidia.discover(Path("/"), pci, DeviceOptions(), seconds=30).devices
    assert ["Container Toolkit" in device.fault for device in devices] == [True, True]
