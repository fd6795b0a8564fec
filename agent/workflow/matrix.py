"""Expands a matrix into legs, in GitHub's order and by its rules for `include` and `exclude`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from agent.protocol.errors import did_you_mean
from agent.workflow.expressions import Scope, Value, to_text
from agent.workflow.expressions.values import describe, equal, fold, is_scalar, members, select
from agent.workflow.problems import quoted
from agent.workflow.template import Template, TemplateError

MAX_LEGS = 256
MAX_COMBINATIONS = 16_384  # before `exclude`
MAX_VALUES = 1024  # of all axes together
MAX_RULES = 512  # in `include`, and in `exclude`
MAX_SIZE = 10 * 2**20  # characters of all legs as JSON, since each leg is stored apart

Values = dict[str, Value]
Narrowing = Mapping[str, Sequence[str]]  # a key, or a path such as `gpu.arch` -> wanted values
_Axes = dict[str, list[Value]]


class Leg(NamedTuple):
    values: Values  # the `matrix` context
    label: str  # "a, b": what its default name shows, which is not what `include` added


class _MatrixError(Exception):
    """A problem that is yet to be given its place."""


def expand_matrix(matrix: Template, scope: Scope) -> list[Leg]:
    """Empty if every combination is excluded. Raises TemplateError."""
    entries = matrix.mapping(scope)
    try:
        axes = {key: _axis(key, value) for key, value in entries.items() if not _is_rules(key)}
        legs, size = [], 0
        for leg in _expand(axes, _rules("include", entries), _rules("exclude", entries)):
            legs.append(leg)
            _check_count(len(legs))
            size += len(json.dumps(leg.values))
            if size > MAX_SIZE:
                raise _MatrixError(f"The matrix's legs hold over {MAX_SIZE:,} characters.")
        return legs
    except _MatrixError as error:
        raise TemplateError(matrix.place, str(error)) from None


def _is_rules(key: str) -> bool:
    return key in ("include", "exclude")


def _axis(key: str, values: Value) -> list[Value]:
    if not isinstance(values, list):
        raise _MatrixError(f"The matrix needs a list for {quoted(key)}, not {describe(values)}.")
    if not values:
        raise _MatrixError(f"The matrix has no values for {quoted(key)}.")
    return values


def _rules(key: str, entries: Values) -> list[Values]:
    items = entries.get(key, [])
    if not isinstance(items, list):
        raise _MatrixError(f"The matrix needs a list for '{key}', not {describe(items)}.")
    if len(items) > MAX_RULES:
        raise _MatrixError(f"The matrix has over {MAX_RULES} items in '{key}'.")
    rules = [item for item in items if isinstance(item, dict) and item]
    if len(rules) < len(items):
        raise _MatrixError(f"Each item in the matrix's '{key}' must be a mapping with a key.")
    return rules


def _expand(axes: _Axes, include: list[Values], exclude: list[Values]) -> Iterator[Leg]:
    _check(axes, include, exclude)
    known = set(map(fold, axes))
    used = 0
    combinations = product(*axes.values()) if axes else ()
    for combination, excluded, included in zip(
        combinations, _rules_met(axes, exclude), _rules_met(axes, include), strict=True
    ):
        if excluded:
            continue
        values = dict(zip(axes, combination, strict=True))
        added = {
            fold(key): (key, value)
            for bit, rule in enumerate(include)
            if included >> bit & 1
            for key, value in rule.items()
            if fold(key) not in known
        }
        yield Leg(values | dict(added.values()), _label(values))
        used |= included
    for bit, rule in enumerate(include):
        if not used >> bit & 1:
            values = dict(sorted(rule.items(), key=lambda pair: fold(pair[0]) not in known))
            yield Leg(values, _label(values))


def _check(axes: _Axes, include: list[Values], exclude: list[Values]) -> None:
    if not axes and not include:
        raise _MatrixError("The matrix is empty. To run no leg, skip the job with 'if'.")
    sizes = [len(values) for values in axes.values()]
    if sum(sizes) > MAX_VALUES:
        raise _MatrixError(f"The matrix has over {MAX_VALUES:,} values. Split the job.")
    if not exclude:
        _check_count(math.prod(sizes))
    elif math.prod(sizes) > MAX_COMBINATIONS:
        raise _MatrixError(
            f"The matrix has over {MAX_COMBINATIONS:,} combinations before 'exclude'."
            " List the wanted ones under 'include'."
        )
    known = set(map(fold, axes))
    for key in (key for rule in exclude for key in rule):
        if fold(key) not in known:
            problem = f"'exclude' names {quoted(key)}, which is not a key of the matrix."
            raise _MatrixError(problem + did_you_mean(key, axes))


def _check_count(legs: int) -> None:
    if legs > MAX_LEGS:
        raise _MatrixError(f"The matrix has over {MAX_LEGS} legs. Split the job.")


def _rules_met(axes: _Axes, rules: list[Values]) -> list[int]:
    """For each combination in order, a bit for each rule that agrees with it on every axis.

    A value is thus compared with a rule once, not once for each combination that has it.
    """
    if not axes:
        return []
    folded = [{fold(key): value for key, value in rule.items()} for rule in rules]
    met = [(1 << len(rules)) - 1]
    for key, values in zip(map(fold, axes), axes.values(), strict=True):
        wanted = [(1 << bit, rule[key]) for bit, rule in enumerate(folded) if key in rule]
        broken = [sum(bit for bit, part in wanted if not _has(value, part)) for value in values]
        met = [so_far & ~bits for so_far in met for bits in broken]
    return met


def _has(value: Value, part: Value) -> bool:
    """Whether each scalar in `part` is `==` to what `value` has in the same position."""
    if isinstance(part, dict):
        return all(_has(_at(value, key), item) for key, item in part.items())
    if isinstance(part, list):
        return all(_has(_at(value, index), item) for index, item in enumerate(part))
    return equal(value, part)


def _at(value: Value, index: Value) -> Value:
    return next(iter(select(value, index)), None)


def _label(values: Values) -> str:
    return ", ".join(filter(None, _scalars(values)))


def _scalars(value: Value) -> Iterator[str]:
    if is_scalar(value):
        yield to_text(value)
    for member in members(value):
        yield from _scalars(member)


def narrow(legs: Sequence[Values | None], narrowing: Narrowing) -> list[int]:
    """The positions of the wanted legs. A key that none of them has is about other matrices."""
    keys = [key for key in narrowing if any(value_at(leg, key) is not None for leg in legs)]
    return [
        position
        for position, leg in enumerate(legs)
        if all(any(_reads_as(value_at(leg, key), text) for text in narrowing[key]) for key in keys)
    ]


def unmet_narrowing(legs: Sequence[Values | None], narrowing: Narrowing) -> str | None:
    """A sentence on the first wanted value that none of the wanted legs has."""
    legs = [leg for leg in legs if narrow([leg], narrowing)]
    for key, texts in narrowing.items():
        values = [value_at(leg, key) for leg in legs]
        for text in texts:
            if not any(_reads_as(value, text) for value in values):
                return f"No leg with {quoted(f'{key}={text}')} is left to run."
    return None


def value_at(leg: Value, path: str) -> Value:
    if found := select(leg, path):
        return found[0]
    for key in path.split("."):
        leg = _at(leg, key)
    return leg


def _reads_as(value: Value, text: str) -> bool:
    """`3.10` without quotes is the number 3.1, and the user who wrote it asks for 3.10."""
    if value is None or not is_scalar(value):
        return False
    return equal(to_text(value) if isinstance(value, bool) else value, text)
