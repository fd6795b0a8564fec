"""Plans of real projects' workflows."""

import pytest

from agent.protocol.errors import UsageError
from agent.workflow.calls import called_by
from agent.workflow.expressions import Scope
from agent.workflow.inputs import choose_event, run_inputs
from agent.workflow.node import RunContext
from agent.workflow.parse import parse_workflow
from agent.workflow.preview import preview
from tests.support.plans import StoredRun
from tests.support.references import written_in
from tests.support.shared import shared_data

REFERENCES = shared_data("reference")
CATALYST = ".github/workflows/build-wheel-linux-x86_64.yaml"
DEEPSPEED = ".github/workflows/cpu-torch-latest.yml"
JAX = ".github/workflows/bazel_test_tpu.yml"
GITHUB = {"event_name": "push", "workflow": "CI", "ref": "refs/heads/main", "run_number": "3"}
MANYLINUX = written_in("catalyst", r'container_img: \["(.+)"')


def closure(project, file):
    workflow = parse_workflow((REFERENCES / project / file).read_text(), file)
    workflows = {file: workflow}
    for callee in called_by(file, workflow):
        workflows |= closure(project, callee)
    return workflows


def start(project, file, **context):
    run = StoredRun(closure(project, file), file, github=GITHUB, **context)
    assert (run[0].group, run[0].cancel_in_progress) == ("ci-refs/heads/main", True)
    run.admit(0)
    return run


def catalyst_after_checks(build, **context):
    run = start("catalyst", CATALYST, **context)
    run.succeed("Determine runner type to use / determine_workflow_runner", {"runner_group": ""})
    run.succeed("check_if_wheel_build_required / check_if_required", {"build-wheels": build})
    return run


@pytest.mark.parametrize(
    ("narrowing", "versions"), [({}, ["3.9", "3.10"]), ({"python_version": ["3.10"]}, ["3.10"])]
)
def test_catalyst_builds_and_tests_each_wheel(narrowing, versions):
    run = catalyst_after_checks("true", matrix=narrowing)
    run.succeed("Set build matrix / set-constants", {"python_versions": '["3.9", "3.10"]'})
    assert run["Set build matrix"].outputs["cxx_compiler.clang"] == "clang++"
    job = run["Build Dependencies (Python 3.9)"]
    assert (job.labels, job.image) == (["ubuntu-latest"], MANYLINUX)
    run.succeed(job.name)
    for stage in ("Build Wheels (Python {})", "Test Wheels (Python {}) on ubuntu-latest"):
        assert run.queued == [stage.format(version) for version in versions]
        for name in run.queued:
            run.succeed(name)
    assert run[0].state == "succeeded"


def test_catalyst_without_a_wheel_build_skips_the_rest():
    run = catalyst_after_checks("false")
    assert run[0].state == "succeeded"
    assert "'constants' was skipped" in run["test-wheels"].reason


def test_catalyst_preview():
    context = RunContext(file=CATALYST, github=GITHUB)
    rows = {row.key: row for row in preview(context, closure("catalyst", CATALYST))}
    assert rows["determine_workflow_runner"].labels == ["ubuntu-latest"]
    assert rows["build-dependencies"].image == MANYLINUX
    assert rows["build-dependencies"].undecided.keys() == {"if", "runs-on"}
    assert rows["test-wheels"].undecided.keys() == {"if", "matrix", "runs-on"}


@pytest.mark.parametrize(
    ("act", "state"),
    [
        (lambda run: run.succeed(1, {"should_run": "true"}), "queued"),
        (lambda run: run.succeed(1, {"should_run": "false"}), "skipped"),
        (lambda run: run.fail(1), "queued"),
        (lambda run: run.cancel(0), "cancelled"),
    ],
)
def test_deepspeed_tests_follow_the_path_check(act, state):
    run = start("deepspeed", DEEPSPEED)
    act(run)
    assert run["cpu-torch-latest / unit tests"].state == state


def test_jax_needs_its_required_input():
    workflows = closure("jax", JAX)
    workflow, scope = workflows[JAX], Scope({"github": GITHUB})
    with pytest.raises(UsageError, match="--input clone_main_xla="):
        run_inputs(workflow, choose_event(workflow), {}, scope)
    inputs = run_inputs(workflow, choose_event(workflow), {"clone_main_xla": "0"}, scope)
    assert inputs["gcs_download_uri"].endswith("/CI/3/")
    job = StoredRun(workflows, JAX, github=GITHUB, inputs=inputs)[1]
    assert (job.state, job.labels) == ("queued", ["linux-x86-ct5lp-224-8tpu"])
