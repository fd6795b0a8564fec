import contextlib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.workflow.expressions import Scope
from agent.workflow.model import DockerImage, LocalAction, RemoteAction
from agent.workflow.parse import parse_workflow
from agent.workflow.problems import MAX_PROBLEMS, WorkflowError
from agent.workflow.template import Place
from tests.support.workflows import errors_of, parse_job, with_job

FULL = """\
name: Nightly
run-name: Nightly ${{ inputs.chip }}
on:
  schedule: [{cron: "*/15 0-6 * jan-mar MON,fri"}]
  push: {branches: main}
  workflow_dispatch:
    inputs:
      chip: {type: choice, options: [v4, 7], default: v4, required: true}
      note:
  workflow_call:
    secrets: {token: {required: true}, spare: null}
    outputs: {wheel: {value: "${{ jobs.Build.outputs.wheel }}"}}
env: {LEVEL: 3, FAST: True, EMPTY: null}
defaults: {run: {shell: bash}}
concurrency: {group: nightly, cancel-in-progress: true}
jobs:
  Build:
    runs-on: [self-hosted, gpu]
    strategy: {matrix: {python: [3.11, "3.10"], include: [{python: 3.12}]}}
    container: {image: debian, credentials: {username: me, password: "${{ secrets.token }}"}}
    services: {db: {image: postgres, ports: [5432]}}
    outputs: {wheel: "${{ steps.make.outputs.wheel }}"}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - id: make
        run: make ${{ matrix.python }}
        timeout-minutes: 5
  publish:
    needs: build
    if: always()
    uses: ./.github/workflows/publish.yml
    with: {draft: true}
    secrets: inherit
"""
NOTHING = Scope({})


def test_the_workflow_and_its_events():
    workflow = parse_workflow(FULL, "ci.yml")
    assert workflow.name == "Nightly"
    assert workflow.env.strings(NOTHING) == {"LEVEL": "3", "FAST": "true", "EMPTY": ""}
    assert workflow.defaults.shell.literal == "bash"
    assert workflow.warnings == ()
    schedule, push, dispatch, call = workflow.events.values()
    assert schedule.filters == {"cron": ("*/15 0-6 * jan-mar MON,fri",)}
    assert push.filters == {"branches": ("main",)}
    chip, note = dispatch.inputs.values()
    assert (chip.type, chip.options, chip.required) == ("choice", ("v4", "7"), True)
    assert (note.type, note.default, note.required) == ("string", None, False)
    assert [secret.required for secret in call.secrets.values()] == [True, False]
    assert call.outputs["wheel"].source == "${{ jobs.Build.outputs.wheel }}"


def test_jobs_and_calls():
    build, publish = parse_workflow(FULL, "ci.yml").jobs.values()
    checkout, make = build.steps
    assert build.place == Place("ci.yml", 17, 3)
    assert build.condition.source == "success()"
    assert checkout.inputs.strings(NOTHING) == {"fetch-depth": "0"}
    assert make.run.text(Scope({"matrix": {"python": 3.11}})) == "make 3.11"
    assert make.timeout_minutes.number(NOTHING) == 5
    assert publish.needs == ("Build",)
    assert publish.uses == LocalAction("./.github/workflows/publish.yml")
    assert publish.inputs["draft"].literal is True
    assert publish.inherits_secrets


def test_defaults_may_be_one_expression():
    job = parse_job("runs-on: x\ndefaults:\n  run: ${{ matrix.run }}")
    scope = Scope({"matrix": {"run": {"shell": "sh"}}})
    assert [value.text(scope) for value in job.defaults] == ["sh", ""]


def test_uses_and_generated_ids():
    job = parse_job("""
        runs-on: x
        steps:
          - run: a
          - run: b
          - uses: ./tools/setup
          - uses: docker://alpine:3
          - uses: octo/kit/sub/folder@release/v1
          - {id: mine, run: c}
    """)
    ids = ["__run", "__run_2", "__self", "__alpine_3", "__octo_kit", "mine"]
    assert [step.id for step in job.steps] == ids
    assert [step.uses for step in job.steps[2:5]] == [
        LocalAction("./tools/setup"),
        DockerImage("alpine:3"),
        RemoteAction("octo/kit", "sub/folder", "release/v1"),
    ]


@pytest.mark.parametrize(
    "uses", ["a/b", "a@v1", "../b@v1", "a/..@v1", "a/b/../../c@v1", "a/b@--force", "docker://"]
)
def test_a_bad_reference(uses):
    (error,) = errors_of(with_job(f"runs-on: x\nsteps:\n- uses: {uses}"))
    assert error.startswith(f"ci.yml:6:13: '{uses}' is not OWNER/REPOSITORY")


@pytest.mark.parametrize(
    ("line", "allowed", "refused"),
    [
        ("if: %s", "success('test')", "matrix.a"),
        ("if: %s", "needs.a.result", "env.A"),
        ("name: ${{ %s }}", "matrix.a", "secrets.A"),
        ("strategy: {matrix: '${{ %s }}'}", "needs.a", "matrix.a"),
        ("env: {A: '${{ %s }}'}", "secrets.A", "runner.temp"),
        ("container: {image: '${{ %s }}'}", "vars.A", "secrets.A"),
        ("container: {image: a, credentials: {password: '${{ %s }}'}}", "secrets.A", "steps.a"),
        ("outputs: {a: '${{ %s }}'}", "steps.a", "hashFiles(env.A)"),
        ("steps: [{run: a, if: '%s'}]", "hashFiles(env.A) && failure()", "secrets.A"),
        ("steps: [{run: '${{ %s }}'}]", "hashFiles(secrets.A)", "always()"),
    ],
)
def test_each_place_has_its_own_contexts(line, allowed, refused):
    assert parse_job("runs-on: x\n" + line % allowed).key == "test"
    (error,) = errors_of(with_job("runs-on: x\n" + line % refused))
    assert error.startswith("ci.yml:5:")
    assert f"In `{refused}`" in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("step: []", "'step' is not known in 'test'. Did you mean 'steps'?"),
        ("Steps: []", "Did you mean 'steps'?"),
        ("needs: tset", "needs 'tset', which is not a job here. Did you mean 'test'?"),
        ("uses: ./a.yml", "'uses' does not go with 'runs-on'"),
        ("timeout-minutes: soon", "Expected a number for 'timeout-minutes', but found 'soon'."),
        ("continue-on-error: 'true'", "Remove the quotes."),
        ("timeout-minutes: '10'", "Remove the quotes."),
        ("env: [A]", "Expected a mapping for 'env', but found a list."),
        ("env: {A: '${{ insert }}'}", "can only be a key"),
        ("container: {options: -t}", "'image' is missing"),
        ("strategy: {matrix: {chip: []}}", "no values for 'chip'"),
        ("permissions: {contents: raed}", "Did you mean 'read'?"),
        ("steps: [{name: a}]", "'run' or 'uses' is missing"),
        ("steps: [{run: a, with: {}}]", "'with' does not go with 'run'"),
        ("steps: [{uses: 'a/b@${{ env.A }}'}]", "An expression is not allowed in 'uses'"),
        ("steps: [{run: a, id: x}, {run: a, id: X}]", "An earlier step has the id 'X'"),
        ("steps: [{run: a, id: 1st}]", "The id '1st' is not valid"),
    ],
)
def test_a_mistake_in_a_job(line, message):
    (error,) = errors_of(with_job(f"runs-on: x\n{line}"))
    assert error.startswith("ci.yml:5:")
    assert message in error


@pytest.mark.parametrize(
    ("on", "message"),
    [
        ("psuh", "Did you mean 'push'?"),
        ("[]", "names no event"),
        ("{pull_request: {types: [open]}}", "Did you mean 'opened'?"),
        ("{schedule: [{cron: '0 0 * *'}]}", "needs five fields"),
        ("{schedule: [{cron: '0 24 * * *'}]}", "hour '24' is not valid"),
        ("{schedule: [{cron: '0 0 * * fri-mon'}]}", "weekday 'fri-mon' is not valid"),
        ("{workflow_dispatch: {inputs: {a: {type: choice}}}}", "needs a list of 'options'"),
        ("{workflow_call: {inputs: {a: {type: number, default: x}}}}", "'x' is not a number"),
        ("{workflow_call: {inputs: {a: {type: boolean, default: no}}}}", "'no' is not a boolean"),
    ],
)
def test_a_mistake_in_the_events(on, message):
    (error,) = errors_of(f"on: {on}\njobs: {{a: {{runs-on: x}}}}")
    assert error.startswith("ci.yml:1:")
    assert message in error


def test_a_job_cannot_use_an_action():
    assert "An action goes under 'steps'" in errors_of(with_job("uses: actions/checkout@v4"))[0]


def test_a_bad_expression_in_a_script_has_its_own_line():
    script = "runs-on: x\nsteps:\n- run: |\n    echo ${{ env.A }}\n\n    echo ${{ evn.A }}"
    (error,) = errors_of(with_job(script))
    assert error.startswith("ci.yml:9:")
    assert error.endswith("Did you mean 'env'?")


def test_a_cycle_is_reported_at_each_of_its_needs():
    jobs = {"a": "[]", "b": "[a, c]", "c": "b", "d": "c"}
    source = "on: push\njobs:\n" + "".join(
        f"  {key}: {{runs-on: x, needs: {needs}}}\n" for key, needs in jobs.items()
    )
    errors = errors_of(source)
    assert [error.split(":")[1] for error in errors] == ["4", "5"]
    assert all("'b -> c -> b'" in error for error in errors)
    assert "No job can start" in errors_of(with_job("runs-on: x\nneeds: test"))[0]


def test_all_problems_are_listed_in_order_up_to_a_limit():
    def with_unknown_keys(count):
        return with_job("runs-on: x\n" + "".join(f"key{n}: 1\n" for n in range(count)))

    assert [error.split(":")[1] for error in errors_of(with_unknown_keys(3))] == ["5", "6", "7"]
    errors = errors_of(with_unknown_keys(5000))
    assert len(errors) == MAX_PROBLEMS + 1
    assert "There may be more" in errors[-1]


def test_an_anchor_is_checked_for_each_place_that_uses_it():
    (error,) = errors_of(with_job("env: {A: &a '${{ secrets.A }}'}\nruns-on: *a"))
    assert "'secrets'" in error


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


WORDS = st.sampled_from(
    ["", "run", "uses", "image", "${{ vars.A }}", "${{ insert }}", "${{ 'a' }}"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_any_value_in_any_place_is_accepted_or_explained(data):
    document = yaml.load(FULL.replace("\non:", "\n'on':"), yaml.CSafeLoader)
    places = list(slots(document))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = data.draw(VALUES)
    with contextlib.suppress(WorkflowError):
        assert parse_workflow(yaml.dump(document, Dumper=yaml.CSafeDumper), "ci.yml").jobs
