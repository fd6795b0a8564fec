"""What a step tells the runner: workflow commands in its output, and assignments in its files."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent.protocol.errors import JobError

NAMES = (
    *("add-mask", "add-matcher", "add-path", "debug", "echo", "endgroup", "error", "group"),
    *("notice", "remove-matcher", "save-state", "set-env", "set-output", "stop-commands"),
    "warning",
)
MAX_COMMAND_BYTES = 4 * 1024 * 1024
_MAX_INDENT = 256
_MAX_TOKEN = 256

_MESSAGE_ESCAPES = re.compile("%(0D|0A|25)")
_PROPERTY_ESCAPES = re.compile("%(0D|0A|25|3A|2C)")
_OLD_ESCAPES = re.compile("%(0D|0A|25|3B|5D)")


class Command(NamedTuple):
    name: str  # in lower case, as are the names of the properties
    properties: dict[str, str]
    message: str


class _Openings:
    """Finds where the given commands begin, in a text whose lines all start after an LF.

    As in GitHub's runner, `::name` must start its line, and the old `##[name` need not.
    """

    def __init__(self, names: Iterable[str]) -> None:
        lowered = [name.encode().lower() for name in names]
        any_name = b"(?i:%b)" % b"|".join(map(re.escape, lowered))
        # Each expression starts with a literal, which `re` scans for far faster than for a choice.
        self._new = re.compile(rb"\n([ \t]{0,%d}+::%b(?: |::))" % (_MAX_INDENT, any_name))
        self._old = re.compile(rb"##\[%b[ \]]" % any_name)
        self._new_texts = [b"::%b::" % name for name in lowered]
        self._old_texts = [b"##[%b]" % name for name in lowered]

    def starts(self, text: bytes, position: int) -> Iterator[int]:
        new = self._next_new(text, position)
        old = self._next_old(text, position)
        while (start := min(new, old)) < len(text):
            yield start
            if start == new:
                new = self._next_new(text, start + 1)
            else:
                old = self._next_old(text, start + 1)

    def unfinished(self, text: bytes, position: int) -> int:
        """Where the text ends in part of an opening; its length if it does not."""
        line = text.rfind(b"\n", position - 1) + 1
        if line and len(text) - line <= _MAX_INDENT + _MAX_TOKEN + len("::::"):
            tail = text[line:].lstrip(b" \t").lower()
            if any(opening.startswith(tail) for opening in self._new_texts):
                return line
        hashes = text.rfind(b"##", max(line, position))
        if hashes >= 0:
            tail = text[hashes:].lower()
            if any(opening.startswith(tail) for opening in self._old_texts):
                return hashes
        return len(text) - text.endswith(b"#")

    def _next_new(self, text: bytes, position: int) -> int:
        match = text.find(b":", position) >= 0 and self._new.search(text, position - 1)
        return match.start(1) if match else len(text)

    def _next_old(self, text: bytes, position: int) -> int:
        match = text.find(b"#", position) >= 0 and self._old.search(text, position)
        return match.start() if match else len(text)


_ALL_COMMANDS = _Openings(NAMES)


class CommandScanner:
    """Splits one stream of a step's output into plain bytes and commands, in order.

    A command's line is consumed with its line ending. `stop-commands` is dealt with here. A command
    that cannot be honoured comes out as an `error` command, and sets `failed`: the step must fail.
    """

    def __init__(self) -> None:
        self.failed = False
        self._openings = _ALL_COMMANDS
        self._held = bytearray()
        self._at_line_start = True  # of what is held
        self._in_command = False  # what is held has a whole opening
        self._ended_at_cr = False  # so an LF that comes next belongs to the last command

    def feed(self, chunk: bytes) -> Iterator[bytes | Command]:
        if self._ended_at_cr and chunk:
            chunk, self._ended_at_cr = chunk.removeprefix(b"\n"), False
        if self._in_command and b"\n" not in chunk and b"\r" not in chunk:
            self._held += chunk[: max(0, MAX_COMMAND_BYTES + 1 - len(self._held))]
            return

        # The first byte stands for what came before. A CR ends a line as an LF does.
        data = b"".join((b"\n" if self._at_line_start else b".", self._held, chunk))
        text = data.replace(b"\r", b"\n")
        position = 1
        self._in_command = False
        starts = self._openings.starts(text, position)
        while start := next(starts, 0):
            if start < position:
                continue
            end = text.find(b"\n", start)
            if end < 0:
                self._in_command = True
                break
            openings = self._openings
            commands = self._interpret(data[start:end])
            if commands is None:
                continue
            if before := data[position:start]:
                yield before
            if text[start - 1] != ord("\n"):
                yield b"\n"
            yield from commands
            position = end + (2 if data.startswith(b"\r\n", end) else 1)
            self._ended_at_cr = data.endswith(b"\r") and end == len(data) - 1
            if self._openings is not openings:
                starts = self._openings.starts(text, position)

        hold = start or self._openings.unfinished(text, position)
        self._held = bytearray(data[hold:])
        self._at_line_start = text[hold - 1] == ord("\n")
        if rest := data[position:hold]:
            yield rest

    def flush(self) -> Iterator[bytes | Command]:
        """What was held back. Call it when the stream has ended."""
        line = bytes(self._held)
        commands = self._interpret(line) if self._in_command else None
        if commands is not None:
            if not self._at_line_start:
                yield b"\n"
            yield from commands
        elif line:
            yield line
        self._held.clear()
        self._at_line_start, self._in_command, self._ended_at_cr = True, False, False

    def _interpret(self, line: bytes) -> list[Command] | None:
        """What a line with an opening comes to; None if it is plain output after all."""
        if len(line) > MAX_COMMAND_BYTES:
            return self._fail(
                f"A workflow command is longer than {MAX_COMMAND_BYTES:,} bytes, and was dropped. "
                "Pass large values in a file."
            )
        command = _parse(line)
        if command is None:
            return None
        if self._openings is not _ALL_COMMANDS:
            self._openings = _ALL_COMMANDS
            return []
        if command.name != "stop-commands":
            return [command]
        token = command.message
        if not 0 < len(token.encode()) <= _MAX_TOKEN or token.lower() in (*NAMES, "pause-logging"):
            return self._fail(
                f"stop-commands needs a token that is hard to guess, of at most {_MAX_TOKEN} "
                "characters. Use a random one, such as the output of uuidgen."
            )
        self._openings = _Openings([token])
        return []

    def _fail(self, message: str) -> list[Command]:
        self.failed = True
        return [Command("error", {}, message)]


def _parse(line: bytes) -> Command | None:
    line = line.lstrip()
    if line.startswith(b"::"):
        head, closed, message = line[2:].partition(b"::")
        separator, property_escapes, message_escapes = ",", _PROPERTY_ESCAPES, _MESSAGE_ESCAPES
    else:
        head, closed, message = line[3:].partition(b"]")
        separator, property_escapes, message_escapes = ";", _OLD_ESCAPES, _OLD_ESCAPES
    if not closed:
        return None
    name, _, pairs = head.decode(errors="replace").partition(" ")
    name = name.lower()
    properties = {}
    for pair in pairs.strip().split(separator):
        key, _, value = pair.partition("=")
        if key and value:
            properties[key.strip().lower()] = _unescape(value, property_escapes)
    # A mask must match the very bytes that were printed, even if they are not UTF-8.
    text = message.decode(errors="surrogateescape" if name == "add-mask" else "replace")
    return Command(name, properties, _unescape(text, message_escapes))


def _unescape(text: str, escapes: re.Pattern[str]) -> str:
    return escapes.sub(lambda code: chr(int(code[1], 16)), text)


def parse_assignments(text: str, file: str) -> dict[str, str]:
    """Reads the `NAME=value` lines and `NAME<<DELIMITER` blocks of GITHUB_ENV, _OUTPUT or _STATE.

    Errors give a line number and never the line, which is often a stray part of a secret.
    """

    def error(number: int, problem: str) -> JobError:
        return JobError(f"{file}, line {number}: {problem}")

    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise error(number, "a value cannot hold a NUL byte. Encode binary data, as with base64.")

    assignments = {}
    lines = enumerate(text.removeprefix("\ufeff").split("\n"), start=1)
    for number, raw_line in lines:
        line = raw_line.removesuffix("\r")
        if not line.strip():
            continue
        name, operator, value = line.partition("=")
        if "<<" in name:
            name, operator, value = line.partition("<<")
        if not (name and operator) or (operator == "<<" and not value):
            raise error(
                number,
                "expected NAME=value. Write a value of several lines as NAME<<EOF, then the "
                "lines, then EOF.",
            )
        if operator == "<<":
            block = _read_block((text for _, text in lines), value, crlf=line != raw_line)
            if block is None:
                raise error(
                    number,
                    "the value that starts here never ends. Put its delimiter on a line of its "
                    "own, after a line break.",
                )
            value = block
        assignments[name] = value
    return assignments


def _read_block(lines: Iterable[str], delimiter: str, *, crlf: bool) -> str | None:
    """The lines up to the delimiter. A CR is data, unless the block was opened with CRLF."""
    block: list[str] = []
    for raw_line in lines:
        line = raw_line.removesuffix("\r") if crlf else raw_line
        if line == delimiter:
            return "\n".join(block)
        block.append(line)
    return None
