"""Gitea's workflows, as the executor reads them."""

import pytest
import yaml

from agent.forges.gitea.dialect import called_workflow, task_workflow
from agent.protocol.errors import UsageError
from agent.workflow.expressions import Scope
from agent.workflow.parse import parse_workflow

ACTIONS = "https://github.com"


def translated_step(**step):
    source = yaml.dump({"jobs": {"secrets": {"steps": [step]}}})
    return yaml.safe_load(called_workflow(source, "w", ACTIONS))["jobs"]["secrets"]["steps"][0]


@pytest.mark.parametrize(
    ("key", "written", "read"),
    [
        ("run", "gitea ${{ gitea.sha }} gitea.x", "gitea ${{ github.sha }} gitea.x"),
        ("run", "${{ f('}} gitea', Forgejo['a']) }}", "${{ f('}} gitea', github['a']) }}"),
        ("run", "${{ needs.gitea.result || vars.my-gitea }}", None),
        ("if", "gitea.ref == 'gitea'", "github.ref == 'gitea'"),
        ("with", {"if": "gitea", "uses": f"{ACTIONS}/a/b@v1"}, None),
        ("uses", f"{ACTIONS}/a/b@v1", "a/b@v1"),
        ("uses", "https://code.example/actions/cache/save@v4", "actions/cache/save@v4"),
        ("uses", "https://code.example/a/b@v1", None),  # not another server's action of that name
    ],
)
def test_only_the_dialect_is_changed(key, written, read):
    assert translated_step(**{key: written}) == {key: read or written}


def test_a_file_that_needs_no_change_keeps_its_lines():
    source = "# first\n\non:   workflow_call\n"
    assert called_workflow(source, "w", ACTIONS) == source


def test_a_payload_keeps_its_scalars_and_gets_its_types_back():
    payload = """
        "on": {pull_request_review_approved: }
        run-name: fix ${{ in a title
        env: {A: yes, B: "010", C: 1:30, D: "é\\n"}
        jobs:
          a: {name: "it's {0} (x)", runs-on: [], timeout-minutes: "1.5", steps: [run: x]}
    """
    workflow = parse_workflow(task_workflow(payload, "w", "pull_request", ACTIONS), "w")
    job, scope = workflow.jobs["a"], Scope({})
    assert workflow.env.strings(scope) == {"A": "yes", "B": "010", "C": "1:30", "D": "é\n"}
    assert (job.name.text(scope), job.timeout_minutes.number(scope)) == ("it's {0} (x)", 1.5)
    assert job.runs_on.text(scope) == "self-hosted"


@pytest.mark.parametrize(
    "payload", ["", "[1]", "jobs: {a: {}, b: {}}", "a: [", pytest.param("[" * 100_000, id="deep")]
)
def test_a_bad_payload_is_refused(payload):
    with pytest.raises(UsageError, match=r"^ci\.yml"):
        task_workflow(payload, "ci.yml", "push", ACTIONS)


def test_a_job_whose_matrix_was_dropped_is_refused():
    def translate(script):
        payload = yaml.dump({"jobs": {"a": {"runs-on": "x", "steps": [{"run": script}]}}})
        return task_workflow(payload, "w", "push", ACTIONS)

    assert translate("python matrix.py ${{ needs.matrix.result }} ${{ 'matrix.py' }}")
    for expression in ("matrix.n", "toJSON(matrix)"):
        with pytest.raises(UsageError, match="Gitea drops a matrix"):
            translate(f"echo ${{{{ {expression} }}}}")
