"""The built-in functions, and the signatures of those that the caller supplies."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from agent.workflow.expressions.errors import MAX_FORMATTED, MAX_RESULT, ExpressionError, too_large
from agent.workflow.expressions.json_text import from_json, to_json
from agent.workflow.expressions.values import Value, describe, equal, fold, is_scalar, to_text

Signatures: TypeAlias = Mapping[str, tuple[int, int]]  # lower-case name -> fewest, most arguments
Arguments: TypeAlias = Sequence[Callable[[], Value]]  # an unused one is not evaluated, nor can fail

_MANY = 255
NO_FUNCTIONS: Signatures = {}
HASH_FILES: Signatures = {"hashfiles": (1, _MANY)}
STEP_STATUS: Signatures = dict.fromkeys(("always", "cancelled", "failure", "success"), (0, 0))
JOB_STATUS: Signatures = {**STEP_STATUS, "failure": (0, _MANY), "success": (0, _MANY)}

_PLACEHOLDER = re.compile(r"(\{\{|\}\}|\{[0-9]{1,3}\}|[{}])")


class Budget:
    """Counts the text that one evaluation builds: nested calls could double it at each level."""

    __slots__ = ("built", "formatted")

    def __init__(self) -> None:
        self.built = self.formatted = 0

    def join(self, pieces: Iterable[str]) -> str:
        kept = []
        for piece in pieces:
            self.built += len(piece)
            if self.built > MAX_RESULT:
                raise too_large(MAX_RESULT)
            kept.append(piece)
        return "".join(kept)


def _case(arguments: Arguments, _: Budget) -> Value:
    for test, result in zip(arguments[:-1:2], arguments[1::2], strict=True):
        holds = test()
        if not isinstance(holds, bool):
            problem = f"A test in case() must be true or false, not {describe(holds)}."
            raise ExpressionError("evaluation", problem)
        if holds:
            return result()
    return arguments[-1]()


def _text_test(test: Callable[[str, str], bool], text: Value, part: Value) -> bool:
    return is_scalar(text) and is_scalar(part) and test(fold(to_text(text)), fold(to_text(part)))


def _contains(arguments: Arguments, _: Budget) -> Value:
    whole, part = arguments[0](), arguments[1]()
    if isinstance(whole, list):
        return any(equal(item, part) for item in whole)
    return _text_test(str.__contains__, whole, part)


def _starts_with(arguments: Arguments, _: Budget) -> Value:
    return _text_test(str.startswith, arguments[0](), arguments[1]())


def _ends_with(arguments: Arguments, _: Budget) -> Value:
    return _text_test(str.endswith, arguments[0](), arguments[1]())


def _format(arguments: Arguments, budget: Budget) -> Value:
    text = budget.join(_fill(to_text(arguments[0]()), [cache(item) for item in arguments[1:]]))
    budget.formatted += len(text)
    if budget.formatted > MAX_FORMATTED:
        raise too_large(MAX_FORMATTED)
    return text


def _fill(pattern: str, arguments: Arguments) -> Iterator[str]:
    for position, piece in enumerate(_PLACEHOLDER.split(pattern)):
        if position % 2 == 0:
            yield piece
        elif piece in ("{{", "}}"):
            yield piece[0]
        elif len(piece) == 1:
            problem = f"format() found a lone '{piece}'. Write '{piece * 2}' for a brace."
            raise ExpressionError("evaluation", problem)
        elif (index := int(piece[1:-1])) < len(arguments):
            yield to_text(arguments[index]())
        else:
            raise ExpressionError("evaluation", f"format() has no argument for {piece}.")


def _join(arguments: Arguments, budget: Budget) -> Value:
    items = arguments[0]()
    if not isinstance(items, list):
        return to_text(items) if is_scalar(items) else ""
    given = arguments[1]() if len(arguments) > 1 else ","
    separator = to_text(given) if is_scalar(given) else ","
    return budget.join(
        (separator if position else "") + to_text(item) for position, item in enumerate(items)
    )


def _to_json(arguments: Arguments, budget: Budget) -> Value:
    return budget.join([to_json(arguments[0]())])


def _from_json(arguments: Arguments, _: Budget) -> Value:
    return from_json(to_text(arguments[0]()))


BUILT_IN: Mapping[str, tuple[Callable[[Arguments, Budget], Value], tuple[int, int]]] = {
    "case": (_case, (3, _MANY)),
    "contains": (_contains, (2, 2)),
    "endswith": (_ends_with, (2, 2)),
    "format": (_format, (1, _MANY)),
    "fromjson": (_from_json, (1, 1)),
    "join": (_join, (1, 2)),
    "startswith": (_starts_with, (2, 2)),
    "tojson": (_to_json, (1, 1)),
}
