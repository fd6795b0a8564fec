"""Probes, in real containers. The agent's own runs on the real JAX, on its CPU platform."""

import asyncio
import sys
import sysconfig
from contextlib import closing

import pytest

from agent.containers.engine import Engine
from agent.protocol.health import ProbeOptions
from agent.worker.cleanup import OWNER, TICKET, owner_labels
from tests.support.fleet import BUSYBOX, DEBIAN

A, B = "amd-13", "amd-23"
SPARE_B = "[ -e /dev/dri/renderD129 ] && exit"


@pytest.fixture(autouse=True)
async def containers(host, engine):
    """Lists the monitor's containers, of which none may be left."""

    def ours():
        label = f"{OWNER}={owner_labels(host.state)[OWNER]}"
        return engine.api.containers(all=True, filters={"label": label})

    with closing(Engine.connect()) as host.engine:
        yield ours
        await host.stop()
    assert ours() == []


def shell(script, **options):
    return ProbeOptions(image=BUSYBOX, command=("sh", "-c", script), **options)


def xla(**env):
    """The test image, with this Python and its JAX mounted."""
    packages = sysconfig.get_path("purelib")
    return ProbeOptions(
        image=DEBIAN,
        env={"PATH": f"{sys.base_prefix}/bin", "PYTHONPATH": packages, **env},
        volumes=tuple(f"{path}:{path}:ro" for path in {packages, sys.base_prefix} - {"/usr"}),
    )


async def test_only_failures_in_a_row_bring_a_probe_and_it_decides(host):
    host.has("amd")
    script = "echo starting; echo no answer from $(ls /dev/dri /sys/class/net); exit 3"
    monitor = await host.start(probes={"amd": shell(f"{SPARE_B}; {script}")})
    for failed in (True, True, False, True, True):
        assert await host.job(failed) is None
    fault = await host.job(failed=True)
    assert fault.reason == (
        "amd-13 failed: The probe failed with status 3: "
        "no answer from /dev/dri: renderD128 /sys/class/net: lo"
    )
    assert "it may be at fault itself" in monitor.status()[A].reason
    await host.until(lambda: "Reboot the host" in monitor.status()[A].reason)
    await host.becomes(B, "free")
    assert (await monitor.release(A)).state == "free"


async def test_a_probe_that_passes_nowhere_takes_nothing_out_until_it_is_mended(host, tmp_path):
    faults = host.has("amd", 3)
    script = f"[ -e /out/mended ] && {SPARE_B}; echo JAX runs on cpu.; exit 1"
    probes = {"amd": shell(script, volumes=(f"{tmp_path}:/out",))}
    await host.start(watch=False, probes=probes, failures_before_probe=1)
    assert "JAX runs on cpu" in (await host.job(failed=True)).reason

    monitor = await host.start(probes=probes)  # the doubt outlasts a restart
    await host.until(lambda: "amd-13, amd-23, amd-33" in "".join(monitor.inventory.notes))
    await host.until(lambda: set(host.states().values()) == {"free"})
    (note,) = monitor.inventory.notes
    assert "the probe is the likely cause" in note
    assert note.endswith("JAX runs on cpu. Check health.probes.amd.")

    (tmp_path / "mended").touch()
    faults.amdgpu_says(B, "GPU reset(1) succeeded!")
    await host.until(lambda: list(host.states().values()) == ["quarantined", "free", "quarantined"])
    assert monitor.inventory.notes == ()


async def test_failing_tests_on_a_sound_device_cost_one_probe(host, tmp_path):
    host.has("amd")
    probe = shell("echo $PROBE_PLATFORM $PROBE_DEVICES >>/out/runs", volumes=(f"{tmp_path}:/out",))
    await host.start(probes={"amd": probe})
    for _ in range(5):
        assert await host.job(failed=True) is None
        assert host.states() == {A: "free", B: "free"}
    assert (tmp_path / "runs").read_text() == "gpu 1\n"


@pytest.mark.parametrize(
    "probe",
    [
        ProbeOptions(image="fleet-test/absent"),
        ProbeOptions(image=BUSYBOX),
        ProbeOptions(image=DEBIAN),
        shell("rocminfo"),
    ],
    ids=["no-image", "no-python", "no-jax", "no-command"],
)
async def test_a_probe_that_cannot_run_is_not_the_devices_fault(host, probe):
    host.has("amd")
    await host.start(probes={"amd": probe}, failures_before_probe=1)
    assert await host.job(failed=True) is None
    assert host.states() == {A: "free", B: "free"}
    assert host.monitor.inventory.notes[0].startswith("The probe cannot run: ")


async def test_a_probe_that_hangs_fails_and_holds_up_no_other_job(host, containers):
    faults = host.has("amd")
    monitor = await host.start(probes={"amd": shell(f"{SPARE_B}; sleep 600")}, probe_seconds=4)
    faults.amdgpu_says(A, "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)")
    (container,) = await host.until(containers)
    assert container["Labels"][TICKET] == "probe-amd-13"
    assert monitor.status()[A].reason == "It is being probed. It had a page fault."
    assert (await monitor.take("job", ["gpu"])).devices == [B]
    assert "did not end within 4 s" in await host.becomes(A, "quarantined")


async def test_a_probe_that_a_restart_cuts_short_is_run_again(host, containers):
    faults = host.has("amd")
    await host.start(probes={"amd": shell("sleep 600")})
    faults.amdgpu_says(A, "GPU reset(1) succeeded!")
    await host.until(lambda: any(c["State"] == "running" for c in containers()))
    await host.stop()
    assert containers() == []
    await host.start(probes={"amd": shell(f"{SPARE_B}; exit 1")})
    await host.becomes(A, "quarantined")


async def test_xla_passes_on_the_registered_topology_and_on_no_other(host):
    faults = host.has("tpu", "7x", 4)

    async def probe(**env):
        await host.start(watch=False, probes={"google": xla(**env)}, failures_before_probe=1)
        fault = await host.job(failed=True, requests=["tpu"])
        assert set(host.states().values()) == {"quarantined" if fault else "free"}
        await asyncio.gather(*map(host.monitor.release, faults.devices))
        return fault and fault.reason

    assert (await probe(JAX_NUM_CPU_DEVICES="8")).endswith("JAX runs on cpu, and not on tpu.")
    too_few = await probe(PROBE_PLATFORM="cpu", JAX_NUM_CPU_DEVICES="4")
    assert too_few.endswith("The number of JAX's devices is 4, and not 8.")

    await host.start(
        watch=False, probes={"google": xla(PROBE_PLATFORM="cpu", JAX_NUM_CPU_DEVICES="8")}
    )
    prober, inventory = host.monitor.prober, host.monitor.inventory
    assert await prober.probe(inventory.devices, inventory) == (None, True)
