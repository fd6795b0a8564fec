"""Search for many byte strings at once, at a cost that hardly grows with their number.

`bytes.find` is the fastest search that Python has, but twenty secrets in all their forms make over
a hundred patterns, and so as many passes. A sieve goes first. It looks up one machine word from
every few bytes of the text, among the words that the patterns' heads hold at any offset. Only a
pattern with a hit can be in the text, and in ordinary output there is none.
"""

import sys
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Literal, NamedTuple

Span = tuple[int, int]


class _Mesh(NamedTuple):
    word_format: Literal["Q", "I"]
    word_bytes: int
    stride: int

    @property
    def reach(self) -> int:
        """Any stretch of text this long holds a whole sampled word."""
        return self.stride + self.word_bytes - 1


_MESHES = (_Mesh("Q", 8, 16), _Mesh("Q", 8, 8), _Mesh("I", 4, 4))
# A finer mesh catches shorter patterns, and costs about as much more as this many passes.
_PASSES_WORTH_A_FINER_MESH = 5


class Patterns:
    """A growing set of byte strings."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._first_bytes: set[int] = set()
        self._use(_MESHES[0])

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, pattern: bytes) -> None:
        if self._next_from(pattern) == pattern:
            return
        insort(self._sorted, pattern)
        self._first_bytes.add(pattern[0])
        self._index(pattern)
        if len(self._too_short) > _PASSES_WORTH_A_FINER_MESH and self._mesh != _MESHES[-1]:
            self._use(_MESHES[_MESHES.index(self._mesh) + 1])

    def search(self, text: bytes) -> tuple[list[Span], int]:
        """Spans that together cover every match, and where a match begins that the end of the
        text may have cut short (its length, if there is none)."""
        spans: list[Span] = []
        unfinished = self._short_beginning(text)
        for pattern in self._sift(text):
            spans.extend(_cover(text, pattern))
            unfinished = min(unfinished, self._long_beginning(text, pattern))
        return spans, unfinished

    def _use(self, mesh: _Mesh) -> None:
        self._mesh = mesh
        self._by_word: dict[int, list[bytes]] = {}
        self._too_short: list[bytes] = []
        for pattern in self._sorted:
            self._index(pattern)

    def _index(self, pattern: bytes) -> None:
        if len(pattern) < self._mesh.reach:
            self._too_short.append(pattern)
            return
        for offset in range(self._mesh.stride):
            word = int.from_bytes(pattern[offset : offset + self._mesh.word_bytes], sys.byteorder)
            self._by_word.setdefault(word, []).append(pattern)

    def _sift(self, text: bytes) -> set[bytes]:
        """The patterns whose head may be in the text."""
        candidates = set(self._too_short)
        if self._by_word:
            word_format, size, stride = self._mesh
            words = memoryview(text)[: len(text) - len(text) % size].cast(word_format)
            for word in self._by_word.keys() & words[:: stride // size]:
                candidates.update(self._by_word[word])
        return candidates

    def _short_beginning(self, text: bytes) -> int:
        """Where the text ends in a beginning of a pattern that is too short for the sieve."""
        for start in range(max(0, len(text) - self._mesh.reach + 1), len(text)):
            if text[start] in self._first_bytes:
                tail = text[start:]
                if self._next_from(tail + b"\0").startswith(tail):
                    return start
        return len(text)

    def _long_beginning(self, text: bytes, pattern: bytes) -> int:
        head = pattern[: self._mesh.reach]
        start = text.find(head, max(0, len(text) - len(pattern) + 1))
        while start >= 0 and not pattern.startswith(memoryview(text)[start:]):
            start = text.find(head, start + 1)
        return start if start >= 0 else len(text)

    def _next_from(self, key: bytes) -> bytes:
        """The first pattern that does not sort before `key`; empty if there is none."""
        index = bisect_left(self._sorted, key)
        return self._sorted[index] if index < len(self._sorted) else b""


def _cover(text: bytes, pattern: bytes) -> Iterator[Span]:
    start = text.find(pattern)
    while start >= 0:
        end = start + len(pattern)
        yield start, end
        # Of the matches that overlap this one, the last covers the rest. Visiting them all would
        # take quadratic time on a run of one character.
        overlapping = text.rfind(pattern, start + 1, end + len(pattern) - 1)
        start = overlapping if overlapping >= 0 else text.find(pattern, end)
