"""The parser against GitHub's own cases, and against the workflows of real projects."""

import json
import re

import pytest
from click.testing import CliRunner

from agent.cli.lint import lint
from agent.workflow.lint import check_call
from agent.workflow.model import Call
from agent.workflow.parse import parse_workflow
from agent.workflow.problems import WorkflowError
from tests.support.shared import shared_data

SUITE = shared_data("workflow-parser")
CASES = sorted(path.stem for path in (SUITE / "reader").glob("*.yml"))
# GitHub's TypeScript parser fails all of these too.
DIFFERENT_HERE = re.compile(
    r"errors-anchor-tag"  # anchors are supported now
    r"|errors-.*(max-(file|result)-size|job-limit|depth-exceeded).*|errors-max-depth"  # test limits
    r"|errors-step-run-exceeds-length"  # our limit is on each expression, not on their script
    r"|errors-.*permissions-not-allowed.*"  # no token is issued, so none is narrowed
    r"|errors-step-uses-syntax"  # we also refuse a bare docker://
    r"|on-workflow_dispatch-unknown-keys-ignored"  # events-single-invalid asks for the opposite
)


def test_no_core_case_is_left_out():
    skipped = json.loads((SUITE / "skipped-tests.json").read_text())
    core = [name for name in CASES if f"{name}.yml" not in skipped]
    assert len(core) == 102
    assert not any(map(DIFFERENT_HERE.fullmatch, core))


def parse_with_callees(source, callees):
    workflow = parse_workflow(source, "ci.yml")
    for job in workflow.jobs.values():
        if isinstance(job, Call) and str(job.uses) in callees:
            callee = parse_with_callees(callees[str(job.uses)], callees)
            if problems := check_call(job, callee):
                raise WorkflowError(problems)
    return workflow


@pytest.mark.parametrize("name", [name for name in CASES if not DIFFERENT_HERE.fullmatch(name)])
def test_githubs_case(name):
    text = (SUITE / "reader" / f"{name}.yml").read_text()
    _, source, *called, answer = re.split(r"\r?\n---\r?\n", text)
    callees, expected = dict(zip(called[::2], called[1::2], strict=False)), json.loads(answer)
    if "errors" in expected:
        with pytest.raises(WorkflowError) as caught:
            parse_with_callees(source, callees)
        if lines := {int(line) for line in re.findall(r"\(Line: (\d+)", answer)}:
            assert {problem.place.line for problem in caught.value.problems} == lines
        return
    jobs = parse_with_callees(source, callees).jobs.values()
    for job, theirs in zip(jobs, expected["jobs"], strict=True):
        assert job.key == plain(theirs["id"])
        if "steps" in theirs and not job.unsupported:
            assert [step.id for step in job.steps] == [step["id"] for step in theirs["steps"]]


def plain(token):
    return token["lit"] if isinstance(token, dict) else token


def test_the_corpus():
    files = [str(path) for path in shared_data("corpus").rglob("*.y*ml")]
    findings = json.loads(CliRunner().invoke(lint, ["--json", *files]).stdout)
    rejected = {row["file"].rpartition("/")[2] for row in findings if row["severity"] == "error"}
    disabled = ["accelerate", "lightning", "torch-latest", "torch-nightly", "transformers"]
    assert len(files) == 191 + 9
    assert rejected == {"nv-mii.yml", "nv-nightly.yml", *(f"nv-{x}-v100.yml" for x in disabled)}
