"""A small language for what may stand at a place in a file, and the check against it."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from agent.protocol.errors import did_you_mean
from agent.workflow.expressions import NO_FUNCTIONS, Signatures, to_text
from agent.workflow.problems import Problems, quoted
from agent.workflow.reader import Block
from agent.workflow.template import (
    Insert,
    Literal,
    MappingTemplate,
    Place,
    SequenceTemplate,
    Template,
    TemplateError,
    parse_condition,
    parse_template,
)


class Record(NamedTuple):
    """One form of a mapping."""

    keys: Mapping[str, "Shape"]
    required: tuple[str, ...]  # the first tells this form from others
    rest: "Shape | None"  # the shape under any other key


class Shape(NamedTuple):
    """The values that fit one place. Shapes of different kinds combine with `|`."""

    scalars: frozenset[str] = frozenset()  # the keys of _WORDS
    choices: tuple[str, ...] = ()
    items: "Shape | None" = None
    records: tuple[Record, ...] = ()
    contexts: frozenset[str] = frozenset()  # without any, no expression is allowed
    functions: Signatures = NO_FUNCTIONS

    def __or__(self, other: "Shape") -> "Shape":
        return Shape(
            self.scalars | other.scalars,
            self.choices + other.choices,
            self.items or other.items,
            self.records + other.records,
        )

    @property
    def keys(self) -> list[str]:
        return _keys_of(self.records)

    def using(self, contexts: Set[str], functions: Signatures = NO_FUNCTIONS) -> "Shape":
        """This shape, with expressions allowed in it and in everything below it."""

        def below(shape: Shape) -> Shape:
            return shape.using(contexts, functions)

        return self._replace(
            items=self.items and below(self.items),
            records=tuple(
                Record({k: below(v) for k, v in keys.items()}, required, rest and below(rest))
                for keys, required, rest in self.records
            ),
            contexts=self.contexts | contexts,
            functions={**self.functions, **functions},
        )


_WORDS = {
    "any": "any value",
    "condition": "a condition",
    "text": "text",
    "name": "text that is not empty",
    "boolean": "true or false",
    "number": "a number",
    "null": "nothing",
}
ANY = Shape(frozenset({"any"}))
CONDITION = Shape(frozenset({"condition"}))
TEXT = Shape(frozenset({"text"}))
NAME = Shape(frozenset({"name"}))
BOOLEAN = Shape(frozenset({"boolean"}))
NUMBER = Shape(frozenset({"number"}))
NULL = Shape(frozenset({"null"}))


def one_of(words: str) -> Shape:
    return Shape(choices=tuple(words.split()))


def list_of(items: Shape) -> Shape:
    return Shape(items=items)


def record(keys: Mapping[str, Shape], required: str = "", rest: Shape | None = None) -> Shape:
    return Shape(records=(Record(keys, tuple(required.split()), rest),))


def map_of(values: Shape) -> Shape:
    return record({}, rest=values)


def conform(value: Template, shape: Shape, problems: Problems) -> Template:
    """Checks what the reader gave, parses its expressions, and makes text of what must be text."""
    return _Checker(problems).check(value, shape, "the file")


def fields(mapping: Template | None) -> dict[str, Template]:
    """The values under the written-out keys of a checked mapping. Anything else has none."""
    return {text_of(key): value for key, value in pairs(mapping) if key.is_literal}


def is_written_out(value: Template) -> bool:
    """Whether it is a mapping with no expression for a key."""
    return isinstance(value, MappingTemplate) and all(key.is_literal for key, _ in value.pairs)


def pairs(mapping: Template | None) -> tuple[tuple[Template, Template], ...]:
    return mapping.pairs if isinstance(mapping, MappingTemplate) else ()


def items(value: Template | None) -> tuple[Template, ...]:
    """The items of a list, for which a single value may stand."""
    if isinstance(value, SequenceTemplate):
        return value.items
    return (value,) if value else ()


def text_of(value: Template | None) -> str:
    """A literal as text. Empty for what is absent or computed."""
    return to_text(value.value) if isinstance(value, Literal) else ""


def _keys_of(records: tuple[Record, ...]) -> list[str]:
    return list(dict.fromkeys(key for form in records for key in form.keys))


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


class _Checker:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        # A shape is kept beside its result, so that no other takes its id.
        self._checked: dict[tuple[Template, int], tuple[Template, Shape]] = {}

    def check(self, value: Template, shape: Shape, name: str) -> Template:
        """`name` says in a message what the value is for. An anchor is checked once per shape."""
        memo = (value, id(shape))
        if memo not in self._checked:
            self._checked[memo] = self._check(value, shape, name), shape
        return self._checked[memo][0]

    def _check(self, value: Template, shape: Shape, name: str) -> Template:
        anything = shape if "any" in shape.scalars else None
        if isinstance(value, Literal):
            return self._scalar(value, shape, name)
        if isinstance(value, SequenceTemplate) and (each := anything or shape.items):
            checked = [self.check(item, each, f"an item of {name}") for item in value.items]
            return SequenceTemplate(checked, value.place)
        if isinstance(value, MappingTemplate) and (anything or shape.records):
            return self._mapping(value, shape, shape.records or (Record({}, (), anything),), name)
        found = "a list" if isinstance(value, SequenceTemplate) else "a mapping"
        self._mismatch(value.place, shape, name, found)
        return value

    def _scalar(self, written: Literal, shape: Shape, name: str) -> Template:
        parsed = self._parse(written, shape, name)
        if isinstance(parsed, Insert):
            self._problems.add(written.place, "'${{ insert }}' can only be a key of a mapping.")
        if not isinstance(parsed, Literal):
            return parsed or written
        value, allowed = parsed.value, shape.scalars
        kind = {bool: "boolean", float: "number", type(None): "null"}.get(type(value))
        if "any" in allowed or kind in allowed:
            return parsed
        text = to_text(value)
        if "text" in allowed or (text and "name" in allowed) or text in shape.choices:
            return Literal(text, parsed.place) if kind else parsed
        hint = did_you_mean(text, shape.choices)
        if ("boolean" in allowed and text.lower() in ("true", "false")) or (
            "number" in allowed and text.replace(".", "", 1).isdecimal()
        ):
            hint = " Remove the quotes."
        self._mismatch(written.place, shape, name, quoted(text) if text else "nothing", hint)
        return parsed

    def _parse(self, written: Literal, shape: Shape, name: str) -> Template | None:
        """None if there is a problem with an expression."""
        text, place = to_text(written.value), written.place
        is_condition = "condition" in shape.scalars
        if "${{" not in text and not is_condition:
            return written
        try:
            parse = parse_condition if is_condition else parse_template
            parsed = parse(text, place, shape.contexts, shape.functions)
        except TemplateError as error:
            if shape.contexts:
                self._problems.add(_place_of(error, written, shape), error.problem)
                return None
        else:
            if shape.contexts or parsed.is_literal:
                return parsed
        self._problems.add(place, f"An expression is not allowed in {name}. Write the value out.")
        return None

    def _mapping(
        self, mapping: MappingTemplate, shape: Shape, forms: tuple[Record, ...], name: str
    ) -> Template:
        """As on GitHub, each key in turn rules out the forms that do not have it."""
        checked: list[tuple[Template, Template]] = []
        for written, value in mapping.pairs:
            assert isinstance(written, Literal)
            if (key := self._parse(written, shape, f"a key of {name}")) is None:
                continue
            word = text_of(key)
            if not key.is_literal:
                known = None if isinstance(key, Insert) or forms[0].keys else forms[0].rest
                below = known or ANY.using(shape.contexts, shape.functions)
                checked.append((key, self.check(value, below, quoted(key.source))))
            elif narrowed := tuple(form for form in forms if word in form.keys):
                forms = narrowed
                checked.append((key, self.check(value, forms[0].keys[word], quoted(word))))
            elif word and forms[0].rest:
                checked.append((key, self.check(value, forms[0].rest, quoted(word))))
            else:
                self._problems.add(key.place, _unknown_key(word, shape, forms, name))
        if all(key.is_literal for key, _ in checked):
            self._require(mapping, forms, name)
        return MappingTemplate(checked, mapping.place)

    def _require(self, mapping: MappingTemplate, forms: tuple[Record, ...], name: str) -> None:
        if len(forms) > 1:
            usual = 2 if len(forms) > 3 else len(forms)  # a step's other forms are rare
            missing = [_either([quoted(form.required[0]) for form in forms[:usual]])]
        else:
            missing = [quoted(key) for key in forms[0].required if not mapping.get(key)]
        for key in missing:
            self._problems.add(mapping.place, f"The key {key} is missing from {name}.")

    def _mismatch(self, place: Place, shape: Shape, name: str, found: str, hint: str = "") -> None:
        wanted = [word for kind, word in _WORDS.items() if kind in shape.scalars]
        wanted += map(quoted, shape.choices) if len(shape.choices) < 9 else ["a known name"]
        wanted += ["a list"] * bool(shape.items) + ["a mapping"] * bool(shape.records)
        self._problems.add(
            place, f"Expected {_either(wanted)} for {name}, but found {found}.{hint}"
        )


def _unknown_key(word: str, shape: Shape, forms: tuple[Record, ...], name: str) -> str:
    if not word:
        return f"A key of {name} is empty."
    if word in shape.keys:
        return f"The key {quoted(word)} does not go with {quoted(forms[0].required[0])} in {name}."
    known = _keys_of(forms)
    hint = did_you_mean(word, known) or f" The keys are: {', '.join(known)}."
    return f"The key {quoted(word)} is not known in {name}.{hint}"


def _place_of(error: TemplateError, written: Literal, shape: Shape) -> Place:
    """In a long script, the line with the bad expression is the one that fails alike alone."""
    lines = written.source.split("\n") if isinstance(written, Block) else []
    for number, line in enumerate(lines, start=error.place.line + 1):
        try:
            parse_template(line, error.place, shape.contexts, shape.functions)
        except TemplateError as alone:
            if alone.problem == error.problem:
                return Place(error.place.file, number, 1)
    return error.place
