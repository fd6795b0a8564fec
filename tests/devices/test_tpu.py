import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent.devices.discovery import discover
from agent.devices.passthrough import passthrough
from agent.devices.requests import tpu_slices
from agent.devices.simulated import Tree
from agent.protocol.devices import DeviceOptions, TpuSlice
from agent.protocol.errors import UsageError
from tests.support.hosts import build_host, pci_folder, tpu_host

CHIPS = [f"tpu-00.{slot:02x}" for slot in range(4, 12)]


def slices(root, **options):
    """The legal sets of more than one chip, as strings of chip numbers."""
    found = tpu_slices(discover(root, DeviceOptions(tpu_subslices=True, **options)))
    return {"".join(str(CHIPS.index(id)) for id in chips) for chips in found if len(chips) > 1}


@pytest.mark.parametrize(
    ("arch", "count", "vfio", "gib", "last_nodes", "type_name", "topology"),
    [
        ("v4", 4, False, 32, ("/dev/accel3",), "v4-8", "2x2x1"),
        ("v4", 4, True, 32, ("/dev/vfio/3",), "v4-8", "2x2x1"),
        ("v5e", 8, True, 16, ("/dev/vfio/7",), "v5litepod-8", "2x4"),
        ("v5p", 4, True, 95, ("/dev/vfio/3",), "v5p-8", "2x2x1"),
        ("v6e", 1, True, 32, ("/dev/vfio/0",), "v6e-1", "1x1"),
        ("7x", 4, True, 192, ("/dev/vfio/6", "/dev/vfio/7"), "tpu7x-8", "2x2x1"),
    ],
)
def test_generations(tmp_path, arch, count, vfio, gib, last_nodes, type_name, topology):
    inventory = discover(tpu_host(tmp_path, arch, count, vfio), DeviceOptions())
    last = inventory.devices[-1]
    assert [device.id for device in inventory.devices] == CHIPS[:count]
    assert (last.arch, last.memory_bytes >> 30, last.nodes) == (arch, gib, last_nodes)
    assert last.pci.endswith(".0")
    assert last.shared_nodes == (("/dev/vfio/vfio",) if vfio else ())
    env = passthrough(CHIPS[:count], inventory, tmp_path).env
    assert (env["TPU_ACCELERATOR_TYPE"], env["TPU_TOPOLOGY"]) == (type_name, topology)
    assert env["TPU_SKIP_MDS_QUERY"] == "true"
    assert "TPU_CHIPS_PER_PROCESS_BOUNDS" not in env


@pytest.mark.parametrize(
    ("pci_id", "arch"),
    [(0x5E, "v4"), (0x63, "v5e"), (0x62, "v5p"), (0x6F, "v6e"), (0x76, "7x"), (0x42, None)],
)
def test_pci_ids(tmp_path, pci_id, arch):
    Tree(tmp_path).pci("0000:00:04.0", (0x1AE0, pci_id), 0xFF0000, "vfio-pci", 0)
    devices = discover(tmp_path, DeviceOptions()).devices
    assert [device.arch for device in devices] == ([arch] if arch else [])


def test_a_subslice_gets_bounds_and_no_selector(tmp_path):
    inventory = discover(tpu_host(tmp_path), DeviceOptions(tpu_subslices=True))
    env = passthrough(CHIPS[2:4], inventory, tmp_path).env
    assert env["TPU_CHIPS_PER_PROCESS_BOUNDS"] == env["TPU_CHIPS_PER_HOST_BOUNDS"] == "1,2,1"
    assert env["TPU_PROCESS_BOUNDS"] == env["TPU_HOST_BOUNDS"] == "1,1,1"
    assert not [name for name in env if name.startswith("TPU_VISIBLE")]


def test_an_accel_chip_is_found_by_its_link_and_its_iommu_group_is_no_node(tmp_path):
    tree = Tree(tpu_host(tmp_path, "v4", 1, vfio=False))
    folder = "sys/devices/pci0000:00/0000:00:04.0"
    (tmp_path / "sys/class/accel/accel0/pci_address").unlink()
    tree.link("sys/class/accel/accel0/device", folder)
    tree.link(f"{folder}/iommu_group", "sys/kernel/iommu_groups/5")
    assert discover(tmp_path, DeviceOptions()).devices[0].nodes == ("/dev/accel0",)


def test_half_a_7x_chip_is_broken(tmp_path):
    (tpu_host(tmp_path, "7x", 2) / "sys/bus/pci/devices/0000:00:04.0").unlink()
    half, whole = discover(tmp_path, DeviceOptions()).devices
    assert (half.id, whole.fault) == (CHIPS[0], None)
    assert "Restart the VM" in half.fault


def test_without_the_vfio_control_node_no_chip_works(tmp_path):
    (tpu_host(tmp_path) / "dev/vfio/vfio").unlink()
    devices = discover(tmp_path, DeviceOptions()).devices
    assert ["/dev/vfio/vfio is missing" in device.fault for device in devices] == [True] * 8


def test_slices_are_aligned(tmp_path):
    assert slices(tpu_host(tmp_path)) == {"01", "23", "45", "67", "0123", "4567", "01234567"}


def test_pairs_stay_within_a_numa_node(tmp_path):
    tpu_host(tmp_path, count=4)
    for address in ("0000:00:05.0", "0000:00:07.0"):
        (pci_folder(tmp_path, address) / "numa_node").write_text("1\n")
    assert slices(tmp_path) == {"02", "13", "0213"}


def test_the_operator_can_order_the_chips(tmp_path):
    order = (CHIPS[0], CHIPS[3], CHIPS[1], CHIPS[2])
    assert slices(tpu_host(tmp_path, count=4), tpu_chip_order=order) == {"03", "12", "0312"}
    with pytest.raises(UsageError, match=r"must list every chip: tpu-00\.04, "):
        slices(tmp_path, tpu_chip_order=order[:3])


def test_an_ignored_chip_takes_its_slices_with_it(tmp_path):
    assert slices(tpu_host(tmp_path), ignore=(CHIPS[1],)) == {"23", "45", "67", "4567"}
    with pytest.raises(UsageError, match="tpu_subslices = true"):
        discover(tmp_path, DeviceOptions(ignore=(CHIPS[1],)))
    assert discover(tmp_path, DeviceOptions(ignore=tuple(CHIPS))).devices == ()


def test_no_pairs_are_guessed_once_a_chip_has_vanished(tmp_path):
    shutil.rmtree(pci_folder(tpu_host(tmp_path), "0000:00:05.0"))
    assert slices(tmp_path) == set()


def test_the_slice_of_an_outside_host(tmp_path):
    found = discover(build_host("tpu-v5e-8", tmp_path), DeviceOptions()).tpu_slice
    assert found == TpuSlice(type="v5litepod-8", topology="2x4", hosts=1, worker=0)


class Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path == "/tpu-env" and self.headers["Metadata-Flavor"] == "Google"
        self.send_response(200 if known else 404)
        self.end_headers()
        self.wfile.write(
            b"ACCELERATOR_TYPE: 'v4-32'\nTOPOLOGY: '2x2x4'\nHOST_BOUNDS: '1,1,4'\nWORKER_ID: '3'\n"
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def metadata():
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.timeout = 30
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        thread.join()


def test_the_slice_comes_from_the_configured_url(tmp_path, metadata):
    root = tpu_host(tmp_path, "v4", 4)
    assert discover(root, DeviceOptions()).tpu_slice is None
    inventory = discover(root, DeviceOptions(tpu_metadata_url=f"{metadata}/tpu-env"))
    assert inventory.tpu_slice == TpuSlice(type="v4-32", topology="2x2x4", hosts=4, worker=3)
    assert passthrough(CHIPS[:4], inventory, root).env["TPU_ACCELERATOR_TYPE"] == "v4-8"


def test_a_failing_url_is_noted_and_the_local_copy_serves(tmp_path, metadata):
    Tree(tpu_host(tmp_path)).file("home/tpu-runtime/tpu-env", 'ACCELERATOR_TYPE="v5litepod-8"\r')
    inventory = discover(tmp_path, DeviceOptions(tpu_metadata_url=f"{metadata}/other"))
    assert inventory.tpu_slice.type == "v5litepod-8"
    assert "404" in inventory.notes[0]


def test_the_url_must_be_http():
    with pytest.raises(ValueError, match="must start with http"):
        DeviceOptions(tpu_metadata_url="metadata/tpu-env")
