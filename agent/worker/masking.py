"""Replaces secrets, and the forms that programs commonly print them in, with `***`."""

import json
import re
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from html import escape
from itertools import accumulate
from urllib.parse import quote, quote_plus

from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.patterns import Patterns, Span

MASK = b"***"
MAX_SECRET_BYTES = 128 * 1024  # what Linux allows one environment variable
MAX_TOTAL_BYTES = 2 * 1024 * 1024
MAX_VALUES = 5_000  # secrets, and the lines of those that have several

# A secret is masked however short it is, but a line of one that holds only these says nothing,
# and masking it would take every brace out of the log.
_STRUCTURE = "{}[](),- \t"
# Shorter pieces of base64 turn up in ordinary words and hashes.
_MIN_BASE64_PIECE = 6
_URL_SAFE = bytes.maketrans(b"+/", b"-_")

# `base64` breaks its lines after 76 characters, and `openssl` after 64.
_WRAP_COLUMN = 64
_FULL_LINE = rb"[A-Za-z0-9+/_-]{%d}" % _WRAP_COLUMN
_WRAP = re.compile(rb"\n(?:(?<=%b\n)|(?<=\r\n)(?<=%b\r\n))" % (_FULL_LINE, _FULL_LINE))


class Masker:
    """The secrets of one job."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._patterns = Patterns()
        self._values: set[str] = set()
        self._total_bytes = 0
        for secret in secrets:
            self.add(secret)

    def add(self, secret: str) -> None:
        """Masks `secret` from now on, in open streams too. Past a limit, raises JobError."""
        secret = secret.strip()
        if not secret or secret in self._values:
            return
        size = len(_encode(secret))
        if size > MAX_SECRET_BYTES:
            raise JobError(
                f"A secret of {size:,} bytes is too large to mask: the limit is "
                f"{MAX_SECRET_BYTES:,}. Keep it in an encrypted file, and make the key the secret.",
                Cause.WORKFLOW,
            )
        values = _values_of(secret) - self._values
        if (
            len(self._values) + len(values) > MAX_VALUES
            or self._total_bytes + size > MAX_TOTAL_BYTES
        ):
            raise JobError(
                f"This job has too many secrets to mask: the limit is {MAX_VALUES:,} lines and "
                f"{MAX_TOTAL_BYTES:,} bytes in all. Pass fewer secrets, or use add-mask less.",
                Cause.WORKFLOW,
            )
        self._values |= values
        self._total_bytes += size
        for value in values:
            for form in {*_escaped_forms(value), *_base64_forms(_encode(value))}:
                self._patterns.add(form)

    def mask(self, data: bytes) -> bytes:
        """Masks a complete text."""
        stream = self.stream()
        return stream.feed(data) + stream.flush()

    def reveals(self, text: str) -> bool:
        """Whether `text` holds a secret, in any form."""
        spans, _ = _search(self._patterns, _encode(text))
        return bool(spans)

    def stream(self) -> "MaskedStream":
        return MaskedStream(self._patterns)


class MaskedStream:
    """Masks a text that comes in chunks. Where the chunks are cut makes no difference."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._text = b""
        self._released = 0  # how much of the text has gone out, masked or not
        self._mask_end = -1

    def feed(self, chunk: bytes) -> bytes:
        """All that is safe to show so far. Only what may be the start of a secret is held back."""
        if not self._patterns:
            return chunk
        self._text += chunk
        spans, unfinished = _search(self._patterns, self._text)
        output = self._release(spans, unfinished)
        # Keep enough of what came before to tell whether a line break wraps base64.
        self._forget(max(0, unfinished - _WRAP_COLUMN - 1))
        return output

    def flush(self) -> bytes:
        """What was held back. Call it when the text has ended."""
        spans, _ = _search(self._patterns, self._text)
        output = self._release(spans, len(self._text))
        self._forget(len(self._text))
        return output

    def _release(self, spans: list[Span], limit: int) -> bytes:
        pieces: list[bytes] = []
        for start, end in sorted(spans):
            if start >= limit:
                break
            if end <= self._released:
                continue
            if start > self._mask_end:  # matches that touch or overlap share one mask
                pieces += (self._text[self._released : start], MASK)
            self._released = self._mask_end = end
        pieces.append(self._text[self._released : limit])
        self._released = max(self._released, limit)
        return b"".join(pieces)

    def _forget(self, count: int) -> None:
        self._text = self._text[count:]
        self._released -= count
        self._mask_end -= count


def _search(patterns: Patterns, text: bytes) -> tuple[list[Span], int]:
    """Searches the text as it is, and again with its wrapped base64 joined up."""
    spans, unfinished = patterns.search(text)
    lines = _WRAP.split(text + b"\n" if text.endswith(b"\r") else text)  # half a CRLF may wrap too
    if len(lines) == 1:
        return spans, unfinished

    bare_lines = [line.removesuffix(b"\r") for line in lines[:-1]] + lines[-1:]
    joined = b"".join(bare_lines)
    if text.endswith(b"\r"):
        joined = joined.removesuffix(b"\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines[:-1])]
    joined_starts = [0, *accumulate(map(len, bare_lines[:-1]))]

    def in_text(position: int) -> int:
        line = bisect_right(joined_starts, position) - 1
        return starts[line] + position - joined_starts[line]

    joined_spans, joined_unfinished = patterns.search(joined)
    spans += [(in_text(start), in_text(end - 1) + 1) for start, end in joined_spans]
    return spans, min(unfinished, in_text(joined_unfinished))


def _values_of(secret: str) -> set[str]:
    """The secret, with either kind of line ending, and each of its lines."""
    lines = re.split(r"\r\n|\r|\n", secret)
    values = {secret, "\n".join(lines), "\r\n".join(lines)}
    values.update(line.strip() for line in lines if line.strip().strip(_STRUCTURE))
    if len(secret) > 8 and secret[0] == secret[-1] == '"':  # a shell would drop the quotes
        values.add(secret[1:-1])
    return values


def _escaped_forms(value: str) -> Iterator[bytes]:
    """The value as it is, and as the usual URL, JSON, XML and shell encoders write it."""
    raw = _encode(value)
    urls = [quote(raw, safe=""), quote(raw), quote(raw, safe="!*'()"), quote_plus(raw)]
    urls += [re.sub("%..", lambda code: code[0].lower(), url) for url in urls]
    jsons = [json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)]
    jsons += [
        jsons[0].replace("/", r"\/"),  # PHP
        re.sub("[<>&]", lambda markup: f"\\u{ord(markup[0]):04x}", jsons[1]),  # Go
    ]
    xmls = [escape(value, quote=False), escape(value), escape(value).replace("&#x27;", "&apos;")]
    quoted = [value.replace("'", r"'\''"), value.replace("'", "''"), value.replace('"', r"\"")]
    return map(_encode, [value, *urls, *jsons, *xmls, *quoted])


def _base64_forms(value: bytes) -> Iterator[bytes]:
    forms = [b64encode(value), b64encode(value + b"\n")]
    # Within a longer text the value can start at any of the three places in a group. Leave out
    # the characters at each end that also hold bits of its neighbours.
    for offset in range(3):
        first, last = (offset * 8 + 5) // 6, (offset + len(value)) * 8 // 6
        if last - first >= _MIN_BASE64_PIECE:
            forms.append(b64encode(bytes(offset) + value)[first:last])
    for form in forms:
        yield form
        yield form.translate(_URL_SAFE)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
