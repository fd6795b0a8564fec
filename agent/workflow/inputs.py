"""The event of a run, and the typed inputs of a run or a call."""

import math
from collections.abc import Collection, Iterator, Mapping

from agent.protocol.errors import UsageError, did_you_mean
from agent.workflow.expressions import Scope, Value, to_text
from agent.workflow.expressions.values import describe, find_key, to_number
from agent.workflow.model import Call, Event, Input, Workflow
from agent.workflow.problems import MAX_PROBLEMS, quoted
from agent.workflow.template import Template

_PREFERRED_EVENTS = ("push", "workflow_dispatch", "workflow_call")


def choose_event(workflow: Workflow, name: str | None = None) -> Event:
    """The event `name`, or without one the event that best stands for a run by hand."""
    events = workflow.events
    if name is None:
        return events[next(event for event in (*_PREFERRED_EVENTS, *events) if event in events)]
    if key := find_key(events, name):
        return events[key]
    raise UsageError(
        f"{workflow.file} does not run on {quoted(name)}. It runs on: {', '.join(events)}."
        + did_you_mean(name, events)
    )


def given_inputs(
    event: Event, payload: Mapping[str, Value], typed: Mapping[str, str]
) -> dict[str, str]:
    """What `--input` gave, and for the rest what the payload has. To GitHub, null is unset."""
    sent = payload.get("inputs")
    if not event.inputs or sent is None:
        return dict(typed)
    if not isinstance(sent, dict):
        raise UsageError(f"The payload's 'inputs' must be a mapping, not {describe(sent)}.")
    rest = (name for name in sent if sent[name] is not None and find_key(typed, name) is None)
    return {name: to_text(sent[name]) for name in rest} | dict(typed)


def run_inputs(
    workflow: Workflow, event: Event, given: Mapping[str, str], scope: Scope
) -> dict[str, Value]:
    """The `inputs` context for what `--input` gave. Defaults see the `github` and `vars` of
    `scope`. Raises one UsageError with every problem."""
    problems = list(_unknown_inputs(workflow, event, given))
    values: dict[str, Value] = {}
    for name, declared in event.inputs.items():
        if (key := find_key(given, name)) is not None:
            try:
                values[name] = _read(declared, given[key])
            except UsageError as error:
                problems.append(str(error))
        elif declared.required and declared.default is None:
            problems.append(
                f"{declared.place}: The input {quoted(name)} is required."
                f" Pass it with --input {name}=VALUE.{_options(declared)}"
            )
    if problems:
        raise UsageError("\n".join(problems))
    return _with_defaults(event, values, scope)


def dispatch_inputs(inputs: Mapping[str, Value]) -> dict[str, Value]:
    """`github.event.inputs` of a `workflow_dispatch`, where even a boolean is text."""
    return {name: to_text(value) for name, value in inputs.items()}


def check_secrets(event: Event, given: Collection[str]) -> None:
    """Refuses a run that lacks a required secret. Others may be given: a caller can `inherit`."""
    names = {name.lower() for name in given}
    spare = [name for name in given if find_key(event.secrets, name) is None]
    problems = [
        f"{secret.place}: The secret {quoted(name)} is required. Pass it with --secret {name}."
        + "".join(f" ({quoted(other)} was given.)" for other in spare if _is_near(other, name))
        for name, secret in event.secrets.items()
        if secret.required and name.lower() not in names
    ]
    if problems:
        raise UsageError("\n".join(problems))


def call_inputs(call: Call, callee: Workflow, scope: Scope) -> dict[str, Value]:
    """The `inputs` context of a called workflow; `scope` is the caller's."""
    event = callee.events["workflow_call"]
    given = {
        name: typed_input(declared, call.inputs[key], scope)
        for name, declared in event.inputs.items()
        if (key := find_key(call.inputs, name)) is not None
    }
    return _with_defaults(event, given, scope)


def typed_input(declared: Input, value: Template | None, scope: Scope) -> Value:
    """What is unset is false, 0 or empty, as its type has it."""
    if declared.type == "boolean":
        return value.flag(scope) if value else False
    text = value.text(scope) if value else ""
    if declared.type == "number":
        return value.number(scope) if value and text else 0
    return text


def _with_defaults(event: Event, given: dict[str, Value], scope: Scope) -> dict[str, Value]:
    values = dict(given)
    scope = Scope({**scope.contexts, "inputs": values})
    for name, declared in event.inputs.items():
        if name in values:
            continue
        # The form of a dispatch leaves a number blank, where a call makes it 0.
        is_blank = event.name == "workflow_dispatch" and declared.type == "number"
        default = declared.default
        values[name] = "" if is_blank and not default else typed_input(declared, default, scope)
    return {name: values[name] for name in event.inputs}


def _read(declared: Input, text: str) -> Value:
    if declared.type == "boolean":
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        wanted = "true or false"
    elif declared.type == "number":
        if text.strip() and math.isfinite(number := to_number(text)):
            return number
        wanted = "a number"
    elif declared.type == "choice" and text not in declared.options:
        wanted = "one of its options"
    else:
        return text
    raise UsageError(
        f"{declared.place}: The input {quoted(declared.name)} must be {wanted},"
        f" not {quoted(text)}.{_options(declared)}{did_you_mean(text, declared.options)}"
    )


def _options(declared: Input) -> str:
    return f" Its options: {', '.join(declared.options)}." if declared.options else ""


def _unknown_inputs(workflow: Workflow, event: Event, given: Mapping[str, str]) -> Iterator[str]:
    for name in [name for name in given if find_key(event.inputs, name) is None][:MAX_PROBLEMS]:
        takers = [other.name for other in workflow.events.values() if find_key(other.inputs, name)]
        if takers:
            hint = f" Add --event {takers[0]}."
        else:
            known = f" It has: {', '.join(event.inputs)}." if event.inputs else ""
            hint = did_you_mean(name, event.inputs) or known
        yield f"{event.place}: The event '{event.name}' has no input {quoted(name)}.{hint}"


def _is_near(word: str, other: str) -> bool:
    return bool(did_you_mean(word, [other]))
