"""DeepSpeed's cpu-torch-latest.yml, on a host whose cards it must leave alone."""

import re
from contextlib import closing

import pytest

from tests.support.fleet import Agent, git, write_files
from tests.support.recording import calls_in, run_jobs
from tests.support.references import prepare_deepspeed, written_in

WORKSPACE = "/__w/project/project"
PYTEST = "pytest --maxfail=100 --color=yes --durations=0 --verbose -rF --forked"
INDEX = "--index-url " + written_in("deepspeed", r'PYTORCH_INDEX_URL=(.+)"')


@pytest.fixture(scope="module")
def run(engine, tmp_path_factory):
    """Runs the workflow with some files edited. Returns its jobs: check paths, and unit tests."""
    with closing(Agent(tmp_path_factory.mktemp("agent"))) as agent:
        arguments = prepare_deepspeed(agent, engine)
        agent.start()

        def run(*more, edited=()):
            git(agent.project, "restore", ".")
            write_files(agent.project, dict.fromkeys(edited, "edited"))
            return run_jobs(agent, *arguments, *more).values()

        yield run


def installed(job):
    """What pip installs after the virtual environment's own packages."""
    return [call.line.removeprefix("pip install ") for call in calls_in(job["log"], "pip")[1:-1]]


def test_a_scheduled_run_tests_with_the_defaults(run):
    _, job = run("--event", "schedule")

    assert [call.line for call in calls_in(job["log"], "apt", "apt-get")] == [
        "apt-get update",
        "apt remove -y libaio-dev",
        "apt-get install -y numactl pdsh",
    ]
    assert installed(job) == [
        f"torch==2.10.0 torchvision==0.25.0 {INDEX}",
        ".",
        ".[dev,autotuning]",
        "--no-deps --force-reinstall .",
    ]
    parallel, sequential = calls_in(job["log"], "pytest")
    assert parallel.line == f"{PYTEST} -n 4 unit/ --torch_ver=2.10"
    assert sequential.line == f"{PYTEST} -m sequential unit/ --torch_ver=2.10"
    assert parallel.program == f"{WORKSPACE}/unit-test-venv/bin/pytest"
    assert (parallel.cwd, parallel.devices) == (f"{WORKSPACE}/tests", [])
    assert parallel.env["TEST_DATA_DIR"] == "/blob/"
    assert re.fullmatch("[0-9a-f]{40}", parallel.env["TRANSFORMERS_RESOLVED_REF"])


def test_a_dispatch_tests_with_its_inputs(run):
    _, job = run("--input", "torch_preset=2.8.0-cpu", "--input", "transformers_source=pypi")

    assert installed(job) == [
        f"torch==2.8.0 torchvision==0.23.0 {INDEX}",
        "transformers==4.50.0",
        ".[dev,autotuning]",
        "--no-deps --force-reinstall transformers==4.50.0",
    ]
    assert [call.arguments[-1] for call in calls_in(job["log"], "pytest")] == [
        "--torch_ver=2.8"
    ] * 2


def test_a_pull_request_that_changes_only_docs_skips_the_tests(run):
    check, job = run("--event", "pull_request", edited=["docs/index.md"])

    assert "changed: docs/index.md" in check["log"].splitlines()
    assert check["result"]["outputs"] == {"should_run": "false"}
    assert (job["state"], job["started_at"]) == ("skipped", None)
    assert "needs.check-paths.outputs.should_run == 'true'" in job["reason"]


def test_a_pull_request_that_changes_code_too_tests_that_code(run):
    _, job = run("--event", "pull_request", edited=["docs/index.md", "deepspeed/__init__.py"])
    assert calls_in(job["log"], "pytest")[0].files["deepspeed/__init__.py"] == "edited"
