from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.devices.allocation import allocate
from agent.devices.discovery import discover
from agent.devices.requests import request_for
from agent.protocol.devices import DeviceOptions
from tests.support.hosts import MI300X, amd_host, nvidia_host, tpu_host


def pick(inventory, label, free=None):
    """Devices go by their position in the inventory."""
    ids = [device.id for device in inventory.devices]
    idle = set(ids) if free is None else {ids[position] for position in free}
    chosen = allocate(request_for([label], inventory), inventory, idle)
    return chosen and [ids.index(id) for id in chosen]


def test_no_devices_are_always_free(tmp_path):
    inventory = discover(tmp_path, DeviceOptions())
    assert allocate(request_for([], inventory), inventory, set()) == ()


@pytest.mark.parametrize("hive_size", [4, 0], ids=["xgmi", "numa"])
@pytest.mark.parametrize(
    ("label", "free", "chosen"),
    [
        ("gpu", None, [0]),
        ("gpu", [0, 1, 2, 3, 5, 6, 7], [5]),
        ("gpu-x2", [0, 1, 2, 3, 5, 6, 7], [5, 6]),
        ("gpu-x2", [0, 1, 2, 6, 7], [6, 7]),
        ("gpu-x2", [3, 4, 5], [4, 5]),
        ("gpu-x4", [1, 2, 3, 4, 5, 6, 7], [4, 5, 6, 7]),
        ("gpu-x4", [2, 3, 4, 5], [2, 3, 4, 5]),
        ("gpu-x4", [2, 3, 4], None),
    ],
)
def test_two_groups_of_four(tmp_path, hive_size, label, free, chosen):
    inventory = discover(amd_host(tmp_path, 8, hive_size=hive_size), DeviceOptions())
    assert pick(inventory, label, free) == chosen


def test_nvlink_outranks_numa(tmp_path, nvml):
    nvidia_host(tmp_path, nvml, 6)
    for a, b, width in ((0, 1, 1), (2, 5, 2)):
        nvml.gpus[a]["links"] = [nvml.gpus[b]["bus_id"]] * width
        nvml.gpus[b]["links"] = [nvml.gpus[a]["bus_id"]] * width
    nvml.save()
    inventory = discover(tmp_path, DeviceOptions())
    assert pick(inventory, "gpu-x2") == [2, 5]
    assert pick(inventory, "gpu") == [4]


def test_a_broken_device_is_never_free(tmp_path):
    (amd_host(tmp_path) / "dev/dri/renderD128").unlink()
    inventory = discover(tmp_path, DeviceOptions())
    assert (pick(inventory, "gpu"), pick(inventory, "gpu-x2")) == ([1], None)


def test_vendors_never_mix_and_models_only_if_they_must(tmp_path, nvml):
    inventory = discover(nvidia_host(amd_host(tmp_path), nvml, 3), DeviceOptions())
    devices = list(inventory.devices)
    devices[3] = replace(devices[3], model="NVIDIA L4")
    inventory = replace(inventory, devices=tuple(devices))
    assert pick(inventory, "gpu-x2", [1, 2]) is None
    assert pick(inventory, "gpu-x2", [1, 2, 3, 4]) == [2, 4]
    assert pick(inventory, "gpu-x2", [1, 2, 3]) == [2, 3]


@pytest.mark.parametrize(
    ("subslices", "label", "free", "chosen"),
    [
        (False, "tpu", None, list(range(8))),
        (False, "tpu", range(7), None),
        (True, "tpu", [0, 1, 2, 3, 4, 5, 7], [7]),
        (True, "tpu-x2", [0, 1, 2, 3, 6, 7], [6, 7]),
        (True, "tpu-x2", [1, 2, 5, 6], None),
        (True, "tpu-x3", [1, 2, 3, 4, 5, 6, 7], [4, 5, 6, 7]),
        (True, "tpu-x4", [2, 3, 4, 5], None),
    ],
)
def test_only_legal_tpu_slices(tmp_path, subslices, label, free, chosen):
    inventory = discover(tpu_host(tmp_path), DeviceOptions(tpu_subslices=subslices))
    assert pick(inventory, label, free) == chosen


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    root = amd_host(tmp_path_factory.mktemp("cpx"), 8, partitions=8, hive_size=8, **MI300X)
    return discover(root, DeviceOptions())


@given(taken=st.sets(st.integers(0, 63)), count=st.integers(1, 40))
def test_partitions_come_from_as_few_gpus_as_possible(partitioned, taken, count):
    free = set(range(64)) - taken
    chosen = pick(partitioned, f"gpu-x{count}", free)
    if count > len(free):
        assert chosen is None
        return
    assert len(set(chosen) & free) == len(chosen) == count
    room = Counter(position // 8 for position in free)
    sizes = sorted(room.values(), reverse=True)
    fewest = next(n for n in range(1, 9) if sum(sizes[:n]) >= count)
    used = {position // 8 for position in chosen}
    assert len(used) == fewest
    if fewest == 1:
        assert room[used.pop()] == min(size for size in sizes if size >= count)
