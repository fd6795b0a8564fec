import math

import pytest

from agent.workflow.problems import Problems, WorkflowError
from agent.workflow.reader import MAX_BYTES, MAX_DEPTH, MAX_VALUES, decode, read_yaml
from agent.workflow.template import Place
from tests.support.workflows import errors_of


def read(source, file="ci.yml"):
    problems = Problems()
    root = read_yaml(source, file, problems)
    problems.raise_any()
    return root


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("on", "on"), ("no", "no"), ("True", True), ("FALSE", False), ("tRue", "tRue"),
        ("", None), ("~", None), ("'null'", "null"), ("0755", 755.0), ("0o10", 8.0),
        ("0xff", 255.0), ("1_000", "1_000"), ("22:22", "22:22"), ("3.10", 3.1), ("1e3", 1000.0),
        ("-.inf", -math.inf), ("2002-12-14", "2002-12-14"), (">-\n  3.10", "3.10"),
        ("!!str 1", "1"), ("!!float 1", 1.0),
        pytest.param("9" * 5000, math.inf, id="huge decimal"),
        pytest.param("0o" + "7" * 5000, math.inf, id="huge octal"),
    ],
)  # fmt: skip
def test_scalars_follow_yaml_1_2(text, value):
    found = read(f"key: {text}").get("key").literal
    assert (found, type(found)) == (value, type(value))


def test_keys_are_text_as_written():
    assert read("on: a\n3.10: b\nnull: c").literal == {"on": "a", "3.10": "b", "null": "c"}


def test_a_byte_order_mark_and_crlf_change_nothing():
    clean = "a: 1\nrun: |\n  one\n  two\nb: [x]\n"
    saved = read(decode(b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode(), "ci.yml"))
    assert saved.literal == read(clean).literal
    assert saved.place == Place("ci.yml", 1, 1)
    assert saved.get("b").place == Place("ci.yml", 5, 4)


def test_an_alias_stands_for_its_anchor():
    assert read("a: &x {b: [1]}\nc: *x").literal == {"a": {"b": [1]}, "c": {"b": [1]}}


@pytest.mark.parametrize(
    ("source", "start"),
    [
        ("# nothing\n", "1:1: The file is empty"),
        ("a: 1\nb: 2\nA: 3", "3:1: 'A' is already set on line 1"),
        ("a:\n\tb: 1", "2:1: This line is indented with a tab"),
        ("a:\n  b: 1\n\xa0\xa0c: 1", "3:1: This line is indented with the character U+00A0"),
        ("a:\xa0x\nb: 1", "1:3: A no-break space"),
        ("```yaml\na: 1\n```", "1:1: This line is a Markdown code fence"),
        ("run: echo a: b", "1:12: A ':' cannot stand here"),
        ("a: 'open\nb: 1\n", "3:1: This is not valid YAML"),
        ("a: 1\n---\nb: 1", "2:1: A second YAML document"),
        ("a: &x [*x]", "1:8: No anchor 'x' is complete"),
        ("paths: [*.py]", "1:9: A value that starts with '*'"),
        ("a: &x {b: 1}\nc: {<<: *x}", "2:5: Workflows have no merge key"),
        ("if: !failure() && x", "1:5: A value that starts with '!'"),
        ("if: !failure()", "1:5: The tag '!failure()' is not known. Quote"),
        ("a: !!int x", "1:4: The text 'x' does not fit"),
        ("a: {{ b }}", "1:5: A key must be text"),
        ("a: 1\nb: \x1b[0m", "2:4: YAML does not allow the character U+001B"),
        (
            "a: 1".encode("utf-16-le").decode(),
            "1:2: YAML does not allow the character U+0000. Save",
        ),
        ("a: \ud800", "1:4: YAML does not allow"),
    ],
    ids=ascii,
)
def test_a_fault_is_named_with_its_place(source, start):
    (error,) = errors_of(source, read)
    assert error.startswith(f"ci.yml:{start}")


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_another_encoding_is_named(encoding, line):
    with pytest.raises(WorkflowError, match=rf"ci.yml:{line}:\d+: .* Save it as UTF-8"):
        decode("on: push\nname: café".encode(encoding), "ci.yml")


def test_the_size_limit():
    assert read("a" * MAX_BYTES).literal == "a" * MAX_BYTES
    assert "over 1 MiB" in errors_of("a" * (MAX_BYTES + 1), read)[0]


def test_the_nesting_limit():
    assert read("[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH).is_literal
    for source in ("[" * (MAX_DEPTH + 1) + "1" + "]" * (MAX_DEPTH + 1), "[" * 1_000_000):
        assert "nested more than" in errors_of(source, read)[0]


def test_nesting_counts_through_aliases():
    chain = "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(MAX_DEPTH))
    assert "nested more than" in errors_of("- &a0 x\n" + chain, read)[0]


def test_the_expansion_limits():
    assert len(read("[" + "1," * (MAX_VALUES - 1) + "]").items) == MAX_VALUES - 1
    doubling = "- &a0 ''\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    long_text = f"- &a {'x' * 500_000}\n" + "- *a\n" * 8
    for source in (doubling, long_text):
        assert "aliases expanded" in errors_of(source, read)[0]
