from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.protocol.errors import JobError
from agent.worker.commands import MAX_COMMAND_BYTES, Command, CommandScanner, parse_assignments

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def scan(data, size=None, scanner=None):
    """What the scanner makes of `data` in chunks of `size`, with neighbouring bytes joined."""
    scanner = scanner or CommandScanner()
    size = size or len(data) or 1
    items = [
        item for at in range(0, len(data), size) for item in scanner.feed(data[at : at + size])
    ]
    joined = []
    for kind, group in groupby([*items, *scanner.flush()], type):
        run = list(group)
        joined += [b"".join(run)] if kind is bytes else run
    return joined


def plain(name, message=""):
    return Command(name, {}, message)


@pytest.mark.parametrize("size", [None, 1, 3])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\n::group::Build\nb\n", [b"a\n", plain("group", "Build"), b"b\n"]),
        (b" \t::ENDGROUP::\r\nb", [plain("endgroup"), b"b"]),
        (b"50%\r::debug::x\rb", [b"50%\r", plain("debug", "x"), b"b"]),
        (b"::add-mask::no newline", [plain("add-mask", "no newline")]),
        (b"::add-mask::\xff\n", [plain("add-mask", "\udcff")]),
        (b"::debug::\xff\n", [plain("debug", "\ufffd")]),
        (b"::notice::a::b ##[error]c\n", [plain("notice", "a::b ##[error]c")]),
        (
            b"::error File=a%2Cb%3A,line=3, title=x=y,empty=,bare::1%0A2%250A%3A\n",
            [Command("error", {"file": "a,b:", "line": "3", "title": "x=y"}, "1\n2%0A%3A")],
        ),
        (
            b"##[set-output name=a%3Bb;k=v;]x%5D\n",
            [Command("set-output", {"name": "a;b", "k": "v"}, "x]")],
        ),
        (b"...###[warning]late\nb", [b"...#\n", plain("warning", "late"), b"b"]),
        (
            b"::stop-commands::t0k.n\n::error::a\n::t0kxn::\n::T0K.N::\n::error::b\n",
            [b"::error::a\n::t0kxn::\n", plain("error", "b")],
        ),
    ],
)
def test_finds_commands(data, expected, size):
    assert scan(data, size) == expected


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize(
    "data",
    [
        b"::unknown::x\n##[section]y\n",
        b"std::error::Error, ns::debug ::warning::x\n",
        b"::errors::x\n::error never closed\n::error: x\n##[error never closed\n",
        b"::1 localhost\n  \n####\n::warn",
        b"\xff\x00\r\n\r",
    ],
)
def test_everything_else_passes_through(data, size):
    assert scan(data, size) == [data]


@pytest.mark.parametrize(
    ("chunk", "shown"),
    [
        (b"Password: ", b"Password: "),
        (b"a ::", b"a ::"),
        (b"::x", b"::x"),
        (b"a\n  ::add-m", b"a\n"),
        (b"a\n::add-mask::hun", b"a\n"),
        (b"[#####", b"[###"),
        (b" " * 1000, b" " * 1000),
    ],
)
def test_delays_only_what_may_be_a_command(chunk, shown):
    assert b"".join(CommandScanner().feed(chunk)) == shown


def test_ordinary_output_is_not_split_into_lines():
    data = b"  std::vector<ns::error::T>::iterator #1\n" * 1000
    assert list(CommandScanner().feed(data)) == [data]


@pytest.mark.parametrize("token", [b"", b"pause-logging", b"Add-Mask", b"x" * 300])
def test_a_bad_stop_token_fails_the_step(token):
    scanner = CommandScanner()
    error, after = scan(b"::stop-commands::%b\n::debug::x\n" % token, scanner=scanner)
    assert (error.name, after, scanner.failed) == ("error", plain("debug", "x"), True)


@pytest.mark.parametrize("size", [None, 4096])
def test_an_endless_command_is_dropped_and_never_shown(size):
    scanner = CommandScanner()
    error, after = scan(b"::add-mask::" + b"s" * 2 * MAX_COMMAND_BYTES + b"\nnext", size, scanner)
    assert "was dropped" in error.message
    assert (after, scanner.failed) == (b"next", True)


WORDS = [b"::", b":", b"#", b"##[", b"]", b" ", b"\n", b"\r", b"error", b"t", b"::stop-commands::t"]


@seeded
@given(st.lists(st.sampled_from([*WORDS, b"\n::error::", b"\n::t::"])), st.integers(1, 9))
def test_chunk_borders_make_no_difference(words, size):
    data = b"".join(words)
    assert scan(data, size) == scan(data)


@seeded
@given(st.text("a %0AD25:,\r\né"), st.text("a%3A2C:,=\n", min_size=1))
def test_reads_what_the_toolkit_writes(message, title):
    def escape(text, characters):
        return "".join(f"%{ord(c):02X}" if c in characters else c for c in text)

    line = "::warning title={}::{}\n".format(escape(title, "%\r\n:,"), escape(message, "%\r\n"))
    assert scan(line.encode()) == [Command("warning", {"title": title}, message)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("A=1\n\nB= x=y<<z \nC=\nA=2", {"A": "2", "B": " x=y<<z ", "C": ""}),
        ("A<<E=F\n1\n\nB=2\n E=F\nE=F\nC<<E\nE", {"A": "1\n\nB=2\n E=F", "C": ""}),
        ("A<<E\n1\r\nE\r\n\nE\n", {"A": "1\r\nE\r\n"}),
        ("\ufeffA=1\r\n\r\nB<<E\r\n1\r\n2\r\nE\r\n", {"A": "1", "B": "1\n2"}),
        ("A=1\x0c2\u20283\n", {"A": "1\x0c2\u20283"}),
    ],
)
def test_parses_assignments(text, expected):
    assert parse_assignments(text, "GITHUB_ENV") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A=1\nhunter2\n", "line 2: expected NAME=value"),
        ("=hunter2\n", "line 1: expected NAME=value"),
        ("A<<E\nx\nE\nhunter2<<\n", "line 4: expected NAME=value"),
        ("\nA<<hunter2\nxhunter2\n", "line 2: the value that starts here never ends"),
        ("A=1\nB=hunter2\0", "line 2: a value cannot hold a NUL"),
    ],
)
def test_bad_assignments_name_the_line_without_quoting_it(text, message):
    with pytest.raises(JobError, match=f"GITHUB_OUTPUT, {message}") as error:
        parse_assignments(text, "GITHUB_OUTPUT")
    assert "hunter2" not in str(error.value)
