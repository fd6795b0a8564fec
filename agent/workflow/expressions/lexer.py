"""Splits an expression into tokens."""

import math
import re
from typing import NamedTuple

from agent.workflow.expressions.errors import ExpressionError
from agent.workflow.expressions.values import Value, to_number

_IN_WORD = r"[^\s()\[\],.!<>=&|]"
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<symbol> [!<>=]= | && | \|\| | [()\[\],.*!<>] )
      | (?P<string> '(?>(?:[^']++|'')*)' )
      | (?P<number> [-+0-9](?:{_IN_WORD}|\.)* )
      | (?P<name> [A-Za-z_][A-Za-z0-9_-]*+(?!{_IN_WORD}) )
      | (?P<stray> \S{_IN_WORD}* )
    )""",
    re.VERBOSE,
)
_FRACTION = re.compile(rf"\s*(?P<number>(?:{_IN_WORD}|\.)+)")
_ENDS_OPERAND = frozenset(("name", "number", "string", ")", "]", "*"))
_HINTS = {
    '"': " Text goes in single quotes.",
    "'": " Its closing quote is missing.",
    "=": " Compare with '=='.",
    "$": " Inside an expression, leave out '${{ }}'.",
}


class Token(NamedTuple):
    kind: str  # "name", "number", "string", "end", or the symbol itself
    text: str
    position: int  # counts from 1
    value: Value = None

    def __str__(self) -> str:
        quoted = self.text if self.kind == "string" else f"'{self.text}'"
        return f"{quoted} at position {self.position}"


def tokenize(text: str) -> list[Token]:
    """The tokens, the last of which is of kind "end"."""
    tokens: list[Token] = []
    offset = 0
    while match := _TOKEN.match(text, offset):
        if match["symbol"] == "." and not (tokens and tokens[-1].kind in _ENDS_OPERAND):
            match = _FRACTION.match(text, offset) or match
        tokens.append(_token(match))
        offset = match.end()
    return [*tokens, Token("end", "", len(text) + 1)]


def _token(match: re.Match[str]) -> Token:
    kind = str(match.lastgroup)
    text, position = match[kind], match.start(kind) + 1
    if kind == "symbol":
        return Token(text, text, position)
    if kind == "name":
        return Token(kind, text, position)
    if kind == "string":
        return Token(kind, text, position, text[1:-1].replace("''", "'"))
    if kind == "number" and not math.isnan(number := to_number(text)):
        return Token(kind, text, position, number)
    problem = f"Cannot read {Token(kind, text, position)}.{_HINTS.get(text[0], '')}"
    raise ExpressionError("lexing", problem)
