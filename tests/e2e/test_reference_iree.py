"""IREE's pkgci_test_amd_w7900.yml, called from a workflow that uploads its packages."""

from tests.support.fleet import HOLD
from tests.support.recording import calls_in, run_jobs
from tests.support.references import prepare_iree

WORKSPACE = "/__w/project/project"


def test_it_tests_the_callers_packages_on_the_card_that_is_free(new_agent, engine):
    agent = new_agent()
    arguments = prepare_iree(agent, engine)
    neighbour = agent.start().background(f"echo up; {HOLD}", "--runs-on", "gpu")
    agent.wait_for_line(neighbour, "up")
    (free,) = (device for device in agent.json("status")["devices"] if not device["job"])

    jobs = run_jobs(agent, *arguments, "--secret", "GITHUB_TOKEN=made-up-token")

    assert list(jobs) == ["build_packages", "test_amd_w7900 / test_w7900"]
    job = jobs["test_amd_w7900 / test_w7900"]
    submodules, venv, _, tests = calls = calls_in(job["log"])
    assert [call.line for call in calls] == [
        "update_runtime_submodules.sh",
        f"setup_venv.py {WORKSPACE}/.venv --artifact-path={WORKSPACE}/.packages"
        " --fetch-gh-workflow=",
        f"build_tests_using_package.sh {WORKSPACE}/.venv/bin",
        "ctest_all.sh build-tests",
    ]
    assert venv.files[".packages/iree_base_runtime.whl"] == f"run {job['run']}"
    assert venv.env["PATH"].startswith(f"{venv.env['RUNNER_TOOL_CACHE']}/Python/3.11.1/x64/bin:")
    assert submodules.env["GH_TOKEN"] == venv.env["GH_TOKEN"] == "***"

    assert tests.devices == [free["nodes"][0], "/dev/kfd"]
    expected = {
        "IREE_ROCM_TEST_TARGET_CHIP": free["arch"],
        "IREE_HIP_ENABLE": "1",
        "IREE_CUDA_ENABLE": "0",
        "CTEST_PARALLEL_LEVEL": "1",
        "IREE_CTEST_LABEL_REGEX": "^requires-gpu|^driver=vulkan$|^driver=hip$",
    }
    assert {name: tests.env[name] for name in expected} == expected
    excluded = tests.env["IREE_EXTRA_NEWLINE_SEPARATED_CTEST_TESTS_TO_EXCLUDE"].split("\n")
    assert len(excluded) == 18
    assert excluded[0] == "iree/hal/drivers/hip/cts/hip_stream_buffer_mapping_test"
