import base64
import json
import subprocess
import textwrap
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.protocol.errors import JobError
from agent.worker.masking import MAX_SECRET_BYTES, MAX_TOTAL_BYTES, MAX_VALUES, Masker
from agent.worker.patterns import Patterns

TOKEN = "tok_9fQ2xLm7Zr4Vb8Kc1Ns6Wd3Hy5Jp0Tg"
KEY_FILE = '{\n  "id": "robot-7",\n  "keys": [\n    "k3y-material"\n  ]\n}'
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
cuts = st.lists(st.integers(0, 400), max_size=12)


def streamed(masker, data, cuts):
    stream = masker.stream()
    borders = [0, *sorted(cuts), max([len(data), *cuts])]
    return b"".join(stream.feed(data[a:b]) for a, b in pairwise(borders)) + stream.flush()


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        ([TOKEN], f"a {TOKEN} b {TOKEN}\n", "a *** b ***\n"),
        ([f" {TOKEN}\n"], f"<{TOKEN}>", "<***>"),
        (["abcdef", "defghi"], "-abcdefghi-", "-***-"),
        (["abcdefgh", "cde"], "abcdefgh abcdefg", "*** ab***fg"),
        (["abab"], "ababab aba", "*** aba"),
        (["7"], "pin 7\n", "pin ***\n"),
        (["{"], "a{b", "a***b"),
        (["", " \n"], "a b\n", "a b\n"),
        (['"quoted value"'], "quoted value", "***"),
        ([KEY_FILE], f"{KEY_FILE}\n", "***\n"),
        ([KEY_FILE], KEY_FILE.replace("\n", "\r\n"), "***"),
        ([KEY_FILE.replace("\n", "\r\n")], KEY_FILE, "***"),
        ([KEY_FILE], '> "k3y-material"\nint f() { g[0]; }\n', "> ***\nint f() { g[0]; }\n"),
        (["user\npw"], "pw for user", "*** for ***"),
        (["ab"], "YWI= YWIK YW hY", "*** *** YW hY"),
        (["secret"], "sec\nret", "sec\nret"),
    ],
)
def test_masks_whole_and_byte_by_byte(secrets, text, expected):
    masker, data = Masker(secrets), text.encode()
    assert masker.mask(data).decode() == expected
    assert streamed(masker, data, range(len(data))).decode() == expected
    assert masker.reveals(text) == (text != expected)


@pytest.mark.parametrize(
    "encode",
    [
        quote,
        quote_plus,
        lambda secret: quote(secret, safe=""),
        lambda secret: json.dumps(secret)[1:-1],
        lambda secret: json.dumps(secret, ensure_ascii=False)[1:-1],
        lambda _: "p%2fa%20%27s%22%26%c3%a9%5c",
        lambda _: r"p/a 's\"\u0026é\\",
        lambda _: "p/a &apos;s&quot;&amp;é\\",
    ],
)
def test_masks_escaped_forms(encode):
    secret = "p/a 's\"&é\\"
    assert Masker([secret]).mask(f"[{encode(secret)}]".encode()) == b"[***]"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('echo "$S" | base64', b"***\n"),
        ('printf %s "$S" | base64', b"***\n"),
        ('echo "key: $(echo "$S" | base64 -w 64)"', b"key: ***\n"),
        ('set -x; : "$S"', b"+ : '***'\n"),
    ],
)
def test_masks_what_real_tools_print(script, expected):
    secret = f"it's {TOKEN * 5}"
    printed = subprocess.check_output(
        ["bash", "-c", script], env={"S": secret, "PATH": "/usr/bin:/bin"}, stderr=subprocess.STDOUT
    )
    assert Masker([secret]).mask(printed) == expected


def test_holds_back_only_what_may_start_a_secret():
    stream = Masker([TOKEN]).stream()
    assert stream.feed(b"Continue? ") == b"Continue? "
    assert stream.feed(b"a line that ends in tok\n") == b"a line that ends in tok\n"
    assert stream.feed(b"see tok_9f") == b"see "
    assert stream.feed(b"!") == b"tok_9f!"
    assert stream.feed(TOKEN[:-1].encode()) == b""
    assert stream.flush() == TOKEN[:-1].encode()


def test_streams_share_secrets_but_not_text():
    masker = Masker()
    first, second = masker.stream(), masker.stream()
    assert first.feed(b"hunter2 ") == b"hunter2 "
    masker.add("hunter2")
    assert first.feed(b"hun") == b""
    assert second.feed(b"ter2 hunter2\n") == b"ter2 ***\n"
    assert first.feed(b"ter2\n") == b"***\n"


def test_masks_bytes_that_are_not_utf8():
    secret = b"caf\xe9-key"
    assert Masker([secret.decode(errors="surrogateescape")]).mask(b"\xff" + secret) == b"\xff***"


def test_a_long_run_of_a_repetitive_secret_is_one_mask():
    assert Masker(["a" * 50_000]).mask(b"a" * 5_000_000) == b"***"


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        (["x" * (MAX_SECRET_BYTES + 1)], "too large to mask"),
        (["\n".join(f"line{n}" for n in range(MAX_VALUES))], "too many secrets"),
        ([f"{n:x<100000}" for n in range(10, 11 + MAX_TOTAL_BYTES // 100_000)], "too many secrets"),
    ],
)
def test_limits(secrets, message):
    with pytest.raises(JobError, match=message):
        Masker(secrets)


@seeded
@given(
    st.lists(st.text("ab", min_size=1, max_size=40).map(str.encode), min_size=1, max_size=14),
    st.data(),
)
def test_the_search_agrees_with_trying_every_position(needles, data):
    piece = st.builds(lambda word, n: word[:n], st.sampled_from(needles), st.integers(0, 60))
    text = b"".join(data.draw(st.lists(piece | st.just(b"-"), max_size=10)))
    patterns = Patterns()
    for needle in needles:
        patterns.add(needle)

    spans, unfinished = patterns.search(text)

    places = [(at, needle) for at in range(len(text)) for needle in needles]
    covered = {at + n for at, word in places if text.startswith(word, at) for n in range(len(word))}
    begun = [at for at, word in places if word.startswith(text[at:]) and word != text[at:]]
    assert {at for start, end in spans for at in range(start, end)} == covered
    assert unfinished == min(begun, default=len(text))


@seeded
@given(st.lists(st.text("ab\r\n{", min_size=1, max_size=30), max_size=4), st.data(), cuts)
def test_chunk_borders_make_no_difference(secrets, data, cuts):
    pieces = st.sampled_from([*secrets, "a", "b", "\n", "\r", "\r\n", "ab" * 32, "Q" * 63])
    text = "".join(data.draw(st.lists(pieces, max_size=14))).encode()
    masker = Masker(secrets)
    masked = masker.mask(text)
    assert streamed(masker, text, cuts) == masked
    assert streamed(masker, text, range(len(text))) == masked
    assert not any(secret.strip().encode() in masked for secret in secrets if secret.strip())


@seeded
@given(
    secret=st.text(st.characters(codec="utf-8", categories="LNPS"), min_size=6, max_size=90),
    before=st.binary(max_size=70),
    after=st.binary(max_size=10),
    encode=st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
    width=st.sampled_from([64, 76, 10_000]),
    newline=st.sampled_from(["\n", "\r\n"]),
    cuts=cuts,
)
def test_masks_base64_wherever_the_secret_sits(secret, before, after, encode, width, newline, cuts):
    encoded = encode(before + secret.encode() + after).decode()
    text = newline.join(textwrap.wrap(encoded, width, break_on_hyphens=False)).encode()
    masker = Masker([secret])

    masked = streamed(masker, text, cuts)

    assert masked == streamed(masker, text, range(len(text))) == masker.mask(text)
    left = masked.translate(None, b"*\r\n")
    assert len(left) <= len(encoded) - (len(secret.encode()) * 8 // 6 - 1)
