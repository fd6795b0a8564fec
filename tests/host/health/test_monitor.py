"""Leases, and each fault that takes a device out of service."""

import asyncio
import threading

import pytest

from agent.devices import locks
from agent.protocol.errors import JobError, UsageError
from tests.support.faults import blocking
from tests.support.hosts import MI300X, pci_folder, rebind
from tests.support.nvml import GPU_IS_LOST, HANG

A, B = "amd-13", "amd-23"
N1, N2 = "nvidia-a1", "nvidia-a2"


async def test_a_healthy_device_is_free_again_when_finish_returns(host):
    host.has("amd")
    monitor = await host.start(watch=False)
    one, two, none = await asyncio.gather(*(monitor.take(job, ["gpu"]) for job in "123"))
    assert (one.devices, two.devices, none) == ([A], [B], None)
    assert set(one.passthrough.nodes) == {"/dev/kfd", "/dev/dri/renderD128"}
    assert await monitor.take("1", ["gpu"]) is one
    assert monitor.status()[B].job == "2"
    changes = host.changes
    assert await monitor.take("3", ["gpu"]) is None
    assert host.changes == changes  # or a caller that asks again on each change would spin

    assert await monitor.finish("1", failed=False) is None
    monitor.give_back("2")
    monitor.give_back("2")
    assert host.states() == {A: "free", B: "free"}
    assert host.changes > changes
    assert (await monitor.take("4", [])).devices == []
    with pytest.raises(JobError, match="tpu"):
        await monitor.take("5", ["tpu"])


async def test_a_lease_that_is_given_up_during_its_check_leaves_nothing(host):
    host.has("amd")
    monitor = await host.start(watch=False)
    given_back, cancelled = (asyncio.create_task(monitor.take(job, ["gpu"])) for job in "12")
    await asyncio.sleep(0)
    assert host.states() == {A: "leased", B: "leased"}
    monitor.give_back("1")
    cancelled.cancel()
    await asyncio.wait([given_back, cancelled])
    assert given_back.result() is None
    assert host.states() == {A: "free", B: "free"}


async def test_another_agents_job_is_not_taken_for_a_leak(host):
    faults = host.has("amd")
    lock = locks.acquire(host.root, [A])
    faults.load(A, 9000)
    monitor = await host.start(settle_seconds=0.001)
    await host.read_again(A)
    assert monitor.status()[A].reason == "another agent holds it"
    lock.release()


LASTING = {
    "xid-event": ("nvidia", lambda f: f.xid(N1, 48, log=False), "Xid 48, a double-bit"),
    "xid-line": ("nvidia", lambda f: f.xid(N1, 79, event=False), "Xid 79, the GPU fell off"),
    "nvlink": ("nvidia", lambda f: f.xid(N1, 145, "RLW_RXPIPE Fatal XC0 i0"), "fatal NVLink"),
    "nvidia-ecc": ("nvidia", lambda f: f.uncorrectable_errors(N1, 2), "rose from 0 to 2"),
    "amd-ecc": ("amd", lambda f: f.uncorrectable_errors(A, 1), "rose from 0 to 1"),
    "amd-reset": ("amd", lambda f: f.amdgpu_says(A, "GPU reset(2) failed"), "A reset failed"),
}


@pytest.mark.parametrize(("kind", "inject", "evidence"), LASTING.values(), ids=LASTING)
async def test_a_fault_ends_the_job_and_lasts_until_release(host, kind, inject, evidence):
    faults = host.has(kind)
    sick, well = faults.devices
    monitor = await host.start()
    assert (await monitor.take("job", ["gpu"])).devices == [sick]
    inject(faults)
    await host.until(lambda: host.gone_bad)
    await host.read_again(sick)
    fault = await monitor.finish("job", failed=True)
    assert host.gone_bad == [("job", fault)]
    assert fault.device == sick
    assert evidence in fault.reason

    monitor = await host.start()
    assert host.states() == {sick: "quarantined", well: "free"}
    assert evidence in monitor.status()[sick].reason
    assert f"agent release {sick}" in monitor.status()[sick].reason
    assert await monitor.take("pair", ["gpu-x2"]) is None
    assert (await monitor.release(sick.upper())).state == "free"
    await host.start()
    assert host.states() == {sick: "free", well: "free"}


PASSING = {
    "lost": ("nvidia", "nvml", {"all": GPU_IS_LOST}, {"all": None}, "off the bus", True),
    "remap": ("nvidia", "nvml", {"remap_pending": 1}, {"remap_pending": 0}, "remapped", False),
    "recovery": ("nvidia", "nvml", {"recovery": 2}, {"recovery": 0}, "for a reboot", False),
    "dead-tpu": ("tpu", "accel", {"status": "DEAD"}, {"status": "ALIVE"}, "is DEAD", True),
    "bad-page": (
        *("amd", "sysfs"),
        {"file": "ras/gpu_vram_bad_pages", "value": "0x00000001 : 0x00001000 : P"},
        {"file": "ras/gpu_vram_bad_pages", "value": "0x00000001 : 0x00001000 : R"},
        *("bad page", False),
    ),
}


@pytest.mark.parametrize("case", PASSING)
async def test_a_quarantine_ends_with_its_passing_cause(host, case):
    kind, method, ill, well, evidence, fatal = PASSING[case]
    faults = host.has("tpu", "v4", 4, vfio=False) if kind == "tpu" else host.has(kind)
    monitor = await host.start(busy_seconds=60 if kind == "tpu" else 0.02)
    sick = (await monitor.take("job", [kind])).devices[0]
    getattr(faults, method)(sick, **ill)
    assert bool(await monitor.finish("job", failed=True)) is fatal
    assert evidence in await host.becomes(sick, "quarantined")
    assert list(host.states().values()).count("quarantined") == 1
    assert (await monitor.release(sick)).state == "quarantined"
    getattr(faults, method)(sick, **well)
    await host.becomes(sick, "free")


async def test_a_fault_between_readings_is_caught_before_the_lease(host):
    faults = host.has("nvidia")
    monitor = await host.start(watch=False)
    faults.nvml(N1, remap_failed=1)
    assert (await monitor.take("job", ["gpu"])).devices == [N2]
    assert "Replace the GPU" in monitor.status()[N1].reason
    assert host.gone_bad == []


async def test_an_unused_lease_is_swapped_when_its_device_goes_bad(host):
    host.has("amd")
    monitor = await host.start(watch=False)
    assert (await monitor.take("job", ["gpu"])).devices == [A]
    await monitor.quarantine(A, "")
    assert (await monitor.take("job", ["gpu"])).devices == [B]


async def test_a_fault_has_the_kernels_lines_for_its_device_and_time(host):
    faults = host.has("amd")
    monitor = await host.start(watch=False)
    faults.amdgpu_says(A, "from an earlier job")
    await monitor.take("job", ["gpu"])
    faults.amdgpu_says(B, "about a neighbour")
    faults.failed_reset(A)
    fault = await monitor.finish("job", failed=True)
    assert fault.reason == "amd-13 failed: A reset failed."
    assert fault.kernel_lines == (
        "[    0.004500] amdgpu 0000:13:00.0: amdgpu: GPU reset begin!",
        "[    0.006000] amdgpu 0000:13:00.0: amdgpu: GPU reset(1) failed",
    )


async def test_what_a_job_does_never_takes_a_device_out(host):
    faults = host.has("nvidia", 1)
    await host.start(watch=False)
    for xid in (13, 31, 43, 45, 68, 109):
        await host.monitor.take("job", ["gpu"])
        faults.xid(N1, xid)
        assert await host.monitor.finish("job", failed=True) is None
        assert host.states() == {N1: "free"}


async def test_a_contained_error_explains_a_failure_and_spares_the_device(host):
    faults = host.has("nvidia", 1)
    monitor = await host.start()
    for failed in (True, False):
        await monitor.take("job", ["gpu"])
        faults.xid(N1, 94)
        await host.read_again(N1)
        assert bool(await monitor.finish("job", failed)) is failed
    faults.xid(N1, 94)
    assert await host.job(failed=True) is None
    assert (host.states(), host.gone_bad) == ({N1: "free"}, [])


async def test_a_reset_holds_the_device_until_it_succeeds(host):
    faults = host.has("amd")
    await host.start()
    faults.amdgpu_says(A, "ring gfx_0.0.0 timeout, signaled seq=7", "GPU reset begin!")
    assert "reset began" in await host.becomes(A, "checking")
    await host.start(settle_seconds=0.05)
    assert "not recovered" in await host.becomes(A, "quarantined")
    faults.amdgpu_says(A, "GPU reset(1) succeeded!")
    await host.becomes(A, "free")


async def test_a_reboot_cures_a_wedged_device_and_not_a_damaged_one(host):
    faults = host.has("nvidia")
    await host.start(watch=False)
    faults.xid(N1, 119)
    faults.xid(N2, 95)
    await host.start(watch=False)
    assert host.states() == {N1: "quarantined", N2: "quarantined"}
    faults.reboot()
    await host.start(watch=False)
    assert host.states() == {N1: "free", N2: "quarantined"}
    faults.xid(N1, 79, event=False)  # the new log's numbers start again
    await host.start(watch=False)
    assert host.states()[N1] == "quarantined"


async def test_a_resumed_job_hears_of_a_fault_from_while_no_daemon_ran(host):
    faults = host.has("amd")
    await host.start(watch=False)
    faults.uncorrectable_errors(A, 3)
    faults.load(B, 9000)
    monitor = await host.start(resume={"1": [A], "2": [B, "amd-ignored-since"]})
    await host.until(lambda: host.gone_bad)
    assert [job for job, _ in host.gone_bad] == ["1"]
    assert host.states() == {A: "quarantined", B: "leased"}
    faults.load(B, 28)
    assert await monitor.finish("2", failed=False) is None
    assert host.states()[B] == "free"


@pytest.mark.parametrize("kind", ["amd", "nvidia"])
async def test_memory_gets_time_to_drain_and_is_then_a_leak(host, kind):
    faults = host.has(kind, 1)
    (id,) = faults.devices
    monitor = await host.start()
    await monitor.take("job", ["gpu"])
    faults.load(id, 20 << 10)
    assert await monitor.finish("job", failed=False) is None
    assert host.states() == {id: "checking"}
    await host.start(settle_seconds=0.05)
    assert "20.0 GiB of its memory" in await host.becomes(id, "quarantined")
    await host.start()
    assert host.states() == {id: "quarantined"}
    faults.load(id, 300)
    await host.becomes(id, "free")


async def test_a_stranger_is_named_left_alone_and_waited_for(host):
    faults = host.has("amd")
    monitor = await host.start(watch=False)
    with faults.holder(A) as pid:
        faults.load(A, 9000)
        assert (await monitor.take("job", ["gpu"])).devices == [B]
        monitor.give_back("job")
        await host.start(settle_seconds=0.001)
        await host.read_again(A)
        assert await host.becomes(A, "checking") == f"Held by trainer (pid {pid})."
        await host.start(allowed_holders=("trainer",))
        assert host.states()[A] == "free"
        await host.start()
        faults.load(A, 28)
    await host.becomes(A, "free")


async def test_a_suspended_card_is_healthy_and_its_sensors_are_left_alone(host):
    faults = host.has("amd")
    faults.sysfs(A, "power/runtime_status", "suspended")
    card = pci_folder(host.root, "0000:13:00.0")
    with faults.hung(A), blocking(card / "ras/umc_err_count"):
        monitor = await host.start(watch=False)
        assert await host.job() is None
    assert host.states() == {A: "free", B: "free"}
    assert monitor.readings()[A].answered
    assert monitor.readings()[A].telemetry.power_watts is None


@pytest.mark.parametrize("kind", ["amd", "nvidia"])
async def test_a_hung_driver_costs_one_thread_and_no_other_device(host, kind):
    faults = host.has(kind)
    sick, well = faults.devices
    monitor = await host.start(read_seconds=1, settle_seconds=0.1)
    await monitor.take("stuck", ["gpu"])
    with faults.hung(sick):
        assert "does not answer" in await host.becomes(sick, "quarantined")
        assert host.gone_bad == []  # the job may be doing well
        assert (await monitor.take("other", ["gpu"])).devices == [well]
        assert "does not answer" in (await monitor.finish("stuck", failed=True)).reason
        for _ in range(10):
            await host.read_again(sick)
        readers = [thread for thread in threading.enumerate() if thread.name == "device-reader"]
        assert 1 <= len(readers) <= 5  # two cards, the log, the census and the ledger
        assert all(thread.daemon for thread in readers)
    await host.becomes(sick, "free")


async def test_a_gpu_that_hangs_in_discovery_joins_later(host):
    faults = host.has("nvidia")
    with faults.hung(N1):
        monitor = await host.start(read_seconds=1)
        assert host.states() == {N1: "quarantined", N2: "free"}
    await host.becomes(N1, "free")
    assert (await monitor.take("job", ["h100-x2"])).devices == [N1, N2]


async def test_a_library_that_hangs_spares_other_vendors(host, nvml):
    host.has("nvidia", 1)
    host.has("amd", 1)
    nvml.system["driver"] = HANG
    nvml.save()
    await host.start(watch=False, read_seconds=0.5)
    assert host.states() == {A: "free", N1: "quarantined"}


async def test_a_discovery_that_hangs_does_not_keep_the_agent_from_starting(host):
    host.has("amd")
    await host.start(watch=False)
    with blocking(pci_folder(host.root, "0000:13:00.0") / "class"):
        await host.start(read_seconds=0.2)
        assert "does not end" in await host.becomes(B, "quarantined")
    await host.becomes(B, "free")


async def test_a_device_that_vanishes_is_remembered_and_can_come_back(host):
    faults = host.has("amd")
    monitor = await host.start()
    with faults.unplugged(A):
        await host.becomes(A, "quarantined")
        monitor = await host.start()
        assert "no longer on the PCI bus" in monitor.status()[A].reason
        assert [device.model for device in monitor.inventory.devices] == [
            "AMD Radeon PRO W7900"
        ] * 2
        assert await monitor.take("job", ["w7900-x2"]) is None
    await host.becomes(A, "free")
    assert (await monitor.take("job", ["w7900-x2"])).devices == [A, B]


async def test_release_forgets_a_device_that_is_gone(host):
    faults = host.has("amd")
    await host.start(watch=False)
    with faults.unplugged(A):
        monitor = await host.start()
        assert await monitor.release(A) is None
        assert [device.id for device in monitor.inventory.devices] == [B]
        await host.read_again(B)
        await host.start()
        assert host.states() == {B: "free"}


async def test_a_node_or_a_driver_that_goes_and_returns(host):
    faults = host.has("tpu", "v5e", 4)
    await host.start()
    with faults.node_missing("tpu-00.05"):
        assert "/dev/vfio/1 is missing" in await host.becomes("tpu-00.05", "quarantined")
    await host.becomes("tpu-00.05", "free")
    rebind(host.root, "0000:00:06.0", "pci-stub")
    assert "vfio-pci" in await host.becomes("tpu-00.06", "quarantined")
    rebind(host.root, "0000:00:06.0", "vfio-pci")
    await host.becomes("tpu-00.06", "free")


async def test_a_device_that_is_left_out_on_purpose_has_not_vanished(host):
    host.has("amd")
    await host.start(watch=False)
    await host.start(watch=False, devices={"ignore": [A]})
    assert host.states() == {B: "free"}


async def test_a_cards_fault_takes_all_of_its_partitions(host):
    faults = host.has("amd", partitions=2, **MI300X)
    await host.start()
    faults.uncorrectable_errors("amd-13-p0", 1)
    await host.becomes("amd-13-p0", "quarantined")
    await host.becomes("amd-13-p1", "quarantined")
    assert list(host.states().values())[2:] == ["free", "free"]


async def test_the_operators_quarantine_lets_the_job_finish(host):
    host.has("amd")
    monitor = await host.start()
    await monitor.take("job", ["gpu"])
    status = await monitor.quarantine("13:00.0", "fan\n\x1b{0} rattles.")
    assert (status.state, status.job) == ("quarantined", "job")
    assert status.reason.startswith("The operator took it out: fan {0} rattles. ")
    await host.read_again(A)
    assert await monitor.finish("job", failed=True) is None
    monitor = await host.start()
    assert (host.states(), host.gone_bad) == ({A: "quarantined", B: "free"}, [])
    with pytest.raises(UsageError, match="Did you mean 'amd-23'"):
        await monitor.release("amd23")


async def test_usage_comes_from_the_readings_during_the_job(host):
    faults = host.has("nvidia")
    monitor = await host.start()
    await monitor.take("job", ["gpu"])
    for mib, percent in ((30 << 10, 100), (100, 0)):
        faults.load(N1, mib, percent)
        await host.read_again(N1)
    usage = monitor.usage("job")
    assert usage.peak_memory_bytes == 30 << 30
    assert 0 < usage.busy_seconds < usage.leased_seconds
    assert 0 < usage.mean_utilization < 1
