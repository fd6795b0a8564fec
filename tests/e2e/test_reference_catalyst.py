"""Catalyst's build-wheel-linux-x86_64.yaml, with the three workflows that it calls."""

import json

from tests.support.fleet import write_files
from tests.support.recording import calls_in, run_jobs
from tests.support.references import PYTHONS, prepare_catalyst

WORKSPACE = "/__w/project/project"
DEPENDENCIES = "Build Dependencies (Python 3.9)"
CHECK = "check_if_wheel_build_required / check_if_required"
BUILT = {f"{name}-build/built": f"pinned {name}" for name in ("llvm", "mhlo", "enzyme")}


def targets(job):
    calls = calls_in(job["log"], "cmake")
    return [" ".join(call.arguments[3:]) for call in calls if call.arguments[0] == "--build"]


def assert_wheel_is_built_and_tested(jobs, python):
    build = jobs[f"Build Wheels (Python {python})"]
    assert targets(build) == [
        "rt_capi rtd_lightning rtd_openqasm",
        "check-dialects compiler_driver",
    ]
    first = calls_in(build["log"], "cmake")[0]
    assert first.program == f"/opt/_internal/cpython-{python}.1/bin/cmake"
    assert f"-DPYTHON_EXECUTABLE=/usr/local/bin/python{python}" in first.arguments
    assert first.files.items() >= BUILT.items()
    assert first.files["mlir/llvm-project/llvm/CMakeLists.txt"] == "pinned llvm"

    calls = calls_in(jobs[f"Test Wheels (Python {python}) on ubuntu-latest"]["log"])
    assert {call.program for call in calls} == {
        f"{calls[0].env['RUNNER_TOOL_CACHE']}/Python/{python}.1/x64/bin/python{python}"
    }
    arguments = [word for call in calls for word in call.arguments]
    assert ("oqc-qcaas-client" in arguments) == (python in ("3.9", "3.10"))
    assert [word for word in arguments if word.endswith(".whl")] == [
        f"{WORKSPACE}/dist/python{python}.whl"
    ]
    assert [call.arguments[1] for call in calls[-5:]] == ["pytest"] * 5
    assert calls[-1].files[f"dist/python{python}.whl"] == "built and repaired"


def test_a_push_builds_every_wheel_and_the_next_builds_no_dependency(new_agent, engine):
    agent = new_agent()
    arguments = prepare_catalyst(agent, engine)

    jobs = run_jobs(agent.start(), *arguments)
    assert {name: job["state"] for name, job in jobs.items()} == dict.fromkeys(
        [
            "Determine runner type to use / determine_workflow_runner",
            CHECK,
            "Set build matrix / set-constants",
            DEPENDENCIES,
            *(f"Build Wheels (Python {python})" for python in PYTHONS),
            *(f"Test Wheels (Python {python}) on ubuntu-latest" for python in PYTHONS),
        ],
        "succeeded",
    )
    assert jobs[DEPENDENCIES]["log"].count("▶ Clone") == 3
    assert targets(jobs[DEPENDENCIES]) == ["lld", "check-mlir", "check-mlir-hlo", "EnzymeStatic-18"]
    for python in PYTHONS:
        assert_wheel_is_built_and_tested(jobs, python)

    jobs = run_jobs(agent, *arguments)
    (only,) = calls_in(log := jobs[DEPENDENCIES]["log"])
    assert only.line == "python3.9 -m pip install numpy pybind11 PyYAML cmake ninja"
    assert only.files.items() >= BUILT.items()
    assert "▶ Clone" not in log
    for python in PYTHONS:
        assert_wheel_is_built_and_tested(jobs, python)


def test_a_pull_request_needs_a_label_to_build_wheels(new_agent, engine):
    agent = new_agent()
    arguments = [*prepare_catalyst(agent, engine), "--event", "pull_request"]
    agent.start()

    jobs = run_jobs(agent, *arguments)
    assert sorted(job["state"] for job in jobs.values()) == ["skipped"] * 4 + ["succeeded"] * 2

    payload = {"action": "opened", "pull_request": {"labels": [{"name": "requires-wheel-builds"}]}}
    write_files(agent.project, {"event.json": json.dumps(payload)})
    check = run_jobs(agent, *arguments, "--payload", "event.json", status=1)[CHECK]
    (error,) = check["result"]["annotations"]
    assert error["title"].startswith("Failing for Pull Request that needs wheel builds")
