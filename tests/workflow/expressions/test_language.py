import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.workflow.expressions import (
    HASH_FILES,
    ExpressionError,
    Scope,
    parse_expression,
    to_json,
    truthy,
)

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
CONTEXTS = {
    "github": {"labels": [{"name": "Bug"}, {}, {"name": "gpu"}], "ref-name": "main"},
    "env": {"PATH": "/bin"},
}


def evaluate(text, /, **contexts):
    contexts |= CONTEXTS
    functions = {"hashfiles": lambda *patterns: "+".join(patterns)}
    return parse_expression(text, contexts, HASH_FILES).evaluate(Scope(contexts, functions))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("GitHub.REF-name", "main"),
        ("env.PATH", "/bin"),
        ("env['path']", None),
        ("github.missing.deeper[0]", None),
        ("github.labels.*.name", ["Bug", "gpu"]),
        ("github.labels['2'].name", "gpu"),
        ("contains(github.labels.*.name, 'bug')", True),
        ("startsWith('Straße', 'STRASS')", False),
        ("endsWith(12, 2)", True),
        ("'0x10' == 16 && null == '' && 'a' < 'B' && NaN != NaN", True),
        ("github == github && fromJSON('{}') != fromJSON('{}')", True),
        ("0 || '' || fromJSON('[]') || 'unreached'", []),
        ("format('{{{1}}} {0}', .5, 1e15)", "{1E+15} 0.5"),
        ("format('{0}', 1, fromJSON(''))", "1"),
        ("case(false, fromJSON(''), 1 == 1, 'b', 'c')", "b"),
        ("join(github.labels.*.name, ' ')", "Bug gpu"),
        ("toJSON(fromJSON('{\"é\": [1.0, {}]}'))", '{\n  "é": [\n    1,\n    {}\n  ]\n}'),
        ("hashFiles('a', 'b')", "a+b"),
    ],
)
def test_values(text, value):
    result = evaluate(text)
    assert (result, isinstance(result, bool)) == (value, isinstance(value, bool))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a', 'it\\'s \"b\"']", ["a", 'it\'s "b"']),
        (
            "{os: 'x', 'n': [1, 2,], /* c */ \"u\": \"//k: 'v',]\"}",
            {"os": "x", "n": [1, 2], "u": "//k: 'v',]"},
        ),
    ],
)
def test_from_json_is_as_lenient_as_on_github(text, value):
    assert evaluate("fromJSON(text)", text=text) == value


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ('env.A == "b"', "lexing", "at position 10. Text goes in single quotes"),
        ("env.A = 1", "lexing", "Compare with '=='"),
        ("'open", "lexing", "closing quote"),
        ("githb.ref", "parsing", "Did you mean 'github'"),
        ("contians(1, 2)", "parsing", "Did you mean 'contains'"),
        ("always()", "parsing", "cannot be used here"),
        ("hashFiles()", "parsing", "takes 1 to 255"),
        ("(1 && 2", "parsing", "the expression ends"),
        ("format('{1}', 0)", "evaluation", "no argument for {1}"),
        ("case('yes', 1, 2)", "evaluation", "must be true or false"),
        ("fromJSON('[1')", "evaluation", "bad JSON"),
        (r"""fromJSON('["\ud83d"]')""", "evaluation", "half of a character"),
        ("1" + " " * 21_000, "parsing", "longer than 21,000"),
        ("!" * 20_000 + "1", "parsing", "over 50 levels"),
        ("(" * 10_000 + "1" + ")" * 10_000, "parsing", "over 100 brackets"),
        ("(1||1&&1==1<" * 1000 + "1", "parsing", "over 100 brackets"),
        ("toJSON(" * 40 + "'a'" + ")" * 40, "evaluation", "longer than"),
        ("format('{0}{0}{0}{0}', " * 40 + "'a'" + ")" * 40, "evaluation", "longer than"),
        (f"fromJSON('{'[' * 65}{']' * 65}')", "evaluation", "over 64 levels"),
        (f"fromJSON('{'[' * 20_000}')", "evaluation", "over 64 levels"),
    ],
    ids=lambda text: text[:24],
)
def test_errors(text, kind, message):
    with pytest.raises(ExpressionError) as caught:
        evaluate(text)
    assert caught.value.kind == kind
    assert message in str(caught.value)


@pytest.mark.parametrize("text", ["fromJSON(secret)", "format(secret)", "case(secret, 1, 2)"])
def test_errors_do_not_quote_values(text):
    with pytest.raises(ExpressionError) as caught:
        evaluate(text, secret="hunter2{")
    assert "hunter" not in str(caught.value)


PIECES = [*"()[].,*!<'-= ", "&&", "||", "==", "1", "1e999", "'{0}'", "env", "github", "labels"]
PIECES += ["null", "format(", "fromJSON(", "toJSON(", "join(", "case(", "contains("]


@seeded
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_gives_a_value_or_an_expression_error(text):
    try:
        value = evaluate(text)
    except ExpressionError:
        return
    assert isinstance(value, bool | int | float | str | list | dict | None)


@seeded
@given(st.text())
def test_any_text_can_be_quoted(text):
    assert evaluate("'" + text.replace("'", "''") + "'") == text


def combine(operands):
    """Pairs of an expression, and the same in Python, whose `and` and `or` bind alike."""
    operators = st.sampled_from([("&&", "and"), ("||", "or")])
    return st.one_of(
        operands.map(lambda a: (f"!({a[0]})", f"(not ({a[1]}))")),
        operands.map(lambda a: (f"({a[0]})", f"({a[1]})")),
        st.tuples(operands, operators, operands).map(
            lambda parts: tuple(map(" ".join, zip(*parts, strict=True)))
        ),
    )


@seeded
@given(st.recursive(st.sampled_from("012").map(lambda n: (n, n)), combine, max_leaves=10))
def test_logic_agrees_with_python(pair):
    value, expected = evaluate(pair[0]), eval(pair[1])
    assert (repr(value), truthy(value)) == (repr(expected), bool(expected))


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(10**14), 10**14) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_json_round_trips(value):
    assert to_json(value) == json.dumps(value, indent=2, ensure_ascii=False)
    assert evaluate("fromJSON(toJSON(value))", value=value) == value
