import os
import subprocess
import sys

import pytest

from agent.devices.discovery import discover
from agent.devices.simulated import Tree
from agent.protocol.devices import DeviceOptions, Link
from agent.protocol.errors import UsageError
from tests.support.hosts import (
    amd_host,
    build_host,
    describe_host,
    nvidia_host,
    pci_folder,
    tpu_host,
)


@pytest.mark.parametrize(
    "name",
    [
        "cpu-only",
        "tpu-v4-8",
        "tpu-v5e-8",
        "amd-w7900-x2",
        "amd-mi210-x8",
        "amd-mi300x-x8",
        "amd-mi308x-cpx",
    ],
)
def test_outside_hosts_give_what_they_expect_and_no_decoy(name, tmp_path):
    host = describe_host(name)
    devices = discover(build_host(host, tmp_path), DeviceOptions()).devices
    for device, expected in zip(devices, host["expect"], strict=True):
        for key in ("vendor", "model", "arch", "memory_bytes", "pci", "numa"):
            assert getattr(device, key) == expected[key]
        assert list(device.nodes) == expected["nodes"]
        assert list(device.shared_nodes) == host["shared_nodes"]
        assert device.uuid == expected.get("unique_id")
        assert device.fault is None


def test_vendors_share_a_host(tmp_path, nvml):
    root = nvidia_host(amd_host(tpu_host(tmp_path, count=1), 1), nvml, 1)
    inventory = discover(root, DeviceOptions())
    assert [device.id for device in inventory.devices] == ["tpu-00.04", "amd-13", "nvidia-a1"]
    assert set(inventory.drivers) == {"linux", "vfio-pci", "amdgpu", "nvidia", "cuda"}


def test_the_machine_is_read_under_the_root(tmp_path):
    tree = Tree(tmp_path)
    tree.file("sys/class/dmi/id/product_name", "Rack 9000")
    tree.file("sys/devices/system/node/node0/cpulist", "0-3,8")
    tree.file("sys/devices/system/node/node1/cpulist", "4-7")
    tree.file("proc/meminfo", "MemTotal:       2048 kB\nMemFree: 1 kB")
    tree.file("proc/cpuinfo", "processor\t: 0\nmodel name\t: Fast Chip 64\nstepping\t: 1")
    tree.file("proc/sys/kernel/osrelease", "6.8.0-test")
    inventory = discover(tmp_path, DeviceOptions())
    assert (inventory.platform, inventory.cpu_model) == ("Rack 9000", "Fast Chip 64")
    assert (inventory.cpus, inventory.memory_bytes) == (9, 2 << 20)
    assert inventory.numa_cpus == {0: "0-3,8", 1: "4-7"}
    assert inventory.drivers == {"linux": "6.8.0-test"}

    tree.file("sys/devices/system/cpu/online", "0-5")
    assert discover(tmp_path, DeviceOptions()).cpus == 6


def test_an_empty_tree_is_this_machine_without_devices(tmp_path):
    inventory = discover(tmp_path, DeviceOptions())
    assert inventory.devices == ()
    assert inventory.cpus == os.cpu_count()
    assert inventory.memory_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_a_missing_root_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"host\.root is .*nowhere, which is not a folder"):
        discover(tmp_path / "nowhere", DeviceOptions())


@pytest.mark.parametrize("name", ["amd-23", "0000:23:00.0", "23:00.0", "5100000000000001"])
def test_ignore_takes_ids_addresses_and_uuids(tmp_path, name):
    inventory = discover(amd_host(tmp_path), DeviceOptions(ignore=(name,)))
    assert [device.id for device in inventory.devices] == ["amd-13"]


def test_an_ignore_that_matches_nothing_is_noted(tmp_path):
    inventory = discover(amd_host(tmp_path), DeviceOptions(ignore=("amd23",)))
    assert len(inventory.devices) == 2
    assert inventory.notes == (
        "devices.ignore lists 'amd23', which matches no device. Did you mean 'amd-23'?",
    )


def test_cards_behind_one_pcie_switch_are_linked(tmp_path):
    tree = Tree(amd_host(tmp_path, 3))
    for address in ("0000:13:00.0", "0000:33:00.0"):
        behind = f"sys/devices/pci0000:00/0000:00:01.1/{address}"
        pci_folder(tmp_path, address).rename(tree.place(behind))
        (tmp_path / "sys/bus/pci/devices" / address).unlink()
        tree.link(f"sys/bus/pci/devices/{address}", behind)
    links = discover(tmp_path, DeviceOptions()).links
    assert links == (Link(kind="pcie", devices=("amd-13", "amd-33")),)


@pytest.mark.parametrize(("gpus", "printed"), [(0, "2 False"), (1, "3 True")])
def test_nvml_is_loaded_only_on_nvidia_hosts(tmp_path, nvml, gpus, printed):
    program = (
        "import sys, pathlib; from agent.devices.discovery import DeviceOptions, discover;"
        "devices = discover(pathlib.Path(sys.argv[1]), DeviceOptions()).devices;"
        "print(sum(not device.fault for device in devices), 'pynvml' in sys.modules)"
    )
    root = nvidia_host(amd_host(tmp_path), nvml, gpus)
    output = subprocess.check_output([sys.executable, "-c", program, root], text=True)
    assert output.strip() == printed
