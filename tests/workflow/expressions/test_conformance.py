"""GitHub's cross-language suite for expressions."""

import json

import pytest

from agent.workflow.expressions import ExpressionError, Scope, parse_expression
from tests.support.shared import shared_data

FILES = sorted(shared_data("expressions").glob("*.json"))


def cases(file):
    return [case for group in json.loads(file.read_text()).values() for case in group]


def exactly(value):
    """Python holds `True == 1` and ignores the order of keys; this form does neither."""
    return json.dumps(json.loads(json.dumps(value), parse_int=lambda text: float(text) + 0.0))


def outcome(case):
    contexts = case.get("contexts", {})
    try:
        return exactly(parse_expression(case["expr"], contexts).evaluate(Scope(contexts)))
    except ExpressionError as error:
        return f"{error.kind} error"


def expected(case):
    if "err" in case:
        return f"{case['err']['kind']} error"
    value = case["result"].get("value")
    return exactly(0 if value == 0 and case["result"]["kind"] == "Number" else value)


def test_the_suite_is_whole():
    assert sum(len(cases(file)) for file in FILES) == 1020


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_case(file):
    assert [(case["expr"], outcome(case)) for case in cases(file)] == [
        (case["expr"], expected(case)) for case in cases(file)
    ]
