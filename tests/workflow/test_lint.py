import pytest

from agent.workflow.lint import check_call
from agent.workflow.parse import parse_workflow
from tests.support.workflows import parse_job, with_job

CALLEE = """\
on:
  workflow_call:
    inputs:
      chip: {type: string, required: true}
      fast: {type: boolean}
      count: {type: number}
    secrets:
      token: {required: true}
jobs: {test: {runs-on: x}}
"""


def call_errors(inputs, secrets="inherit", callee=CALLEE):
    call = parse_job(f"uses: ./callee.yml\nwith: {inputs}\nsecrets: {secrets}")
    problems = check_call(call, parse_workflow(callee, "callee.yml"))
    return [(problem.place.line, problem.message) for problem in problems]


def test_a_good_call():
    assert call_errors("{CHIP: 4, fast: true, count: '${{ vars.N }}'}", "{Token: a}") == []


def test_missing_and_unknown_names():
    assert call_errors("{chips: a}", "{key: a}") == [
        (4, "The called workflow requires the input 'chip'. Pass it."),
        (4, "The called workflow requires the secret 'token'. Pass it."),
        (5, "The called workflow has no input 'chips'. Did you mean 'chip'?"),
        (6, "The called workflow has no secret 'key'."),
    ]


def test_mistyped_inputs():
    assert call_errors("{chip: a, fast: 'true', count: 'x${{ vars.N }}'}") == [
        (5, "The input 'fast' is a boolean, but 'true' is text."),
        (5, "The input 'count' is a number, but 'x${{ vars.N }}' is text."),
    ]


def test_a_callee_must_accept_calls():
    assert call_errors("{}", callee=with_job("runs-on: x")) == [
        (4, "callee.yml cannot be called. Add 'workflow_call' to its 'on'.")
    ]


@pytest.mark.parametrize(
    ("line", "word", "fails_the_job"),
    [
        ("strategy: {matrix: {os: [ubuntu-24.04, windows-2022]}}", "'windows-2022'", False),
        ("strategy: {matrix: {include: [{os: [self-hosted, macOS]}]}}", "'macOS'", False),
        ("steps: [{run: a, shell: cmd}, {run: a, shell: pwsh}]", "'cmd'", False),
        ("defaults: {run: {shell: powershell}}", "'powershell'", False),
        ("environment: production", "protection rules", False),
        ("permissions: {id-token: write}", "OIDC", False),
        ("concurrency: {group: a, queue: max}", "'queue: max'", False),
        ("steps: [{uses: $/tools}]", "'$/'", False),
        ("snapshot: image", "'snapshot'", True),
        ("steps: [{run: a, background: true}, {run: a, background: false}]", "'background'", True),
        ("steps: [{parallel: [{run: a}]}]", "'parallel'", True),
    ],
)
def test_what_is_beyond_us_is_a_warning(line, word, fails_the_job):
    workflow = parse_workflow(with_job("runs-on: ${{ matrix.os }}\n" + line), "ci.yml")
    (warning,) = workflow.warnings
    assert warning.place.line == 5
    assert word in warning.message
    assert workflow.jobs["test"].unsupported == ((warning,) if fails_the_job else ())
