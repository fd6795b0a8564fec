import pytest

from agent.workflow.action import parse_action
from agent.workflow.expressions import Scope
from agent.workflow.model import DockerImage
from tests.support.workflows import errors_of

COMPOSITE = """\
name: Set up
permissions: {}
inputs:
  token: {default: "${{ github.token }}", type: string}
  depth: {default: 1, required: "true", deprecationMessage: Gone soon}
outputs:
  path: {value: "${{ steps.find.outputs.path }}"}
  described: {description: Only}
runs:
  using: Composite
  steps:
    - {id: find, run: which make, shell: "${{ inputs.shell }}"}
    - {run: dir, shell: cmd}
    - uses: ./other
"""


def test_a_composite_action_with_extra_keys():
    action = parse_action(COMPOSITE, "action.yml")
    token, depth = action.inputs.values()
    assert token.default.text(Scope({"github": {"token": "t"}})) == "t"
    assert (token.required, token.deprecation) == (False, None)
    assert (depth.default.literal, depth.required, depth.deprecation) == ("1", True, "Gone soon")
    assert list(action.outputs) == ["path"]
    assert [step.id for step in action.runs.steps] == ["find", "__run", "__self"]
    assert [warning.place.line for warning in action.warnings] == [13]


def test_a_javascript_action():
    runs = parse_action(
        "runs: {using: node20, main: a.js, post: b.js, post-if: success()}", ""
    ).runs
    assert (runs.node, runs.main, runs.pre, runs.post) == (20, "a.js", None, "b.js")
    assert (runs.pre_if.source, runs.post_if.source) == ("always()", "success()")


@pytest.mark.parametrize(
    ("written", "image"), [("Dockerfile", "Dockerfile"), ("docker://a:1", DockerImage("a:1"))]
)
def test_a_docker_action(written, image):
    source = f"runs: {{using: docker, image: '{written}', args: [1, '${{{{ inputs.a }}}}']}}"
    runs = parse_action(source, "action.yml").runs
    assert runs.image == image
    assert runs.args.texts(Scope({"inputs": {"a": "b"}})) == ["1", "b"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("name: a", "'runs' is missing"),
        ("runs: {using: node20}", "'steps', 'main' or 'image' is missing"),
        ("runs: {using: python, main: a.py}", "go with 'node24'"),
        ("runs: {using: docker, steps: []}", "go with 'composite'"),
        ("runs: {using: composite, steps: [{run: a}]}", "'shell' is missing"),
        ("runs: {using: composite, steps: [{uses: ./a, if: secrets.A}]}", "'secrets'"),
    ],
)
def test_a_mistake(source, message):
    (error,) = errors_of(source, parse_action)
    assert message in error
