"""The language inside `${{ }}`, as GitHub's runner evaluates it."""

from agent.workflow.expressions.errors import ExpressionError
from agent.workflow.expressions.functions import (
    HASH_FILES,
    JOB_STATUS,
    NO_FUNCTIONS,
    STEP_STATUS,
    Signatures,
)
from agent.workflow.expressions.json_text import to_json
from agent.workflow.expressions.parser import parse_expression
from agent.workflow.expressions.tree import Expression, Scope
from agent.workflow.expressions.values import Value, to_text, truthy

__all__ = [
    "HASH_FILES",
    "JOB_STATUS",
    "NO_FUNCTIONS",
    "STEP_STATUS",
    "Expression",
    "ExpressionError",
    "Scope",
    "Signatures",
    "Value",
    "parse_expression",
    "to_json",
    "to_text",
    "truthy",
]
