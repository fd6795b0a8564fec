import shutil

import pytest

from agent.devices.discovery import discover
from agent.devices.simulated import Tree
from agent.protocol.devices import DeviceOptions, Link
from tests.support.hosts import MI250, MI300X, amd_host, build_host, pci_folder, rebind

NODES = "sys/class/kfd/kfd/topology/nodes"


def groups(root, kind):
    return [link.devices for link in discover(root, DeviceOptions()).links if link.kind == kind]


@pytest.mark.parametrize(
    ("version", "arch"),
    [(90010, "gfx90a"), (90402, "gfx942"), (100306, "gfx1036"), (120001, "gfx1201")],
)
def test_an_unlisted_card_works(tmp_path, version, arch):
    (device,) = discover(
        amd_host(tmp_path, 1, pci_id=0x7FFE, gfx_version=version), DeviceOptions()
    ).devices
    assert (device.model, device.arch, device.fault) == ("AMD GPU (1002:7ffe)", arch, None)


@pytest.mark.parametrize(
    ("written", "model"),
    [("AMD Instinct MI999\n", "AMD Instinct MI999"), ("\x1b[2J", "AMD GPU (1002:7ffe)")],
)
def test_an_unlisted_card_names_itself(tmp_path, written, model):
    amd_host(tmp_path, 1, pci_id=0x7FFE)
    (pci_folder(tmp_path, "0000:13:00.0") / "product_name").write_text(written)
    assert discover(tmp_path, DeviceOptions()).devices[0].model == model


def test_an_integrated_gpu_is_left_out_unless_asked_for(tmp_path):
    amd_host(tmp_path, 1, pci_id=0x1586, gfx_version=110501)
    inventory = discover(tmp_path, DeviceOptions())
    assert inventory.devices == ()
    assert "devices.integrated_gpus" in inventory.notes[0]
    assert discover(tmp_path, DeviceOptions(integrated_gpus=True)).devices[0].arch == "gfx1151"


def test_other_amd_functions_are_not_gpus(tmp_path):
    tree = Tree(amd_host(tmp_path, 1, partitions=2, **MI300X))
    tree.pci("0000:13:00.1", (0x1002, 0xAB30), 0x040300, "snd_hda_intel", 0)
    tree.pci("0000:12:00.0", (0x1002, 0x1479), 0x060400, "pcieport", 0)
    tree.pci("0000:01:00.0", (0x1002, 0x515E), 0x030000, "radeon", 0)
    devices = discover(tmp_path, DeviceOptions()).devices
    assert [(device.id, device.pci) for device in devices] == [
        ("amd-13-p0", "0000:13:00.0"),
        ("amd-13-p1", "0000:13:00.0"),
    ]


def test_cards_are_reported_when_amdgpu_is_not_loaded(tmp_path):
    shutil.rmtree(amd_host(tmp_path) / "sys/class/kfd")
    rebind(tmp_path, "0000:13:00.0", None)
    rebind(tmp_path, "0000:23:00.0", "vfio-pci")
    unbound, lent = discover(tmp_path, DeviceOptions()).devices
    assert "modprobe amdgpu" in unbound.fault
    assert "bound to vfio-pci" in lent.fault
    assert "devices.ignore" in lent.fault


def test_an_unreadable_partition_is_broken_and_the_rest_keep_their_ids(tmp_path):
    (amd_host(tmp_path, 1, partitions=4, **MI300X) / NODES / "2/properties").unlink()
    devices = discover(tmp_path, DeviceOptions()).devices
    assert [device.id for device in devices if not device.fault] == [
        "amd-13-p0",
        "amd-13-p2",
        "amd-13-p3",
    ]
    assert "no compute node" in devices[1].fault


def test_the_driver_version(tmp_path):
    assert discover(amd_host(tmp_path), DeviceOptions()).drivers["amdgpu"] == "in-tree"
    Tree(tmp_path).file("sys/module/amdgpu/version", "6.14.14")
    assert discover(tmp_path, DeviceOptions()).drivers["amdgpu"] == "6.14.14"


def test_the_dies_of_an_mi250_are_closer_than_the_rest_of_the_hive(tmp_path):
    tree = Tree(amd_host(tmp_path, 3, hive_size=3, **MI250))
    for link, (a, b, weight, bandwidth) in enumerate(
        [(1, 2, 15, 50_000), (1, 3, 30, 0), (2, 3, 15, 200_000)]
    ):
        folder = f"{NODES}/{a}/io_links/{link}"
        tree.properties(folder, type=11, node_to=b, weight=weight, max_bandwidth=bandwidth)
    assert discover(tmp_path, DeviceOptions()).links == (
        Link(kind="xgmi", devices=("amd-13", "amd-23", "amd-33")),
        Link(kind="xgmi", devices=("amd-13", "amd-23")),
        Link(kind="xgmi", devices=("amd-23", "amd-33"), width=4),
    )


def test_the_hives_of_an_outside_host(tmp_path):
    assert groups(build_host("amd-mi210-x8", tmp_path), "xgmi") == [
        ("amd-03", "amd-26", "amd-43", "amd-63"),
        ("amd-83", "amd-a3", "amd-c3", "amd-e3"),
    ]


def test_the_partitions_of_an_outside_host(tmp_path):
    assert groups(build_host("amd-mi308x-cpx", tmp_path), "partition") == [
        tuple(f"{gpu}-p{n}" for n in range(4)) for gpu in ("amd-0a", "amd-0001.0b")
    ]
