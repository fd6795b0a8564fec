"""A parsed expression and its evaluation."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from agent.workflow.expressions.errors import ExpressionError
from agent.workflow.expressions.functions import BUILT_IN, Budget
from agent.workflow.expressions.values import (
    Value,
    compare,
    is_scalar,
    look_up,
    members,
    select,
    to_text,
    truthy,
)

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Scope(NamedTuple):
    """What an expression can see. A context that is missing reads as null."""

    contexts: Mapping[str, Value]
    functions: Mapping[str, Callable[..., Value]] = {}  # by lower-case name


class Term(ABC):
    """A node of the tree."""

    __slots__ = ("depth", "operands")

    def __init__(self, *operands: "Term") -> None:
        self.operands = operands
        self.depth: int = 1 + max((operand.depth for operand in operands), default=0)

    @abstractmethod
    def evaluate(self, scope: Scope, budget: Budget) -> Value: ...


class Constant(Term):
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        super().__init__()
        self.value = value

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        return self.value


class Named(Term):
    """A term that is told from others of its kind by a name or a symbol."""

    __slots__ = ("name",)

    def __init__(self, name: str, *operands: Term) -> None:
        super().__init__(*operands)
        self.name = name


class Context(Named):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        return look_up(scope.contexts, self.name)


class Call(Named):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        arguments = [partial(operand.evaluate, scope, budget) for operand in self.operands]
        if self.name in BUILT_IN:
            function, _ = BUILT_IN[self.name]
            return function(arguments, budget)
        if self.name not in scope.functions:
            raise ExpressionError("evaluation", f"{self.name}() cannot be used here.")
        return scope.functions[self.name](*(argument() for argument in arguments))


class Comparison(Named):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        left, right = self.operands
        order = compare(left.evaluate(scope, budget), right.evaluate(scope, budget))
        return bool(_COMPARISONS[self.name](order, 0))


class Chain(Named):
    """`a && b && c` or `a || b || c`: the first operand that decides it, else the last."""

    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        decisive = self.name == "||"
        for operand in self.operands:
            value = operand.evaluate(scope, budget)
            if truthy(value) == decisive:
                break
        return value


class Not(Term):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        return not truthy(self.operands[0].evaluate(scope, budget))


class _Filtered(list[Value]):
    """What a `*` yields. An index applies to each of its items, not to the list."""


class Star(Term):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        target = self.operands[0].evaluate(scope, budget)
        if isinstance(target, _Filtered):
            return _Filtered(member for item in target for member in members(item))
        return _Filtered(members(target))


class Index(Term):
    __slots__ = ()

    def evaluate(self, scope: Scope, budget: Budget) -> Value:
        left, right = self.operands
        target = left.evaluate(scope, budget)
        if is_scalar(target):
            return None
        index = right.evaluate(scope, budget)
        if isinstance(target, _Filtered):
            return _Filtered(found for item in target for found in select(item, index))
        if isinstance(left, Context) and left.name == "env" and isinstance(target, dict):
            return target.get(to_text(index))  # on Linux, `path` is not `PATH`
        found = select(target, index)
        return found[0] if found else None


class Expression(NamedTuple):
    root: Term
    calls: frozenset[str]  # the functions that it names, in lower case

    def evaluate(self, scope: Scope) -> Value:
        return self.root.evaluate(scope, Budget())
