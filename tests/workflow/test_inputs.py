import pytest

from agent.protocol.errors import UsageError
from agent.workflow.expressions import Scope
from agent.workflow.inputs import (
    check_secrets,
    choose_event,
    dispatch_inputs,
    given_inputs,
    run_inputs,
)
from tests.support.plans import load

WORKFLOW = load("""\
    on:
      push:
      workflow_dispatch:
        inputs:
          chip: {type: choice, options: [v4, v5e], required: true}
          debug: {type: boolean, default: true, required: true}
          shards: {type: number}
          note:
      workflow_call:
        inputs:
          path: {type: string, default: 'gs://${{ vars.BUCKET }}/${{ github.run_number }}'}
          shards: {type: number}
        secrets:
          PYPI_TOKEN: {required: true}
          OPTIONAL:
    jobs: {a: {JOB}}
""")["ci.yml"]


def inputs(event, **given):
    scope = Scope({"github": {"run_number": "7"}, "vars": {"BUCKET": "b"}})
    return run_inputs(WORKFLOW, WORKFLOW.events[event], given, scope)


@pytest.mark.parametrize(
    ("events", "chosen"),
    [
        ("workflow_call, workflow_dispatch, push", "push"),
        ("workflow_call, workflow_dispatch", "workflow_dispatch"),
        ("pull_request, workflow_call", "workflow_call"),
        ("release, pull_request", "release"),
    ],
)
def test_the_default_event(events, chosen):
    assert choose_event(load(f"on: [{events}]\njobs: {{a: {{JOB}}}}")["ci.yml"]).name == chosen


def test_a_given_event_must_be_accepted():
    assert choose_event(WORKFLOW, "Workflow_Call").name == "workflow_call"
    with pytest.raises(UsageError, match=r"does not run on 'psh'.*Did you mean 'push'"):
        choose_event(WORKFLOW, "psh")


def test_dispatch_inputs_are_typed_but_text_in_the_payload():
    values = inputs("workflow_dispatch", CHIP="v4", debug="False", shards="4")
    assert values == {"chip": "v4", "debug": False, "shards": 4, "note": ""}
    assert dispatch_inputs(values) == {"chip": "v4", "debug": "false", "shards": "4", "note": ""}


def test_defaults():
    assert inputs("workflow_dispatch", chip="v4") == {
        "chip": "v4",
        "debug": True,
        "shards": "",
        "note": "",
    }
    assert inputs("workflow_call") == {"path": "gs://b/7", "shards": 0}


def test_every_problem_is_named_at_once():
    with pytest.raises(UsageError) as caught:
        inputs("workflow_dispatch", notes="x", debug="yes", shards="")
    assert str(caught.value).splitlines() == [
        "ci.yml:3:3: The event 'workflow_dispatch' has no input 'notes'. Did you mean 'note'?",
        "ci.yml:5:7: The input 'chip' is required. Pass it with --input chip=VALUE."
        " Its options: v4, v5e.",
        "ci.yml:6:7: The input 'debug' must be true or false, not 'yes'.",
        "ci.yml:7:7: The input 'shards' must be a number, not ''.",
    ]


def test_a_choice_must_be_an_option():
    with pytest.raises(UsageError, match=r"not 'v5'.*Did you mean 'v5e'"):
        inputs("workflow_dispatch", chip="v5")


def test_an_input_of_another_event_points_to_it():
    with pytest.raises(UsageError, match="Add --event workflow_dispatch"):
        inputs("push", chip="v4")


def test_a_required_secret_is_named():
    event = WORKFLOW.events["workflow_call"]
    check_secrets(event, ["pypi_token", "INHERITED"])
    with pytest.raises(UsageError, match=r"--secret PYPI_TOKEN\. \('PIPY_TOKEN' was given"):
        check_secrets(event, ["PIPY_TOKEN", "OPTIONAL"])


@pytest.mark.parametrize(
    ("event", "sent", "given"),
    [
        ("workflow_dispatch", None, {"chip": "v4"}),
        ("workflow_dispatch", {"CHIP": "v5e", "note": None}, {"chip": "v4"}),
        ("workflow_dispatch", {"debug": False}, {"chip": "v4", "debug": "false"}),
        ("push", {"debug": False}, {"chip": "v4"}),
    ],
)
def test_the_command_line_wins_over_a_payloads_inputs(event, sent, given):
    assert given_inputs(WORKFLOW.events[event], {"inputs": sent}, {"chip": "v4"}) == given


def test_a_payloads_inputs_must_be_a_mapping():
    with pytest.raises(UsageError, match="'inputs' must be a mapping"):
        given_inputs(WORKFLOW.events["workflow_dispatch"], {"inputs": ["v4"]}, {})
