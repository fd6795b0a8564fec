from agent.worker.actions.inputs import input_warnings
from agent.workflow.action import parse_action

INPUTS = "inputs: {Version: {}, old: {deprecationMessage: Use version.}}\n"


def warnings(runs, *given):
    return list(input_warnings(parse_action(f"{INPUTS}runs: {runs}", "action.yml"), given))


def test_unknown_and_deprecated_inputs_are_named():
    assert warnings("{using: node20, main: a.js}", "VERSION", "old", "verison", "args") == [
        "The input 'old' is deprecated: Use version.",
        "The action has no input 'verison'. Did you mean 'Version'?",
        "The action has no input 'args'. Its inputs are: Version, old.",
    ]


def test_a_docker_action_always_takes_args_and_an_entrypoint():
    assert warnings("{using: docker, image: Dockerfile}", "args", "entryPoint") == []
