"""Values, and the loose rules by which they are converted, compared and looked into."""

import math
import re
from collections.abc import Mapping
from typing import TypeAlias

Value: TypeAlias = bool | int | float | str | list["Value"] | dict[str, "Value"] | None

_DECIMAL = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|Infinity)")
_HEX_OR_OCTAL = re.compile(r"0x[0-9a-fA-F]{1,16}|0o[0-7]{1,22}")


def is_scalar(value: Value) -> bool:
    return not isinstance(value, list | dict)


def describe(value: Value) -> str:
    """The kind of a value, for an error message."""
    match value:
        case None:
            return "null"
        case bool():
            return "a boolean"
        case str():
            return "text" if value else "empty text"
        case list():
            return "a list"
        case dict():
            return "a mapping"
    return "a number"


def truthy(value: Value) -> bool:
    """Only null, false, 0, NaN and '' are false; an empty list or mapping is true."""
    if isinstance(value, float) and math.isnan(value):
        return False
    return bool(value) or not is_scalar(value)


def to_text(value: Value) -> str:
    """A value as it reads in the middle of text."""
    match value:
        case str():
            return value
        case None:
            return ""
        case bool():
            return "true" if value else "false"
        case list():
            return "Array"
        case dict():
            return "Object"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return f"{value:.15G}" if value else "0"


def to_number(value: Value) -> float:
    """NaN for whatever does not read as a number."""
    if isinstance(value, list | dict):
        return math.nan
    if not isinstance(value, str):
        return value or 0
    text = value.strip() or "0"
    if _DECIMAL.fullmatch(text):
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return int(text, 0) if _HEX_OR_OCTAL.fullmatch(text) else math.nan


def fold(text: str) -> str:
    """Upper case, letter for letter, which is how GitHub ignores case."""
    if text.isascii():
        return text.upper()
    return "".join(map(_fold_letter, text))


def _fold_letter(letter: str) -> str:
    upper = letter.upper()
    return upper if len(upper) == 1 and upper.isascii() == letter.isascii() else letter


def compare(left: Value, right: Value) -> float:
    """Negative, zero or positive; NaN, which fails every test, if the two have no order."""
    if isinstance(left, str) and isinstance(right, str):
        left, right = fold(left), fold(right)
        return (left > right) - (left < right)
    if left is right and not is_scalar(left):
        return 0
    first, second = to_number(left), to_number(right)
    return 0 if first == second else first - second


def equal(left: Value, right: Value) -> bool:
    return compare(left, right) == 0


def find_key(mapping: Mapping[str, object], name: str) -> str | None:
    """The key that `name` stands for, ignoring case."""
    if name in mapping:
        return name
    folded = fold(name)
    return next((key for key in mapping if fold(key) == folded), None)


def look_up(mapping: Mapping[str, Value], name: str) -> Value:
    key = find_key(mapping, name)
    return None if key is None else mapping[key]


def select(container: Value, index: Value) -> list[Value]:
    """`container[index]` as a list of one, or of none: a filter tells null from absent."""
    if isinstance(container, dict) and is_scalar(index):
        key = find_key(container, to_text(index))
        return [] if key is None else [container[key]]
    if isinstance(container, list) and 0 <= (position := to_number(index)) < len(container):
        return [container[int(position)]]
    return []


def members(container: Value) -> list[Value]:
    if isinstance(container, dict):
        return list(container.values())
    return container if isinstance(container, list) else []
