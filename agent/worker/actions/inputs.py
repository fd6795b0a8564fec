"""An action's inputs: what is wrong with them, and how its process is told of them."""

from collections.abc import Collection, Iterator

from agent.protocol.errors import did_you_mean
from agent.worker.invocation import Invocation
from agent.workflow.model import Action, Docker


def input_warnings(action: Action, given: Collection[str]) -> Iterator[str]:
    """`given` are the keys of a step's `with`."""
    declared = {name.lower(): details for name, details in action.inputs.items()}
    implied = ("args", "entrypoint") if isinstance(action.runs, Docker) else ()
    for name in given:
        if details := declared.get(name.lower()):
            if details.deprecation:
                yield f"The input '{name}' is deprecated: {details.deprecation}"
        elif name.lower() not in implied:
            known = f" Its inputs are: {', '.join(action.inputs) or 'none'}."
            yield f"The action has no input '{name}'.{did_you_mean(name, action.inputs) or known}"


def action_variables(step: Invocation) -> dict[str, str]:
    inputs = {f"INPUT_{name.replace(' ', '_').upper()}": text for name, text in step.inputs.items()}
    return inputs | {f"STATE_{name}": text for name, text in step.state.items()}
