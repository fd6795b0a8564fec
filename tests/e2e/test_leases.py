"""A job gets its leased devices, and no way to any others."""

import re
import resource
import shutil
from pathlib import Path

import pytest

from tests.support.fleet import DEBIAN, HOLD, NONROOT, make_repository, one_job, until, write_files
from tests.support.hosts import build_host, nvidia_host, tpu_host
from tests.support.nvml import nvml, nvml_library  # noqa: F401

SETTINGS = {
    "host": {"labels": ["Rack-7"], "grants": {"mounts": ["/usr/share:ro"]}},
    "profiles": {
        "iree-w7900": {"devices": "amd-gfx1100-x1", "memory": "64MiB"},
        "data": {"grants": {"mounts": ["/usr/share", "/etc"]}, "allow": ["user:root"]},
        "theirs": {"grants": {"privileged": True}, "allow": ["user:someone-else"]},
    },
}
NODES = "find /dev -type c | grep -E 'kfd|dri|vfio|accel|nvidia' | sort | xargs echo nodes:"
SOURCE = Path(__file__).parents[2]


def nodes_in(log):
    return re.search(r"^nodes:(.*)$", log, re.MULTILINE)[1].split()


def holders(agent):
    return [device["job"] for device in agent.json("status")["devices"]]


@pytest.mark.parametrize(
    ("label", "count"),
    [
        ("self-hosted", 0),
        ("rack-7", 0),
        ("GPU", 1),
        ("gfx1100", 1),
        ("iree-w7900", 1),
        ("amd-w7900-x2", 2),
    ],
)
def test_a_label_leases_that_many_cards(agent, label, count):
    nodes = nodes_in(agent("exec", "--runs-on", label, "--", "sh", "-c", NODES).stdout)
    assert len([node for node in nodes if "renderD" in node]) == count
    assert ("/dev/kfd" in nodes) == bool(count)
    assert len(nodes) == count + bool(count)


def test_the_kernel_keeps_a_job_to_its_lease(agent):
    first = agent.background(HOLD, "--runs-on", "gpu")
    until(lambda: first in holders(agent), "the first lease")
    (taken,) = (d["nodes"][0] for d in agent.json("status")["devices"] if d["job"] == first)
    number = (agent.root / taken.lstrip("/")).stat().st_rdev
    script = f"""
        {NODES}
        cat /dev/dri/renderD* || true
        mknod /dev/other c {number >> 8} {number & 255}; cat /dev/other || true
        echo "visible: $NVIDIA_VISIBLE_DEVICES $AMD_VISIBLE_DEVICES"
    """
    container = {
        "image": "fleet-test/busybox",
        "options": "--gpus all --device /dev/dri --group-add video --ipc host "
        "-e AMD_VISIBLE_DEVICES=all",
        "env": {"NVIDIA_VISIBLE_DEVICES": "all"},
    }
    out = agent.run(one_job([script], runs_on="gpu", container=container))
    assert taken not in nodes_in(out)
    assert len(nodes_in(out)) == 2
    assert re.search(r"renderD\d+': No such device or address", out)
    assert "/dev/other': Operation not permitted" in out
    assert "visible: void void" in out


def test_a_user_that_is_not_root_may_open_its_card(agent):
    done = agent(
        "exec", "--runs-on", "gpu", "--image", NONROOT, "--", "sh", "-c", "cat /dev/dri/*", status=1
    )
    assert "No such device or address" in done.stdout


@pytest.mark.parametrize("options", ["--privileged", "-v /:/host", "--network host", "--pid host"])
def test_what_would_leave_the_container_fails_by_name(agent, options):
    container = {"image": "fleet-test/busybox", "options": options}
    out = agent.run(one_job(["echo ran"], container=container), status=1)
    assert options.split()[-1] in out
    assert "ran" not in out.splitlines()


def test_a_grant_needs_the_profile_the_host_and_the_user(agent):
    def mounting(volume, profile="data"):
        container = {"image": "fleet-test/busybox", "volumes": [volume]}
        return one_job(
            ["ls /data | head -1; grep ' /data .* ro,' /proc/mounts"],
            runs_on=profile,
            container=container,
        )

    agent.run(mounting("/usr/share:/data:ro"))
    assert "is mounted read-only" in agent.run(mounting("/usr/share:/data"))
    assert "/etc" in agent.run(mounting("/etc:/data:ro"), status=1)
    assert "/usr/share" in agent.run(mounting("/usr/share:/data:ro", "self-hosted"), status=1)
    assert "profile 'theirs'" in agent.run(one_job(["true"], runs_on="theirs"), status=1)


def test_a_profile_limits_memory(agent, engine):
    job = agent.background(f"echo up; {HOLD}", "--runs-on", "iree-w7900")
    agent.wait_for_line(job, "up")
    (container,) = agent.containers(engine)
    assert container.attrs["HostConfig"]["Memory"] == 64 << 20


def test_a_job_that_no_host_could_serve_fails_at_once_by_label(agent):
    assert "'tpu-v5e-x8'" in agent.run(one_job(["true"], runs_on="tpu-v5e-x8"), status=1)
    done = agent("exec", "--runs-on", "iree-w790", "--", "true", status=1)
    assert "'iree-w790'" in done.stderr
    assert "Did you mean 'iree-w7900'?" in done.stderr


def test_a_large_job_is_not_overtaken_and_each_wait_has_a_reason(agent):
    small = agent.background(HOLD, "--runs-on", "gpu")
    large = agent.background(HOLD, "--runs-on", "gpu-x2")
    later = agent.background("true", "--runs-on", "gpu")
    until(lambda: agent.job(later)["reason"] == f"waiting behind job {large}", "the reason")
    assert agent.job(large)["reason"] == "waiting for 2 devices: 1 of 2 free"
    agent("exec", "--", "true")  # a job that needs no device goes by
    agent.release(small)
    until(lambda: holders(agent) == [large, large], "the large lease")
    assert agent.job(later)["state"] == "queued"
    agent.release(large)
    agent.wait_for(later, "succeeded")


def test_two_agents_on_one_machine_do_not_share_a_card(agent, new_agent):
    other = new_agent(host={"root": str(agent.root)}).start()
    ours = agent.background(f"echo up; {HOLD}", "--runs-on", "gpu-x2")
    agent.wait_for_line(ours, "up")
    theirs = other.background("true", "--runs-on", "gpu")
    until(lambda: "waiting for" in (other.job(theirs)["reason"] or ""), "it to wait")
    assert {device["state"] for device in other.json("status")["devices"]} == {"leased"}
    agent.release(ours)
    other.wait_for(theirs, "succeeded")


def test_a_tpu_job_gets_the_whole_host(new_agent):
    agent = new_agent()
    tpu_host(agent.root)
    script = f"{NODES}; echo $TPU_CHIPS_PER_HOST_BOUNDS $(ulimit -Hl)"
    out = agent("exec", "--runs-on", "tpu", "--", "sh", "-c", script).stdout
    assert len(nodes_in(out)) == 9
    bounds, memlock = out.splitlines()[-1].split()
    assert bounds == "2,4,1"
    # As much as the engine may give: without CAP_SYS_RESOURCE, that is its own hard limit.
    assert memlock in ("unlimited", str(resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] // 1024))


def test_an_nvidia_job_gets_one_gpu(new_agent, nvml):  # noqa: F811
    agent = new_agent()
    nvidia_host(agent.root, nvml)
    nodes = nodes_in(agent("exec", "--runs-on", "nvidia-h100", "--", "sh", "-c", NODES).stdout)
    assert len([node for node in nodes if re.fullmatch(r"/dev/nvidia\d", node)]) == 1
    assert "/dev/nvidiactl" in nodes


def test_this_projects_tests_run_on_one_card_while_two_jobs_want_the_other(new_agent):
    agent = new_agent()
    build_host("amd-w7900-x2", agent.root)
    for folder in ("agent", "tests/support", "tests/workflow"):
        shutil.copytree(SOURCE / folder, agent.project / folder)
    make_repository(agent.project, {".gitignore": "__pycache__\n"})
    tests = "python3 -m pytest -q tests/workflow/test_parse.py tests/workflow/test_sections.py"
    steps = [{"uses": "actions/checkout@v4"}, NODES, HOLD, tests]
    workflow = one_job(steps, runs_on="amd-w7900", container=DEBIAN)

    agent.start()
    holder = agent.background(f"{NODES}; {HOLD}", "--runs-on", "gpu")
    tested = agent.submit(workflow) + ".1"
    waiter = agent.background(NODES, "--runs-on", "gpu")
    until(lambda: holders(agent) == [holder, tested] and agent.job(waiter)["reason"], "leases")
    assert re.search(rf"{waiter} .* queued .*waiting for 1 device", agent("status").stdout)

    agent.release(tested)
    agent.wait_for(tested, "succeeded")
    agent.wait_for(waiter, "succeeded")
    assert re.search(r"^\d+ passed", agent.log(tested), re.MULTILINE)
    assert nodes_in(agent.log(tested)) == nodes_in(agent.log(waiter)) != nodes_in(agent.log(holder))

    write_files(agent.project, {"tests/workflow/test_sections.py": "def test_red(): assert 0"})
    steps.remove(HOLD)
    assert "1 failed" in agent.run(one_job(steps, runs_on="amd-w7900", container=DEBIAN), status=1)
    assert agent.json("jobs")[-1]["state"] == "failed"
