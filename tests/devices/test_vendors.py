"""What every vendor's module promises."""

import re
import shutil
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from agent.devices.allocation import allocate
from agent.devices.discovery import discover
from agent.devices.passthrough import passthrough
from agent.devices.requests import device_labels, request_for
from agent.devices.vendors import BACKENDS
from agent.protocol.devices import DeviceOptions, Inventory, Passthrough
from tests.support.hosts import MI300X, amd_host, nvidia_host, rebind, tpu_host

OPTIONS = DeviceOptions(tpu_subslices=True)
HOSTS = {
    "google-accel": lambda root, nvml: tpu_host(root, "v4", 4, vfio=False),
    "google-vfio": lambda root, nvml: tpu_host(root, "7x", 4),
    "amd-whole": lambda root, nvml: amd_host(root, 4, hive_size=2),
    "amd-partitioned": lambda root, nvml: amd_host(root, 2, partitions=2, **MI300X),
    "nvidia": lambda root, nvml: nvidia_host(root, nvml, 4, links=["switch"]),
}


@pytest.fixture(params=HOSTS)
def root(request, tmp_path, nvml):
    return HOSTS[request.param](tmp_path, nvml)


def test_every_vendor_is_covered():
    assert {name.split("-")[0] for name in HOSTS} == set(BACKENDS)


def test_devices_are_whole_and_distinct(root):
    devices = discover(root, OPTIONS).devices
    assert [device.fault for device in devices] == [None] * 4
    assert len({device.id for device in devices}) == 4
    assert all(re.fullmatch(r"[a-z][a-z0-9.-]{4,15}", device.id) for device in devices)
    assert all(device.nodes and device.memory_bytes for device in devices)
    nodes = [node for device in devices for node in device.nodes]
    assert len(set(nodes)) == len(nodes)


def test_values_survive_json(root):
    inventory = discover(root, OPTIONS)
    lease = passthrough([inventory.devices[0].id], inventory, root)
    for kind, value in ((Inventory, inventory), (Passthrough, lease)):
        adapter = TypeAdapter(kind)
        assert adapter.validate_json(adapter.dump_json(value)) == value


def test_every_advertised_label_gets_a_lease_of_exactly_its_nodes(root):
    inventory = discover(root, OPTIONS)
    by_id = {device.id: device for device in inventory.devices}
    labels = device_labels(inventory)
    assert any(label.endswith("-x4") for label in labels)
    for label in labels:
        ids = allocate(request_for([label], inventory), inventory, set(by_id))
        assert len(ids) == (4 if label.endswith("-x4") else 1)
        expected = {node for id in ids for node in by_id[id].nodes + by_id[id].shared_nodes}
        assert set(passthrough(ids, inventory, root).nodes) == expected


def test_a_missing_node_breaks_only_its_device(root):
    first, *others = discover(root, OPTIONS).devices
    (root / first.nodes[-1].lstrip("/")).unlink()
    broken, *rest = discover(root, OPTIONS).devices
    assert broken.fault.startswith(f"{first.nodes[-1]} is missing. Reload")
    assert [replace(broken, fault=None), *rest] == [first, *others]


@pytest.mark.parametrize("driver", [None, "pci-stub"])
def test_a_device_without_its_driver_is_broken_and_not_absent(root, nvml, driver):
    before = discover(root, OPTIONS).devices
    address = before[-1].pci
    rebind(root, address, driver)
    # What the drivers forget of a device that leaves them:
    del nvml.gpus[3:]
    nvml.save()
    shutil.rmtree(root / "sys/class/accel/accel3", ignore_errors=True)
    for number in range(5 - sum(device.pci == address for device in before), 5):
        shutil.rmtree(root / f"sys/class/kfd/kfd/topology/nodes/{number}", ignore_errors=True)

    *working, broken = discover(root, OPTIONS).devices
    assert working == [device for device in before if device.pci != address]
    assert (broken.pci, broken.model, broken.arch) == (address, before[0].model, before[0].arch)
    assert address in broken.fault
    assert (driver or "No driver") in broken.fault


def test_an_ignored_device_leaves_the_others_ids_alone(root):
    first, *others = discover(root, OPTIONS).devices
    inventory = discover(root, replace(OPTIONS, ignore=(first.id.upper(),)))
    assert list(inventory.devices) == others
    assert all(first.id not in link.devices for link in inventory.links)
    assert inventory.notes == (f"{first.id} is left out: it is in devices.ignore.",)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00\x1b[2J 7\nsimd_count x", None])
def test_one_bad_file_costs_at_most_one_device(root, damage):
    before = discover(root, OPTIONS).devices
    files = [path for path in (root / "sys").rglob("*") if path.is_file()]
    assert len(files) >= 16
    for path in files:
        content = path.read_bytes()
        path.unlink()
        if damage is None:
            path.symlink_to(path)  # unreadable even for root
        else:
            path.write_bytes(damage)
        after = discover(root, OPTIONS).devices
        usable = {(device.id, device.nodes) for device in after if not device.fault}
        assert usable <= {(device.id, device.nodes) for device in before}, path
        assert len(usable) >= 3, path
        path.unlink()
        path.write_bytes(content)
