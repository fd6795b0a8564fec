"""Turns the text of an expression into a tree, checking each name against those allowed."""

import math
from collections.abc import Collection

from agent.protocol.errors import did_you_mean
from agent.workflow.expressions.errors import MAX_BRACKETS, MAX_DEPTH, MAX_LENGTH, ExpressionError
from agent.workflow.expressions.functions import (
    BUILT_IN,
    HASH_FILES,
    NO_FUNCTIONS,
    STEP_STATUS,
    Signatures,
)
from agent.workflow.expressions.lexer import Token, tokenize
from agent.workflow.expressions.tree import (
    Call,
    Chain,
    Comparison,
    Constant,
    Context,
    Expression,
    Index,
    Not,
    Star,
    Term,
)
from agent.workflow.expressions.values import Value

_PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "<": 4, "<=": 4, ">": 4, ">=": 4}
_KEYWORDS: dict[str, Value] = {
    "null": None,
    "true": True,
    "false": False,
    "NaN": math.nan,
    "Infinity": math.inf,
}


def parse_expression(
    text: str, contexts: Collection[str] = (), functions: Signatures = NO_FUNCTIONS
) -> Expression:
    """`text` has no `${{ }}`. It may name `contexts`, `functions` and the built-in functions."""
    if len(text) > MAX_LENGTH:
        raise _error(f"The expression is longer than {MAX_LENGTH:,} characters.")
    return _Parser(tokenize(text), contexts, functions).parse()


class _Parser:
    def __init__(
        self, tokens: list[Token], contexts: Collection[str], functions: Signatures
    ) -> None:
        self._ahead = tokens[::-1]
        self._contexts = contexts
        self._functions = functions
        self._calls: set[str] = set()
        self._open_brackets = 0

    def parse(self) -> Expression:
        root = Constant(None) if self._ahead[-1].kind == "end" else self._operation()
        self._expect("end", "an operator")
        if root.depth > MAX_DEPTH:
            raise _error(f"The expression is nested over {MAX_DEPTH} levels deep.")
        return Expression(root, frozenset(self._calls))

    def _accept(self, kind: str) -> bool:
        found = self._ahead[-1].kind == kind
        if found:
            self._ahead.pop()
        return found

    def _expect(self, kind: str, wanted: str) -> Token:
        token = self._ahead.pop()
        if token.kind != kind:
            raise _unexpected(token, wanted)
        return token

    def _operation(self, above: int = 0) -> Term:
        """Operands joined by the operators that bind tighter than `above`."""
        left = self._operand()
        while (precedence := _PRECEDENCE.get(symbol := self._ahead[-1].kind, 0)) > above:
            if symbol in ("&&", "||"):
                operands = [left]
                while self._accept(symbol):
                    operands.append(self._operation(precedence))
                left = _chain(symbol, operands)
            else:
                self._ahead.pop()
                left = Comparison(symbol, left, self._operation(precedence))
        return left

    def _bracketed(self) -> Term:
        self._open_brackets += 1
        if self._open_brackets > MAX_BRACKETS:
            raise _error(f"The expression has over {MAX_BRACKETS} brackets open at once.")
        term = self._operation()
        self._open_brackets -= 1
        return term

    def _operand(self) -> Term:
        negations = 0
        while self._accept("!"):
            negations += 1
        token = self._ahead.pop()
        term: Term
        if token.kind in ("string", "number"):
            term = Constant(token.value)
        elif token.text in _KEYWORDS:
            term = Constant(_KEYWORDS[token.text])
        elif token.kind == "name":
            term = self._indexed(self._call(token) if self._accept("(") else self._context(token))
        elif token.kind == "(":
            group = self._bracketed()
            self._expect(")", "')'")
            term = self._indexed(group)
        else:
            raise _unexpected(token, "a value")
        for _ in range(negations):
            term = Not(term)
        return term

    def _indexed(self, term: Term) -> Term:
        while True:
            if self._accept("["):
                term = Star(term) if self._accept("*") else Index(term, self._bracketed())
                self._expect("]", "']'")
            elif not self._accept("."):
                return term
            elif self._accept("*"):
                term = Star(term)
            else:
                term = Index(term, Constant(self._expect("name", "a property's name").text))

    def _context(self, token: Token) -> Term:
        name = token.text.lower()
        if name not in self._contexts and name not in map(str.lower, self._contexts):
            hint = did_you_mean(name, [*self._contexts, "true", "false", "null"])
            known = ", ".join(sorted(self._contexts)) or "none"
            raise _error(f"The context {token} is not known here (known: {known}).{hint}")
        return Context(name)

    def _call(self, token: Token) -> Term:
        name = token.text.lower()
        fewest, most = self._signature(token)
        arguments = []
        if not self._accept(")"):
            arguments.append(self._bracketed())
            while self._accept(","):
                arguments.append(self._bracketed())
            self._expect(")", "',' or ')'")
        if not fewest <= len(arguments) <= most:
            wanted = fewest if fewest == most else f"{fewest} to {most}"
            raise _error(f"The function {token} takes {wanted} argument(s), not {len(arguments)}.")
        if name == "case" and len(arguments) % 2 == 0:
            raise _error(f"The function {token} takes pairs of test and result, then a default.")
        self._calls.add(name)
        return Call(name, *arguments)

    def _signature(self, token: Token) -> tuple[int, int]:
        name = token.text.lower()
        if name in BUILT_IN:
            return BUILT_IN[name][1]
        if name in self._functions:
            return self._functions[name]
        if name in STEP_STATUS or name in HASH_FILES:
            raise _error(f"The function {token} cannot be used here.")
        hint = did_you_mean(name, [*BUILT_IN, *self._functions])
        raise _error(f"The function {token} is not known.{hint}")


def _chain(symbol: str, operands: list[Term]) -> Chain:
    """Brackets around a part of a chain change nothing, so they do not count as depth."""
    flat: list[Term] = []
    for term in operands:
        flat += term.operands if isinstance(term, Chain) and term.name == symbol else [term]
    return Chain(symbol, *flat)


def _unexpected(token: Token, wanted: str) -> ExpressionError:
    found = "the expression ends" if token.kind == "end" else f"found {token}"
    return _error(f"Expected {wanted}, but {found}.")


def _error(message: str) -> ExpressionError:
    return ExpressionError("parsing", message)
