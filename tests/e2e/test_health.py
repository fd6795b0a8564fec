"""Sick devices, as an operator and a job's author see them."""

import re

import pytest

from tests.support.faults import Faults
from tests.support.fleet import BUSYBOX, HOLD, one_job, until
from tests.support.hosts import amd_host, nvidia_host, tpu_host
from tests.support.nvml import GPU_IS_LOST, nvml, nvml_library

__all__ = ["nvml", "nvml_library"]

QUICK = {"idle_seconds": 0.2, "busy_seconds": 0.1}
A, B = "amd-13", "amd-23"


@pytest.fixture
def host(new_agent, nvml):
    """Makes an agent that is not started yet, and the means to make its devices ill."""

    def make(kind, count, **health):
        agent = new_agent(health=QUICK | health)
        if kind == "nvidia":
            nvidia_host(agent.root, nvml, count)
        elif kind == "amd":
            amd_host(agent.root, count)
        else:
            tpu_host(agent.root, "v4", count, vfio=False)
        return agent, Faults(agent.root, nvml)

    return make


def devices(agent):
    return {device["id"]: device for device in agent.json("status")["devices"]}


def out_of_service(agent, expected, state="quarantined"):
    """Waits until just these devices are in that state, each with this in its reason."""

    def reached():
        found = {id: d["reason"] for id, d in devices(agent).items() if d["state"] == state}
        return found.keys() == expected.keys() and all(expected[id] in found[id] for id in found)

    until(reached, f"{expected} to be {state}")


def all_free(agent):
    until(lambda: {d["state"] for d in devices(agent).values()} == {"free"}, "free devices")


def begun(agent, *options, label="gpu", then="true"):
    """A job that is in its step, and its device."""
    job = agent.background(f"echo begun; {HOLD}; {then}", "--runs-on", label, *options)
    agent.wait_for_line(job, "begun")
    return job, next(id for id, device in devices(agent).items() if device["job"] == job)


def device_of(agent):
    """The one that a new job gets."""
    done = agent("exec", "--runs-on", "gpu", "--", "true")
    return re.search(r" with (\S+), in ", agent.log(agent.json("jobs")[-1]["id"]) + done.stderr)[1]


def probe(script):
    return {"image": BUSYBOX, "command": ["sh", "-c", script]}


def test_nvidias_faults_outlast_a_restart_and_end_by_release_or_by_themselves(host):
    agent, faults = host("nvidia", 7, settle_seconds=0.5)
    xid, ecc, remap, lost, leak, blamed, manual = faults.devices
    agent.start()
    faults.xid(blamed, 31)
    faults.xid(xid, 79)
    faults.uncorrectable_errors(ecc, 2)
    faults.nvml(remap, remap_pending=1)
    faults.nvml(lost, all=GPU_IS_LOST)
    faults.load(leak, 9216)
    assert "quarantined" in agent("quarantine", manual, "--reason", "fan is noisy").stdout
    lasting = {xid: "Xid 79", ecc: "rose from 0 to 2", manual: "fan is noisy"}
    passing = {remap: "remapped", lost: "off the bus", leak: "9.0 GiB"}
    out_of_service(agent, lasting | passing)
    assert re.search(rf"{xid} .* quarantined .*Xid 79.*agent release", agent("status").stdout)

    agent.stop(kill=True)
    agent.start()
    out_of_service(agent, lasting | passing | {lost: ""})
    assert device_of(agent) == blamed
    assert "is quarantined" in agent("release", remap).stdout

    faults.nvml(remap, remap_pending=0)
    faults.nvml(lost, all=None)
    faults.load(leak, 0)
    out_of_service(agent, lasting)
    for id in lasting:
        assert agent("release", id).stdout == f"{id} is free.\n"
    all_free(agent)
    assert "Did you mean 'nvidia-a" in agent("release", "nvidai-a1", status=2).stderr


def test_amds_faults_and_a_card_that_is_missing_after_a_reboot(host):
    agent, faults = host("amd", 5)
    reset, ecc, node, asleep, gone = faults.devices
    faults.sysfs(asleep, "power/runtime_status", "suspended")
    agent.start()
    faults.failed_reset(reset)
    faults.uncorrectable_errors(ecc, 1)
    with faults.node_missing(node):
        out_of_service(agent, {reset: "A reset failed", ecc: "rose", node: "is missing"})
    out_of_service(agent, {reset: "", ecc: ""})

    agent.stop()
    faults.reboot()
    with faults.unplugged(gone):
        agent.start()
        out_of_service(agent, {ecc: "rose", gone: "no longer on the PCI bus"})
        assert "forgotten" in agent("release", gone).stdout
        assert list(devices(agent)) == [reset, ecc, node, asleep]


def test_a_dead_tpu_ends_its_job_and_the_rerun_waits_for_it(host):
    agent, faults = host("tpu", 4)
    job, chip = begun(agent.start(), "--reruns", "1", label="tpu")
    faults.accel(chip, status="DEAD")
    out_of_service(agent, {chip: "is DEAD"})
    until(lambda: "quarantined" in (agent.wait_for(job, "queued")["reason"] or ""), "a reason")
    faults.accel(chip, status="ALIVE")
    until(lambda: agent.log(job).splitlines().count("begun") == 2, "the rerun")
    agent.release(job)
    assert agent.wait_for(job, "succeeded")["attempt"] == 2


def test_a_foreign_holder_is_named_and_left_alone_and_a_hung_read_stalls_nothing(host):
    agent, faults = host("amd", 2, read_seconds=2, settle_seconds=2)
    agent.start()
    with faults.holder(A) as pid:
        out_of_service(agent, {A: f"Held by trainer (pid {pid})."}, "checking")
        assert device_of(agent) == B
        pair = agent.background("true", "--runs-on", "gpu-x2")
        assert agent.job(pair)["state"] == "queued"
    agent.wait_for(pair, "succeeded")

    with faults.hung(A):
        assert device_of(agent) == B
        out_of_service(agent, {A: "does not answer"})
        assert re.search(rf'device="{A}".*state="quarantined".*}} 1', agent.http("/metrics")[1])
        agent.stop()
        assert device_of(agent.start()) == B
    all_free(agent)


def test_a_fault_is_in_the_jobs_log_and_is_retried_only_where_reruns_are_allowed(host):
    agent, faults = host("nvidia", 3)
    agent.start()
    (once, first), (twice, second) = begun(agent), begun(agent, "--reruns", "1")
    faults.xid(first, 79, "GPU has fallen off the bus.")
    faults.xid(second, 48, "An uncorrectable double bit error")

    ended, log = agent.wait_for(once, "failed"), agent.log(once)
    assert (ended["cause"], ended["attempt"]) == ("device_fault", 1)
    assert ended["reason"].startswith(f"{first} failed: Xid 79")
    assert re.search(r"kernel: \[ +[\d.]+\] NVRM: Xid .*: 79, GPU has fallen off the bus", log)
    assert "double bit" not in log

    until(lambda: agent.log(twice).splitlines().count("begun") == 2, "the rerun")
    agent.release(twice)
    assert agent.wait_for(twice, "succeeded")["attempt"] == 2
    (spare,) = faults.devices.keys() - {first, second}
    story = f"with {second}.*double bit.*Attempt 1 failed: {second} failed.*with {spare}"
    assert re.search(story, agent.log(twice), re.DOTALL)


def test_failing_tests_bring_a_probe_and_only_its_failure_takes_a_device_out(host, tmp_path):
    script = (
        "echo >>/out/runs; [ -e /out/sick -a -e /dev/dri/renderD128 ] || exit 0; echo NaN; false"
    )
    probes = {"amd": probe(script) | {"volumes": [f"{tmp_path}:/out"]}}
    agent, _ = host("amd", 1, failures_before_probe=2, probes=probes)
    agent.start()

    def fail_twice():
        for _ in range(2):
            agent("exec", "--runs-on", "gpu", "--reruns", "0", "--", "false", status=None)
        return [job["cause"] for job in agent.json("jobs")[-2:]]

    assert fail_twice() == ["step", "step"]
    assert ((tmp_path / "runs").read_text(), devices(agent)[A]["state"]) == ("\n", "free")
    (tmp_path / "sick").touch()
    assert fail_twice() == ["step", "device_fault"]
    out_of_service(agent, {A: "The probe failed with status 1: NaN"})


def test_a_wrong_probe_is_named_as_the_cause_and_the_devices_stay_in_service(host):
    probes = {"amd": probe("echo JAX runs on cpu, and not on gpu.; false")}
    agent, faults = host("amd", 3, probes=probes)
    agent.start()
    faults.amdgpu_says(A, "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)")
    verdict = (
        "failed on amd-13, amd-23, amd-33 and passed on none, so the probe is the likely cause"
    )
    until(lambda: verdict in agent("status").stdout, "the verdict on the probe")
    all_free(agent)
    said = [f for f in agent.json("doctor")["findings"] if verdict in f["message"]]
    assert [finding["remedy"] for finding in said] == ["Check health.probes.amd."]


def test_forty_jobs_on_eight_gpus_are_all_green_though_one_goes_bad(host):
    agent, faults = host("nvidia", 8)
    sick = "nvidia-a4"
    # From midway on, a job on that GPU hangs, until the agent notices the Xid.
    step = f"if [ -e {faults.devices[sick].nodes[0]} -a $N -ge 17 ]; then echo stuck; {HOLD}; fi"
    workflow = one_job(
        [step],
        runs_on="nvidia-h100",
        strategy={"matrix": {"n": list(range(40))}},
        env={"N": "${{ matrix.n }}"},
    )
    run = agent.start().submit(workflow, "--reruns", "1")

    def stuck():
        job = devices(agent)[sick]["job"]
        return job and "stuck" in agent.log(job).splitlines() and job

    victim = until(stuck, "a job on the GPU that is to go bad", seconds=120)
    faults.xid(sick, 79)
    until(lambda: not agent.json("status")["jobs"], "the end of the run", seconds=150)
    jobs = agent.json("jobs", "--run", run)
    assert [job["state"] for job in jobs] == ["succeeded"] * 40
    assert [job["id"] for job in jobs if job["attempt"] > 1] == [victim]
    out_of_service(agent, {sick: "Xid 79"})
    assert sum(device["state"] == "free" for device in devices(agent).values()) == 7
