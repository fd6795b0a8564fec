import pytest

from agent.workflow.expressions import Scope
from agent.workflow.template import (
    MappingTemplate,
    Place,
    SequenceTemplate,
    TemplateError,
    parse_condition,
    parse_template,
)

PLACE = Place("ci.yml", 3, 9)
SCOPE = Scope({"v": {"n": 2, "word": "hi", "list": ["a", 1], "map": {"A": True}, "no": "False"}})


def template(text):
    return parse_template(text, PLACE, ["v"])


def mapping(*pairs):
    return MappingTemplate([(template(key), template(value)) for key, value in pairs], PLACE)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", ""),
        ("${x} }} {0}", "${x} }} {0}"),
        ("${{ v.n }}", 2),
        ("${{\n v.list \n}}", ["a", 1]),
        (" ${{ v.n }}", " 2"),
        ("${{v.word}}${{ v.none }}{${{ v.map }}}", "hi{Object}"),
        ("<${{ 'it''s }} ${{' }}>", "<it's }} ${{>"),
    ],
)
def test_text_is_split_at_its_expressions(text, value):
    assert template(text).evaluate(SCOPE) == value
    assert template(text).source == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a ${{ v.n }", "not closed"),
        ("${{ 'a }}", "not closed"),
        ("${{ }}", "no expression"),
        ("a ${{ insert }}", "a part of other text"),
        ("${{ v.n }} ${{ vv.n }}", "In `vv.n`: .*Did you mean 'v'"),
    ],
)
def test_bad_text_names_its_place(text, message):
    with pytest.raises(TemplateError, match=f"^ci.yml:3:9: .*{message}"):
        template(text)


def test_literals_are_known_without_a_scope():
    assert template("${{ '${{ x }}' }}").literal == "${{ x }}"
    assert mapping(("a", "b")).literal == {"a": "b"}
    computed = SequenceTemplate([template("a"), template("${{ v.n }}")], PLACE)
    assert (computed.is_literal, computed.literal) == (False, None)


def test_typed_values():
    assert template("${{ v.n }}").text(SCOPE) == "2"
    assert template("${{ v.n }}.5").number(SCOPE) == 2.5
    assert template("${{ v.map.a }}").flag(SCOPE) is True
    assert template("${{ v.no }}").flag(SCOPE) is False
    assert template("${{ v.map }}").strings(SCOPE) == {"A": "true"}
    assert template("${{ v.list }}").texts(SCOPE) == ["a", "1"]
    assert template("one").texts(SCOPE) == ["one"]
    assert template("${{ v.none }}").texts(SCOPE) == []


@pytest.mark.parametrize(
    ("method", "name", "message"),
    [
        ("text", "list", "Expected text, but `${{ v.list }}` gives a list."),
        ("flag", "word", "Expected true or false, but `${{ v.word }}` gives text."),
        ("number", "none", "Expected a number, but `${{ v.none }}` gives null."),
        ("strings", "n", "Expected a mapping, but `${{ v.n }}` gives a number."),
        ("texts", "map", "Expected text, but `${{ v.map }}` gives a mapping."),
    ],
)
def test_a_value_of_the_wrong_kind(method, name, message):
    with pytest.raises(TemplateError) as caught:
        getattr(template(f"${{{{ v.{name} }}}}"), method)(SCOPE)
    assert str(caught.value) == f"ci.yml:3:9: {message}"


def test_a_computed_list_is_spliced_and_a_written_one_is_not():
    inner = SequenceTemplate([template("x")], PLACE)
    outer = SequenceTemplate([template("${{ v.list }}"), inner], PLACE)
    assert outer.evaluate(SCOPE) == ["a", 1, ["x"]]


def test_computed_and_inserted_keys():
    pairs = [("${{ v.word }}", "${{ v.n }}"), ("${{ insert }}", "${{ v.map }}")]
    assert mapping(*pairs).evaluate(SCOPE) == {"hi": 2, "A": True}
    assert mapping(*pairs).strings(SCOPE) == {"hi": "2", "A": "true"}
    with pytest.raises(TemplateError, match="'a' is given twice"):
        mapping(*pairs, ("a", "again")).evaluate(SCOPE)


@pytest.mark.parametrize(
    ("text", "while_well", "after_failure"),
    [
        ("", True, False),
        ("v.word", True, False),
        ("${{ v.n == 3 }}", False, False),
        ("v.word != 'always()'", True, False),
        ("Always() && v.n", True, True),
        ("${{ !success() }}", False, True),
        ("${{ v.n == 3 }} && true", True, False),  # text, and so true, as on GitHub
    ],
)
def test_a_condition_implies_success_unless_it_asks_itself(text, while_well, after_failure):
    condition = parse_condition(text, PLACE, ["v"])
    for well, expected in ((True, while_well), (False, after_failure)):
        functions = {"success": lambda well=well: well, "always": lambda: True}
        assert condition.flag(Scope(SCOPE.contexts, functions)) is expected
    assert condition.source == (text or "success()")


def test_text_cannot_grow_past_the_limit():
    with pytest.raises(TemplateError, match=r"^ci\.yml:3:9: .*longer than"):
        template("${{ v }}" * 11).text(Scope({"v": "x" * 2**20}))
