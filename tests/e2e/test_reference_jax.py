"""JAX's bazel_test_tpu.yml, on both of the hosts that it names."""

import platform
from contextlib import closing
from typing import NamedTuple

import pytest

from tests.support.fleet import Agent
from tests.support.recording import calls_in, run_jobs
from tests.support.references import prepare_jax, written_in

ARCH = platform.machine()
DIST = "/__w/project/project/dist"
RELEASES = written_in("jax", r"(-f \S+libtpu_releases\.html)")
DOWNLOADS = {
    "nightly": f"--pre libtpu {RELEASES}",
    "pypi_latest": "libtpu",
    "oldest_supported_libtpu": f"--pre libtpu-nightly==0.1.dev20250228 {RELEASES}",
}


class Tpu(NamedTuple):
    type: str
    runner: str
    cores: str
    accelerator: str
    nodes: list[str]


VFIO_GROUPS = ("0", "1", "10", "11", "2", "3", "5", "7", "vfio")  # 96 is not a chip's
V5E = Tpu(
    "v5e-8", "linux-x86-ct5lp-224-8tpu", "8", "v5litepod-8", [f"/dev/vfio/{g}" for g in VFIO_GROUPS]
)
V4 = Tpu("v4-8", "linux-x86-ct4p-240-4tpu", "4", "v4-8", [f"/dev/accel{n}" for n in range(4)])


@pytest.fixture(scope="module", params=[V5E, V4], ids=lambda tpu: tpu.type)
def tpu(request):
    return request.param


@pytest.fixture(scope="module")
def run(tpu, engine, tmp_path_factory):
    """Runs the workflow with the inputs for the host, and those given. Returns its one job."""
    with closing(Agent(tmp_path_factory.mktemp("agent"))) as agent:
        arguments = prepare_jax(agent, engine, f"tpu-{tpu.type}")
        agent.start()

        def run(inputs, status=0):
            inputs = {"tpu-type": tpu.type, "runner": tpu.runner, "cores": tpu.cores} | inputs
            given = [f"--input={name}={value}" for name, value in inputs.items()]
            (job,) = run_jobs(agent, *arguments, *given, status=status).values()
            return job

        yield run


@pytest.mark.parametrize("libtpu", DOWNLOADS)
def test_it_downloads_its_wheels_and_tests_on_every_chip(run, tpu, libtpu):
    job = run({"libtpu-version-type": libtpu})

    assert job["name"] == f"{tpu.type}, py 3.12, libtpu={libtpu}"
    calls = calls_in(job["log"])
    bucket = (
        f"gs://general-ml-ci-transient/jax-github-actions/jax/CI - Bazel test TPU/{job['run']}/1"
    )
    assert [call.line for call in calls] == [
        f"gcloud storage cp -r {bucket}/jax*py3*none*any.whl {DIST}/",
        f"gcloud storage cp -r {bucket}/jaxlib*cp312-cp312-*linux*{ARCH}*.whl {DIST}/",
        "python3.12 -m pip install --upgrade pip",
        f"python3.12 -m pip download -d {DIST} {DOWNLOADS[libtpu]}",
        "run_bazel_test_tpu.sh",
    ]
    tests = calls[-1]
    assert tests.devices == tpu.nodes
    assert sum(name.startswith("dist/") for name in tests.files) == 2
    assert tests.env["TPU_ACCELERATOR_TYPE"] == tpu.accelerator
    assert {name: value for name, value in tests.env.items() if name.startswith("JAXCI_")} == {
        "JAXCI_HERMETIC_PYTHON_VERSION": "3.12",
        "JAXCI_PYTHON": "python3.12",
        "JAXCI_RUN_FULL_TPU_TEST_SUITE": "0",
        "JAXCI_TPU_CORES": tpu.cores,
        "JAXCI_BUILD_JAXLIB": "false",
        "JAXCI_BUILD_JAX": "false",
        "JAXCI_CLONE_MAIN_XLA": "0",
    }
    is_oldest = libtpu == "oldest_supported_libtpu"
    assert tests.env.get("libtpu_version_type") == (libtpu if is_oldest else None)


def test_an_unknown_libtpu_fails_before_the_tests(run):
    job = run({"libtpu-version-type": "newest"}, status=1)
    assert job["reason"] == "step 'Download libtpu wheels' failed: exit status 1"
    assert "Unknown libtpu version type: newest" in job["log"].splitlines()
    assert calls_in(job["log"])[-1].line == "python3.12 -m pip install --upgrade pip"


def test_its_action_explains_a_failed_download(run):
    job = run({"gcs_download_uri": "gs://empty"}, status=1)
    assert "Skipping the test run." in job["log"].splitlines()
    assert [call.name for call in calls_in(job["log"])] == ["gcloud"]


def test_it_does_not_run_on_the_other_generation(run, tpu):
    other = V4 if tpu is V5E else V5E
    job = run({"runner": other.runner}, status=1)
    assert (job["cause"], job["log"]) == ("no_host", "")
    assert other.runner in job["reason"]
