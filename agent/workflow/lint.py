"""Checks beyond one file's syntax: a call against its callee, and what is valid but beyond us."""

import re
from collections.abc import Iterator, Mapping

from agent.workflow.expressions.values import describe
from agent.workflow.model import Call, Input, Problem, Secret, Workflow
from agent.workflow.problems import near_misses, quoted
from agent.workflow.shapes import fields, items, text_of
from agent.workflow.template import Interpolated, Template

MAX_CALL_DEPTH = 10  # workflows in a chain of calls, the first included

_OTHER_SYSTEM = re.compile(r"(windows|macos)(-.*)?", re.IGNORECASE)
_MATRIX_VALUE = re.compile(r"\$\{\{\s*matrix\.([\w-]+)\s*\}\}")
_WINDOWS_SHELLS = ("cmd", "powershell")
_BACKGROUND_KEYS = ("background", "parallel", "wait", "wait-all", "cancel")
_WITHOUT_EFFECT = {
    "environment": "'environment' has no effect: its protection rules and secrets do not apply.",
    "cancel-timeout-minutes": "'cancel-timeout-minutes' has no effect.",
}

_Fields = Mapping[str, Template]


def check_call(call: Call, callee: Workflow) -> list[Problem]:
    """The errors in how `call` calls `callee`. What an expression gives is checked at run time."""
    event = callee.events.get("workflow_call")
    if event is None:
        problem = f"{callee.file} cannot be called. Add 'workflow_call' to its 'on'."
        return [Problem(call.uses_place, problem)]
    problems = [
        *_check_names("input", call.inputs, event.inputs, call),
        *_check_types(call.inputs, event.inputs),
    ]
    if not call.inherits_secrets:
        problems += _check_names("secret", call.secrets, event.secrets, call)
    return sorted(problems)


def _check_names(
    kind: str, given: _Fields, declared: Mapping[str, Input | Secret], call: Call
) -> Iterator[Problem]:
    given_names, declared_names = set(map(str.lower, given)), set(map(str.lower, declared))
    for name, declaration in declared.items():
        if declaration.required and name.lower() not in given_names:
            problem = f"The called workflow requires the {kind} {quoted(name)}. Pass it."
            yield Problem(call.uses_place, problem)
    unknown = [name for name in given if name.lower() not in declared_names]
    hints = near_misses(unknown, declared)
    for name in unknown:
        problem = f"The called workflow has no {kind} {quoted(name)}."
        yield Problem(given[name].place, problem + hints.get(name, ""))


def _check_types(given: _Fields, declared: Mapping[str, Input]) -> Iterator[Problem]:
    types = {name.lower(): declaration.type for name, declaration in declared.items()}
    for name, value in given.items():
        wanted = types.get(name.lower(), "string")
        if wanted == "string" or not (value.is_literal or isinstance(value, Interpolated)):
            continue
        found = describe(value.literal) if value.is_literal else "text"
        if found != f"a {wanted}":
            problem = (
                f"The input {quoted(name)} is a {wanted}, but {quoted(value.source)} is {found}."
            )
            yield Problem(value.place, problem)


def workflow_warnings(root: _Fields) -> tuple[Problem, ...]:
    """For the checked top-level mapping of a workflow."""
    warnings = set(_shared_warnings(root))
    for job in map(fields, fields(root["jobs"]).values()):
        warnings.update(
            _shared_warnings(job),
            _runner_warnings(job),
            step_warnings(job.get("steps")),
            unsupported_in_job(job),
            (Problem(job[key].place, text) for key, text in _WITHOUT_EFFECT.items() if key in job),
        )
    return tuple(sorted(warnings))


def unsupported_in_job(job: _Fields) -> Iterator[Problem]:
    """What would change a job's result if it were left out, so that the job must fail instead."""
    if snapshot := job.get("snapshot"):
        yield Problem(snapshot.place, "'snapshot' is not supported, so this job fails.")
    for step in map(fields, items(job.get("steps"))):
        for key in _BACKGROUND_KEYS:
            if key in step and step[key].literal is not False:
                problem = f"'{key}' is not supported, so this job fails. Steps run one at a time."
                yield Problem(step[key].place, problem)


def step_warnings(steps: Template | None) -> Iterator[Problem]:
    for step in map(fields, items(steps)):
        yield from _shell_warnings(step.get("shell"))
        if text_of(step.get("uses")).startswith("$/"):
            problem = "'$/' is not supported, so this step fails. Check out the code and use './'."
            yield Problem(step["uses"].place, problem)


def _shared_warnings(section: _Fields) -> Iterator[Problem]:
    """For the keys that a workflow and a job both have."""
    yield from _shell_warnings(fields(fields(section.get("defaults")).get("run")).get("shell"))
    id_token = fields(section.get("permissions")).get("id-token")
    if id_token and text_of(id_token) == "write":
        yield Problem(id_token.place, "No OIDC token is issued, so a step that asks for one fails.")
    queue = fields(section.get("concurrency")).get("queue")
    if queue and text_of(queue) == "max":
        yield Problem(queue.place, "'queue: max' has no effect: only the newest in a group waits.")


def _shell_warnings(shell: Template | None) -> Iterator[Problem]:
    program = text_of(shell).partition(" ")[0]
    if shell and program.lower() in _WINDOWS_SHELLS:
        problem = f"The shell {quoted(program)} needs Windows, so a step that uses it fails."
        yield Problem(shell.place, problem)


def _runner_warnings(job: _Fields) -> Iterator[Problem]:
    """Looks at the labels, and at the matrix's values for one that is `${{ matrix.NAME }}`."""
    runs_on = job.get("runs-on")
    labels = list(items(fields(runs_on).get("labels", runs_on)))
    variables = {match[1] for label in labels if (match := _MATRIX_VALUE.fullmatch(label.source))}
    matrix = fields(fields(job.get("strategy")).get("matrix"))
    for values in (matrix, *map(fields, items(matrix.get("include")))):
        labels += [label for name in values if name in variables for label in items(values[name])]
    for label in labels:
        if _OTHER_SYSTEM.fullmatch(text := text_of(label)):
            problem = f"Hosts run Linux, so a job for {quoted(text)} needs a profile of that name."
            yield Problem(label.place, problem)
