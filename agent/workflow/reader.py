"""Reads YAML as GitHub does, into literal templates that remember their place.

The tree is built from the events of PyYAML's C parser. Its composer would be no faster, and it
recurses on the C stack, so a deeply nested file would crash it before any limit could apply.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import yaml

from agent.workflow.expressions.values import fold
from agent.workflow.model import Problem
from agent.workflow.problems import Problems, WorkflowError, quoted
from agent.workflow.template import Literal, MappingTemplate, Place, SequenceTemplate, Template

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50
# These two count an anchor's content once for each alias of it.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

_TOO_DEEP = f"Values are nested more than {MAX_DEPTH} deep. Flatten them."
_NO_BREAK_AFTER_KEY = re.compile(rb"^[ -]*+[\w-]++:(\xc2\xa0)", re.MULTILINE)
_MARKED_VALUE = re.compile(r"(?:^ *[\w-]+: +\[?|^ *- +|, )([*!@`%])")

Scalar = bool | float | str | None


class Block(Literal):
    """Text after `|`. Its lines are those of the file, from the line after its place."""

    __slots__ = ()


def decode(data: bytes, file: str) -> str:
    """The text of a workflow or action file. `MAX_BYTES + 1` bytes of it are enough to pass."""
    _check_size(data, file)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        _refuse(
            _place_of_byte(data, error.start, file),
            "The file is not UTF-8; it may be UTF-16 or in a legacy encoding. Save it as UTF-8.",
        )


def read_yaml(source: str, file: str, problems: Problems) -> Template:
    """The file's one document. A repeated key goes to `problems`; any other fault raises."""
    data = source.encode(errors="surrogatepass")
    _check_size(data, file)
    try:
        return _Reader(data, file, problems).document()
    except yaml.reader.ReaderError as error:
        advice = "Save the file as UTF-8, not UTF-16" if error.character == 0 else "Remove it"
        _refuse(
            _place_of_byte(data, error.position, file),
            f"YAML does not allow the character U+{error.character:04X}. {advice}.",
        )
    except yaml.MarkedYAMLError as error:
        _refuse(*_explain(error, data, file))


def _refuse(place: Place, message: str) -> NoReturn:
    raise WorkflowError([Problem(place, message)]) from None


def _check_size(data: bytes, file: str) -> None:
    if len(data) > MAX_BYTES:
        _refuse(Place(file, 1, 1), "The file is over 1 MiB. Move long scripts to their own files.")


def _place_of_byte(data: bytes, offset: int, file: str) -> Place:
    return Place(file, data.count(b"\n", 0, offset) + 1, offset - data.rfind(b"\n", 0, offset))


def _explain(error: yaml.MarkedYAMLError, data: bytes, file: str) -> tuple[Place, str]:
    """libyaml says which token it missed. People need to hear what they typed."""
    mark, problem = error.problem_mark, str(error.problem)
    assert mark
    place = Place(file, mark.line + 1, mark.column + 1)
    line = b"".join(data.splitlines()[mark.line : mark.line + 1]).decode(errors="replace")
    if odd := line.removesuffix(line.lstrip()).strip(" "):
        return place, _odd_indentation(odd[0])
    if pasted := _NO_BREAK_AFTER_KEY.search(data):
        place = _place_of_byte(data, pasted.start(1), file)
        return place, "A no-break space (U+00A0) follows this ':'. Type a plain space instead."
    if line.startswith("```"):
        return place, "This line is a Markdown code fence, not YAML. Remove it."
    if marker := _MARKED_VALUE.search(line[: mark.column + 1]):
        problem = f"A value that starts with '{marker[1]}' has a meaning in YAML. Put it in quotes."
        return place._replace(column=marker.start(1) + 1), problem
    if problem.startswith("mapping values are not allowed"):
        return place, "A ':' cannot stand here. Check the indentation, or put the value in quotes."
    if problem.startswith("exceeded maximum nesting"):  # a newer libyaml looks ahead of us
        return place, _TOO_DEEP
    if error.context and error.context_mark:
        problem = f"{problem} {error.context} that starts on line {error.context_mark.line + 1}"
    return place, f"This is not valid YAML: {problem}. Check the indentation and the quotes."


def _odd_indentation(character: str) -> str:
    name = "a tab" if character == "\t" else f"the character U+{ord(character):04X}"
    return f"This line is indented with {name}. YAML is indented with plain spaces."


def _integer(text: str) -> float:
    # Numbers are doubles on GitHub, and one that is too large for a double is infinite.
    if text.startswith("0o"):
        text = hex(int(text, 8))
    try:
        return float.fromhex(text) if text.startswith("0x") else float(text)
    except OverflowError:
        return float("inf")


def _float(text: str) -> float:
    return float(text.replace(".", "") if text[-1].isalpha() else text)


# YAML 1.2's core schema. PyYAML's own is 1.1, where `on` and `no` are booleans and 0755 is octal.
_CORE: dict[str, tuple[str, Callable[[str], Scalar]]] = {
    "null": (r"|~|null|Null|NULL", lambda _: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text[0] in "tT"),
    "int": (r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+", _integer),
    "float": (
        r"[-+]?(?:(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?|\.(?:inf|Inf|INF))"
        r"|\.(?:nan|NaN|NAN)",
        _float,
    ),
}
_IMPLICIT = re.compile("|".join(f"(?P<{name}>{form})" for name, (form, _) in _CORE.items()))
_TAG_PREFIX = "tag:yaml.org,2002:"


def _scalar(event: yaml.ScalarEvent, place: Place) -> Scalar:
    text: str = event.value
    if event.tag is None:
        match = None if event.style else _IMPLICIT.fullmatch(text)
        return _CORE[match.lastgroup][1](text) if match and match.lastgroup else text
    name = event.tag.removeprefix(_TAG_PREFIX)
    if name in ("str", "!"):
        return text
    if name not in _CORE:
        _refuse(place, f"The tag {quoted(name)} is not known. Quote a value that starts with '!'.")
    form, convert = _CORE[name]
    if event.style or not re.fullmatch(form, text):
        _refuse(place, f"The text {quoted(text)} does not fit its tag !!{name}. Remove the tag.")
    return convert(text)


def _key_name(event: yaml.Event, key: Template) -> str:
    name = event.value if isinstance(event, yaml.ScalarEvent) else key.literal
    if not isinstance(name, str):
        _refuse(key.place, "A key must be text. Quote a value that starts with '{{'.")
    if name == "<<":
        _refuse(key.place, "Workflows have no merge key '<<'. Alias a whole value instead.")
    if name.startswith("\N{NO-BREAK SPACE}"):  # pasted from a web page, and valid YAML
        _refuse(key.place, _odd_indentation(name[0]))
    return name


class _Anchor(NamedTuple):
    node: Template
    values: int
    characters: int
    height: int


class _Reader:
    """An alias shares its anchor's node, so its expansion is counted and never built."""

    def __init__(self, data: bytes, file: str, problems: Problems) -> None:
        self._next: Callable[[], Any] = yaml.CBaseLoader(data).get_event
        self._file = file
        self._problems = problems
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Template:
        self._next()  # the stream's start
        if isinstance(self._next(), yaml.StreamEndEvent):
            _refuse(Place(self._file, 1, 1), "The file is empty, or has only comments.")
        root, _ = self._node(self._next(), depth=0)
        self._next()  # the document's end
        if not isinstance(event := self._next(), yaml.StreamEndEvent):
            _refuse(self._place(event), "A second YAML document starts here. Keep one to a file.")
        return root

    def _place(self, event: yaml.Event) -> Place:
        assert event.start_mark
        return Place(self._file, event.start_mark.line + 1, event.start_mark.column + 1)

    def _node(self, event: yaml.Event, depth: int) -> tuple[Template, int]:
        """The node that starts with `event`, and how many levels lie below it."""
        assert isinstance(event, yaml.NodeEvent)
        place = self._place(event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        values, characters = self._values, self._characters
        node: Template
        if isinstance(event, yaml.ScalarEvent):
            self._count(place, 1, len(event.value), depth)
            literal = Block if event.style == "|" else Literal
            node, height = literal(_scalar(event, place), place), 0
        else:
            self._count(place, 1, 0, depth)
            read = self._list if isinstance(event, yaml.SequenceStartEvent) else self._mapping
            node, height = read(place, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                node, self._values - values, self._characters - characters, height
            )
        return node, height

    def _alias(self, name: str, place: Place, depth: int) -> tuple[Template, int]:
        if not (anchor := self._anchors.get(name)):
            _refuse(
                place,
                f"No anchor {quoted(name)} is complete before this alias."
                " Quote a value that starts with '*'.",
            )
        self._count(place, anchor.values, anchor.characters, depth + anchor.height)
        return anchor.node, anchor.height

    def _list(self, place: Place, depth: int) -> tuple[Template, int]:
        items, tallest = [], 0
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            item, height = self._node(event, depth)
            items.append(item)
            tallest = max(tallest, height)
        return SequenceTemplate(items, place), tallest + 1

    def _mapping(self, place: Place, depth: int) -> tuple[Template, int]:
        pairs = []
        lines: dict[str, int] = {}
        tallest = 0
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key, _ = self._node(event, depth)
            name = _key_name(event, key)
            node, height = self._node(self._next(), depth)
            tallest = max(tallest, height)
            if line := lines.get(fold(name)):
                self._problems.add(
                    key.place, f"{quoted(name)} is already set on line {line}. Remove one of them."
                )
            else:
                lines[fold(name)] = key.place.line
                pairs.append((Literal(name, key.place), node))
        return MappingTemplate(pairs, place), tallest + 1

    def _count(self, place: Place, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            _refuse(place, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            _refuse(
                place,
                f"With its aliases expanded, the file has more than {MAX_VALUES:,} values"
                f" or {MAX_CHARACTERS:,} characters. Split it, or use fewer aliases.",
            )
