"""Pieces of a workflow that may hold expressions, and that remember where they were written."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from agent.protocol.errors import UsageError
from agent.workflow.expressions import (
    NO_FUNCTIONS,
    STEP_STATUS,
    Expression,
    ExpressionError,
    Scope,
    Signatures,
    Value,
    parse_expression,
    to_text,
    truthy,
)
from agent.workflow.expressions.functions import Budget
from agent.workflow.expressions.tree import Constant
from agent.workflow.expressions.values import describe, fold, is_scalar, to_number

# What follows `${{`, up to the first `}}` outside quotes.
_UNTIL_CLOSED = re.compile(r"((?>(?:[^'}]++|'[^']*+'|\}(?!\}))*))\}\}")
_NOTHING = Scope({})


class Place(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class TemplateError(UsageError):
    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(f"{place}: {problem}")
        self.place = place
        self.problem = problem


class Template(ABC):
    """Every method that takes a scope raises TemplateError if the value is not to be had."""

    __slots__ = ("place",)

    def __init__(self, place: Place) -> None:
        self.place = place

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r} at {self.place})"

    @property
    @abstractmethod
    def source(self) -> str:
        """The text as it was written; lists and mappings are shown in flow style."""

    @property
    def is_literal(self) -> bool:
        """Whether there is no expression anywhere in it."""
        return False

    @property
    def literal(self) -> Value:
        """The value if it `is_literal`, else None."""
        return self.evaluate(_NOTHING) if self.is_literal else None

    @abstractmethod
    def evaluate(self, scope: Scope) -> Value:
        """The result may share parts with the scope's contexts: do not change it."""

    def text(self, scope: Scope) -> str:
        return self._as_text(self.evaluate(scope))

    def flag(self, scope: Scope) -> bool:
        """Text that spells a boolean counts, as outputs are text; what is unset is false."""
        value = self.evaluate(scope)
        word = to_text(value).lower()
        if word not in ("true", "false", ""):
            raise self.mismatch("true or false", value)
        return word == "true"

    def number(self, scope: Scope) -> float:
        value = self.evaluate(scope)
        number = to_number(value)
        if isinstance(value, bool) or value in (None, "") or not math.isfinite(number):
            raise self.mismatch("a number", value)
        return float(number)

    def mapping(self, scope: Scope) -> dict[str, Value]:
        value = self.evaluate(scope)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise self.mismatch("a mapping", value)
        return value

    def strings(self, scope: Scope) -> dict[str, str]:
        """A mapping of names to text, such as `env`, `with` or `outputs`."""
        return {
            name: self._as_text(value, f"text for '{name}'")
            for name, value in self.mapping(scope).items()
        }

    def texts(self, scope: Scope) -> list[str]:
        """A list of text. A scalar counts as one item, and null as none."""
        value = self.evaluate(scope)
        if value is None:
            return []
        return [self._as_text(item) for item in (value if isinstance(value, list) else [value])]

    def mismatch(self, wanted: str, value: Value) -> TemplateError:
        """The error for a value, computed from this template, that is of the wrong kind."""
        problem = f"Expected {wanted}, but {_excerpt(self.source)} gives {describe(value)}."
        return TemplateError(self.place, problem)

    def _as_text(self, value: Value, wanted: str = "text") -> str:
        if not is_scalar(value):
            raise self.mismatch(wanted, value)
        return to_text(value)


class _Scalar(Template):
    __slots__ = ("_source",)

    def __init__(self, place: Place, source: str) -> None:
        super().__init__(place)
        self._source = source

    @property
    def source(self) -> str:
        return self._source


class Literal(_Scalar):
    __slots__ = ("value",)

    def __init__(self, value: Value, place: Place, source: str | None = None) -> None:
        super().__init__(place, to_text(value) if source is None else source)
        self.value = value

    @property
    def is_literal(self) -> bool:
        return True

    def evaluate(self, scope: Scope) -> Value:
        return self.value


class Computed(_Scalar):
    """One expression and nothing else. Its value may be of any kind."""

    __slots__ = ("expression",)

    def __init__(self, expression: Expression, place: Place, source: str) -> None:
        super().__init__(place, source)
        self.expression = expression

    def evaluate(self, scope: Scope) -> Value:
        try:
            return self.expression.evaluate(scope)
        except ExpressionError as error:
            raise _located(error, self.place, self.source) from None


class Interpolated(_Scalar):
    """Text with expressions in it."""

    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[Literal | Computed], place: Place, source: str) -> None:
        super().__init__(place, source)
        self.parts = tuple(parts)

    def evaluate(self, scope: Scope) -> Value:
        try:
            return Budget().join(to_text(part.evaluate(scope)) for part in self.parts)
        except ExpressionError as error:
            raise _located(error, self.place, self.source) from None


class Insert(_Scalar):
    """The key `${{ insert }}`, which merges its value into the mapping around it."""

    __slots__ = ()

    def evaluate(self, scope: Scope) -> Value:
        raise TemplateError(self.place, "'${{ insert }}' can only be a key of a mapping.")


class Condition(_Scalar):
    """An `if`. It evaluates to a boolean, and asks `success()` unless it `checks_status`."""

    __slots__ = ("checks_status", "test")

    def __init__(self, test: Template, source: str) -> None:
        super().__init__(test.place, source)
        self.test = test
        parts = test.parts if isinstance(test, Interpolated) else (test,)
        self.checks_status = any(
            isinstance(part, Computed) and not part.expression.calls.isdisjoint(STEP_STATUS)
            for part in parts
        )

    def evaluate(self, scope: Scope) -> Value:
        if not self.checks_status and not scope.functions["success"]():
            return False
        return truthy(self.test.evaluate(scope))


class SequenceTemplate(Template):
    __slots__ = ("items",)

    def __init__(self, items: Iterable[Template], place: Place) -> None:
        super().__init__(place)
        self.items = tuple(items)

    @property
    def source(self) -> str:
        return "[" + ", ".join(item.source for item in self.items) + "]"

    @property
    def is_literal(self) -> bool:
        return all(item.is_literal for item in self.items)

    def evaluate(self, scope: Scope) -> Value:
        values: list[Value] = []
        for item in self.items:
            value = item.evaluate(scope)
            # As on GitHub, an expression that gives a list is spliced in.
            values += value if isinstance(item, Computed) and isinstance(value, list) else [value]
        return values


class MappingTemplate(Template):
    __slots__ = ("pairs",)

    def __init__(self, pairs: Iterable[tuple[Template, Template]], place: Place) -> None:
        super().__init__(place)
        self.pairs = tuple(pairs)

    @property
    def source(self) -> str:
        return "{" + ", ".join(f"{key.source}: {value.source}" for key, value in self.pairs) + "}"

    @property
    def is_literal(self) -> bool:
        return all(key.is_literal and value.is_literal for key, value in self.pairs)

    def get(self, name: str) -> Template | None:
        """The value under a key that is written out, for evaluating it apart from the rest."""
        return next((value for key, value in self.pairs if key.literal == name), None)

    def evaluate(self, scope: Scope) -> Value:
        return {name: value for name, value, _ in self._entries(scope)}

    def strings(self, scope: Scope) -> dict[str, str]:
        return {
            name: origin._as_text(value, f"text for '{name}'")
            for name, value, origin in self._entries(scope)
        }

    def _entries(self, scope: Scope) -> Iterator[tuple[str, Value, Template]]:
        seen = set()
        for key, origin in self.pairs:
            if isinstance(key, Insert):
                entries = origin.mapping(scope)
            else:
                entries = {key.text(scope): origin.evaluate(scope)}
            for name, value in entries.items():
                if fold(name) in seen:
                    raise TemplateError(key.place, f"The key '{name}' is given twice.")
                seen.add(fold(name))
                yield name, value, origin


def parse_template(
    text: str, place: Place, contexts: Collection[str] = (), functions: Signatures = NO_FUNCTIONS
) -> Template:
    """The template for a YAML string. An `Insert` is only valid as a key: the caller checks."""
    parts: list[Literal | Computed] = []
    offset = 0
    while (start := text.find("${{", offset)) >= 0:
        closed = _UNTIL_CLOSED.match(text, start + 3)
        if not closed:
            problem = f"{_excerpt(text[start:])} is not closed: a '}}}}' or a quote is missing."
            raise TemplateError(place, problem)
        inner, source = closed[1].strip(), text[start : closed.end()]
        if not inner:
            raise TemplateError(place, "There is no expression between '${{' and '}}'.")
        if inner == "insert":
            if source != text:
                raise TemplateError(place, "'${{ insert }}' cannot be a part of other text.")
            return Insert(place, text)
        if start > offset:
            parts.append(Literal(text[offset:start], place))
        parts.append(_compute(inner, source, place, contexts, functions))
        offset = closed.end()
    if offset < len(text) or not parts:
        parts.append(Literal(text[offset:], place))
    return Interpolated(parts, place, text) if len(parts) > 1 else _unquoted(parts[0])


def parse_condition(
    text: str, place: Place, contexts: Collection[str] = (), functions: Signatures = STEP_STATUS
) -> Condition:
    """The template for an `if`, with or without `${{ }}`. Blank text means `success()`."""
    test = parse_template(text, place, contexts, functions)
    if isinstance(test, Literal | Insert):
        bare = to_text(test.literal).strip() if test.is_literal else "insert"
        test = _compute(bare or "true", bare, place, contexts, functions)
    return Condition(test, text if text.strip() else "success()")


def _compute(
    text: str, source: str, place: Place, contexts: Collection[str], functions: Signatures
) -> Computed:
    try:
        return Computed(parse_expression(text, contexts, functions), place, source)
    except ExpressionError as error:
        raise _located(error, place, text) from None


def _unquoted(part: Literal | Computed) -> Template:
    """`${{ 'text' }}` is how a literal is escaped, so it counts as one."""
    root = part.expression.root if isinstance(part, Computed) else None
    if isinstance(root, Constant) and isinstance(root.value, str):
        return Literal(root.value, part.place, part.source)
    return part


def _located(error: ExpressionError, place: Place, source: str) -> TemplateError:
    return TemplateError(place, f"In {_excerpt(source)}: {error}")


def _excerpt(source: str, width: int = 120) -> str:
    line = " ".join(source.split())
    return f"`{line}`" if len(line) <= width else f"`{line[:width]}…`"
