"""Readings: each vendor's telemetry, its driver's list of users, and the kernel's log."""

import errno
import os

import pytest

from agent.devices.discovery import discover
from agent.devices.kernel_log import KEPT_LINES, KernelLog
from agent.devices.observer import Observer
from agent.devices.simulated import Tree
from agent.protocol.devices import DeviceOptions
from agent.protocol.health import Holder, Sign, Telemetry
from tests.support.faults import Faults
from tests.support.hosts import MI300X, amd_host, build_host, nvidia_host, tpu_host


async def read_all(root):
    devices = discover(root, DeviceOptions()).devices
    observer = Observer(root, 30)
    observer.follow(devices)
    return [await observer.read(device, idle=True) for device in devices]


async def test_amd_telemetry_is_in_base_units_and_sums_its_error_counters(tmp_path):
    faults = Faults(amd_host(tmp_path, 1))
    faults.load("amd-13", 512, percent=40)
    faults.sysfs("amd-13", "ras/umc_err_count", "ue: 1\nce: 7\nde: 0")
    faults.sysfs("amd-13", "ras/gfx_err_count", "ue: 2\nce: 0")
    (reading,) = await read_all(tmp_path)
    assert reading.telemetry == Telemetry(
        utilization=0.4,
        memory_used_bytes=512 << 20,
        temperature_celsius=34,
        power_watts=17,
        corrected_errors=7,
        uncorrected_errors=3,
    )


async def test_a_partition_does_not_claim_its_cards_load(tmp_path):
    telemetry = (await read_all(amd_host(tmp_path, 1, partitions=2, **MI300X)))[1].telemetry
    assert (telemetry.utilization, telemetry.memory_used_bytes) == (None, None)
    assert telemetry.temperature_celsius == 34


@pytest.mark.parametrize(
    ("name", "celsius", "watts"),
    [("amd-w7900-x2", 34, 17), ("amd-mi300x-x8", 40, 135), ("tpu-v4-8", None, None)],
)
async def test_described_hosts_are_idle_and_well(tmp_path, name, celsius, watts):
    readings = await read_all(build_host(name, tmp_path))
    assert {(reading.signals, reading.holders) for reading in readings} == {((), ())}
    telemetry = readings[0].telemetry
    assert (telemetry.temperature_celsius, telemetry.power_watts) == (celsius, watts)


async def test_what_nvml_does_not_give_is_absent(tmp_path, nvml):
    faults = Faults(nvidia_host(tmp_path, nvml, 1, busy=55, used_mib=3, corrected=4), nvml)
    faults.nvml("nvidia-a1", uncorrected=None, remap_failed=None, recovery=None, xids=None)
    (reading,) = await read_all(tmp_path)
    assert reading.signals == ()
    assert reading.telemetry == Telemetry(
        utilization=0.55,
        memory_used_bytes=3 << 20,
        temperature_celsius=29,
        power_watts=68.92,
        corrected_errors=4,
    )


async def test_nvml_names_holders_other_than_us_and_the_vendors_daemons(tmp_path, nvml):
    faults = Faults(nvidia_host(tmp_path, nvml), nvml)
    Tree(tmp_path).file("proc/70/comm", "nvidia-persiste")
    Tree(tmp_path).file("proc/71/comm", "python3")
    faults.nvml("nvidia-a1", compute_pids=f"70 71 {os.getpid()}", graphics_pids="72")
    held, free = await read_all(tmp_path)
    assert (held.holders, free.holders) == ((Holder(71, "python3"), Holder(72)), ())


async def test_kfd_names_those_with_memory_or_a_queue_on_the_gpu(tmp_path):
    tree = Tree(amd_host(tmp_path))
    tree.file("sys/class/kfd/kfd/proc/70/vram_1000", 4096)
    tree.file("sys/class/kfd/kfd/proc/70/vram_1001", 0)
    tree.file("sys/class/kfd/kfd/proc/71/queues/0/gpuid", 1001)
    assert [r.holders for r in await read_all(tmp_path)] == [(Holder(70),), (Holder(71),)]


async def test_the_accel_driver_names_a_chips_owner(tmp_path):
    Faults(tpu_host(tmp_path, "v4", 2, vfio=False)).accel(
        "tpu-00.05", is_device_owned=1, device_owner=70
    )
    assert [r.holders for r in await read_all(tmp_path)] == [(), (Holder(70),)]


async def test_a_busy_vfio_group_is_held_by_someone(tmp_path, monkeypatch):
    def open_as_vfio_would(path, flags, real=os.open):
        if str(path).endswith("/dev/vfio/1"):
            raise OSError(errno.EBUSY, "busy")
        return real(path, flags)

    tpu_host(tmp_path, "v5e", 2)
    monkeypatch.setattr(os, "open", open_as_vfio_would)
    assert [r.holders for r in await read_all(tmp_path)] == [(), (Holder(None),)]


AMD, XID = "amdgpu 0000:13:00.0:", "NVRM: Xid (PCI:0000:13:00):"
LINES = {
    f"{AMD} amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:0 vmid:3)": Sign.SUSPECT,
    f"{AMD} ring comp_1.0.1 timeout, signaled seq=1, emitted seq=3": Sign.SUSPECT,
    f"{AMD} amdgpu: MES failed to respond to msg=REMOVE_QUEUE": Sign.RESETTING,
    f"{AMD} amdgpu: GPU reset succeeded, trying to resume": None,
    f"{AMD} [drm] device wedged, but recovered through reset": Sign.RECOVERED,
    f"{AMD} amdgpu: GPU reset(3) failed with error -110": Sign.WEDGED,
    f"{AMD} amdgpu:  in process GPU reset begin pid 7": None,
    f"{XID} 31, pid=7, name=a Fatal b, Ch 00000008": None,
    f"{XID} 149, NETIR_LINK_EVT Nonfatal XC0 i0 Link 00": None,
    f"{XID} 149, NETIR_LINK_EVT Fatal   XC0 i0 Link 00": Sign.WEDGED,
    f"{XID} 999, one that is newer than we are": Sign.SUSPECT,
    f"audit: comm={XID} 79, spoken by another": None,
}


@pytest.mark.parametrize(("line", "sign"), LINES.items())
def test_what_a_line_of_the_kernel_means(tmp_path, line, sign):
    Faults(amd_host(tmp_path, 1)).kernel_says(line)
    log = KernelLog(tmp_path)
    log.catch_up()
    assert [signal.sign for signal in log.signals("0000:13:00.0")] == ([sign] if sign else [])
    assert log.lines("0000:13:00.0") == (f"[    0.001500] {line}",)


def test_a_flood_pushes_out_lines_and_no_signal(tmp_path):
    faults = Faults(amd_host(tmp_path, 1))
    faults.amdgpu_says("amd-13", "GPU reset(1) failed", *["[gfxhub] page fault"] * 1000)
    log = KernelLog(tmp_path)
    log.catch_up()
    signals = [(signal.sign, signal.sequence) for signal in log.signals("0000:13:00.0")]
    assert signals == [(Sign.WEDGED, 1), (Sign.SUSPECT, 1001)]
    assert len(log.lines("0000:13:00.0")) == KEPT_LINES
