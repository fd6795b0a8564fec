"""Builds the events of a workflow from its checked `on`."""

import math
import re
from typing import cast

from agent.workflow.expressions.values import to_number
from agent.workflow.model import Event, Input, InputType, Secret
from agent.workflow.problems import Problems, quoted
from agent.workflow.shapes import fields, items, pairs, text_of
from agent.workflow.template import Template

# The name, the lowest and highest number, and the words that stand for numbers from the lowest.
_CRON_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 0, 6, "sun mon tue wed thu fri sat"),
)
_CRON_RANGE = re.compile(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/0*[1-9][0-9]?)?", re.ASCII)


def build_events(on: Template, problems: Problems) -> dict[str, Event]:
    if not on.literal and on.is_literal:
        problems.add(on.place, "'on' names no event. Add one, such as 'push'.")
    if configured := pairs(on):
        return {text_of(name): _event(name, body, problems) for name, body in configured}
    return {text_of(name): _event(name, None, problems) for name in items(on)}


def _event(name: Template, body: Template | None, problems: Problems) -> Event:
    settings = fields(body)
    inputs, secrets, outputs = (settings.pop(key, None) for key in ("inputs", "secrets", "outputs"))
    filters = {key: tuple(map(text_of, items(value))) for key, value in settings.items()}
    if text_of(name) == "schedule":
        filters["cron"] = tuple(_cron(fields(item)["cron"], problems) for item in items(body))
    return Event(
        place=name.place,
        name=text_of(name),
        filters=filters,
        inputs={text_of(key): _input(key, value, problems) for key, value in pairs(inputs)},
        secrets={
            text_of(key): Secret(key.place, text_of(key), is_required(value))
            for key, value in pairs(secrets)
        },
        outputs={key: fields(value)["value"] for key, value in fields(outputs).items()},
    )


def is_required(declaration: Template) -> bool:
    return text_of(fields(declaration).get("required")).lower() == "true"


def _input(key: Template, declaration: Template, problems: Problems) -> Input:
    name, declared = text_of(key), fields(declaration)
    kind = cast(InputType, text_of(declared.get("type")) or "string")
    options = tuple(map(text_of, items(declared.get("options")))) if kind == "choice" else ()
    if kind == "choice" and not options:
        problems.add(declaration.place, f"The choice {quoted(name)} needs a list of 'options'.")
    default = declared.get("default")
    if default and (text := text_of(default)) and not _reads_as(kind, text):
        problems.add(default.place, f"The default {quoted(text)} is not a {kind}.")
    description = text_of(declared.get("description"))
    return Input(key.place, name, kind, is_required(declaration), default, options, description)


def _reads_as(kind: InputType, text: str) -> bool:
    if kind == "boolean":
        return text.lower() in ("true", "false")
    return kind != "number" or not math.isnan(to_number(text))


def _cron(written: Template, problems: Problems) -> str:
    text = text_of(written)
    parts = text.lower().split()
    if len(parts) != len(_CRON_FIELDS):
        names = ", ".join(name for name, *_ in _CRON_FIELDS)
        problems.add(written.place, f"The schedule {quoted(text)} needs five fields: {names}.")
        return text
    for part, (name, low, high, words) in zip(parts, _CRON_FIELDS, strict=True):
        if not all(_is_cron_range(piece, low, high, words.split()) for piece in part.split(",")):
            problem = f"The schedule's {name} {quoted(part)} is not valid. Use {low} to {high}."
            problems.add(written.place, problem)
    return text


def _is_cron_range(text: str, low: int, high: int, words: list[str]) -> bool:
    if not (match := _CRON_RANGE.fullmatch(text)):
        return False
    ends = [end for end in match.groups() if end]
    if not all(end.isdigit() or end in words for end in ends):
        return False
    numbers = [low, *(low + words.index(end) if end in words else int(end) for end in ends), high]
    return numbers == sorted(numbers)
