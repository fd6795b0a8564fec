"""What can be wrong with an expression, and the limits that it must keep to."""

from typing import Literal

from agent.protocol.errors import UsageError

MAX_LENGTH = 21_000  # characters of one expression
MAX_DEPTH = 50  # levels of its tree; a chain of && or || is one level
MAX_BRACKETS = 100  # brackets open at once, which need not deepen the tree
MAX_JSON_DEPTH = 64  # levels of what fromJSON reads
MAX_RESULT = 10 * 2**20  # characters that one evaluation may build
MAX_FORMATTED = 2**19  # of those, by format(): the 1 MiB of UTF-16 in GitHub's conformance suite


class ExpressionError(UsageError):
    """Its message never quotes a computed value: a part of a secret would escape the masker."""

    def __init__(self, kind: Literal["lexing", "parsing", "evaluation"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


def too_large(limit: int) -> ExpressionError:
    return ExpressionError("evaluation", f"The result is longer than {limit:,} characters.")
