"""The path patterns of `hashFiles`, caches and artifacts, by the rules of `@actions/glob`.

A path is matched name by name, keeping the set of places in the pattern that it may have reached.
So a folder's work serves all of its entries, and no number of `**` can make matching slow.
"""

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from typing import NamedTuple, Self

from agent.protocol.errors import JobError

MAX_PATTERNS = 1000

_TOKEN = re.compile(r"\\.|\[[!^]?\]?(?:\\.|[^\]\\]){0,255}\]|.", re.DOTALL)
_BRACES = re.compile(r"\{([^{}]*,[^{}]*|[0-9]{1,9}\.\.[0-9]{1,9})\}")

Places = frozenset[int]


class _Segment(NamedTuple):
    regex: re.Pattern[str] | None  # None for `**`
    literal: str | None  # the one name that it matches, if there is only one
    outline: str  # for `find -path`; it matches these names and perhaps more

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "**":
            return cls(None, None, "*")
        tokens = _TOKEN.findall(text)
        letters = [_letter(token) for token in tokens]
        pairs = zip(tokens, letters, strict=True)
        wild = "".join(
            _wildcard(t) if c is None else f"[{c}]" if c in "*?[" else c for t, c in pairs
        )
        return cls(
            re.compile(fnmatch.translate(wild)),
            None if None in letters else "".join(filter(None, letters)),
            "".join("*" if letter is None else escape(letter) for letter in letters),
        )


def _letter(token: str) -> str | None:
    """The character that a token stands for; None if it can stand for several."""
    match = re.fullmatch(r"\\(.)|\[\\?([^!^])\]|([^*?])", token, re.DOTALL)
    return match[match.lastindex or 0] if match else None


def _wildcard(token: str) -> str:
    return re.sub(r"\\(.)", r"\1", re.sub(r"^\[\^", "[!", token))


def escape(path: str) -> str:
    return re.sub(r"[\\*?[]", r"\\\g<0>", path)


class _Pattern(NamedTuple):
    segments: tuple[_Segment, ...]
    negated: bool
    only_folders: bool

    @property
    def root(self) -> str:
        names = []
        for segment in self.segments:
            if segment.literal is None:
                break
            names.append(segment.literal)
        return "/" + "/".join(names)

    def start(self) -> Places:
        return self._past_stars([0])

    def step(self, places: Places, name: str) -> Places:
        return self._past_stars(
            place + 1 if regex else place
            for place in places
            if place < len(self.segments)
            if not (regex := self.segments[place].regex) or regex.match(name)
        )

    def _past_stars(self, places: Iterable[int]) -> Places:
        """`**` can also stand for no folder at all."""
        reached = set()
        for place in places:
            reached.add(end := place)
            while end < len(self.segments) and not self.segments[end].regex:
                reached.add(end := end + 1)
        return frozenset(reached)


def _parse(line: str, workspace: str, home: str) -> _Pattern:
    text = line.lstrip("! \t")
    names = [name for name in text.split("/") if name]
    if not text or ".." in names or "." in names[0 if text[0] == "/" else 1 :]:
        raise JobError(
            f"The path {line!r} is empty, or has '.' or '..' in it, which GitHub does not allow. "
            "Give it from the workspace, or as an absolute path."
        )
    if text[0] != "/":
        base = home if names[0] == "~" else workspace
        names[: names[0] in (".", "~")] = filter(None, escape(base).split("/"))
    negated = line.removesuffix(text).count("!") % 2 == 1
    return _Pattern(tuple(map(_Segment.parse, names)), negated, text.endswith("/"))


class Globs:
    """Patterns, one a line, of which the last to match a path decides. Paths are absolute.

    With `descendants`, a pattern that matches a folder also matches all that is in it.
    """

    def __init__(self, text: str, workspace: str, home: str, *, descendants: bool) -> None:
        lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
        if len(lines) > MAX_PATTERNS:
            raise JobError(f"There are over {MAX_PATTERNS:,} paths. Name folders, or use `*`.")
        below = (_Segment.parse("*"), _Segment.parse("**"))
        self._patterns: list[_Pattern] = []
        for line in lines:
            self._patterns.append(pattern := _parse(line, workspace, home))
            if descendants:
                self._patterns.append(_Pattern(pattern.segments + below, pattern.negated, False))
        self._wanted = [pattern for pattern in self._patterns if not pattern.negated]
        self._folder_places = lru_cache(256)(self._places)

    @property
    def roots(self) -> list[str]:
        """Where to search, in order: what precedes each wildcard, unless it is in another root."""
        roots = dict.fromkeys(pattern.root for pattern in self._wanted)
        return [root for root in roots if roots.keys().isdisjoint(_ancestors(root))]

    def matches(self, path: str, *, is_folder: bool) -> bool:
        folder, _, name = path.rpartition("/")
        matched = False
        for pattern, places in zip(self._patterns, self._folder_places(folder), strict=True):
            if places and matched == pattern.negated and (is_folder or not pattern.only_folders):
                matched ^= len(pattern.segments) in pattern.step(places, name)
        return matched

    def reach_into(self, folder: str) -> bool:
        """Whether anything below the folder can match."""
        return any(
            not pattern.negated and any(place < len(pattern.segments) for place in places)
            for pattern, places in zip(self._patterns, self._folder_places(folder), strict=True)
        )

    def outlines(self, root: str) -> list[str]:
        """Patterns for `find -path`. What matches none of them need not be looked into."""
        outlines = {escape(root): None}
        for pattern in self._under(root):
            outline = ""
            for depth, segment in enumerate(pattern.segments):
                outline += f"/{segment.outline}"
                if depth >= _depth(root):
                    outlines[outline] = None
                if not segment.regex:
                    break
        return list(outlines)

    def depth(self, root: str) -> int | None:
        """How far below `root` a match can be; None if there is no end to that."""
        patterns = self._under(root)
        if not all(segment.regex for pattern in patterns for segment in pattern.segments):
            return None
        return max(len(pattern.segments) for pattern in patterns) - _depth(root)

    def _under(self, root: str) -> list[_Pattern]:
        return [p for p in self._wanted if root == p.root or root in _ancestors(p.root)]

    def _places(self, folder: str) -> list[Places]:
        names = [name for name in folder.split("/") if name]
        return [reduce(pattern.step, names, pattern.start()) for pattern in self._patterns]


def _ancestors(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := posixpath.dirname(path))


def _depth(path: str) -> int:
    return path.rstrip("/").count("/")


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """For the names of artifacts, where a pattern can also have `{a,b}` and `{1..3}`."""
    text = pattern.lstrip("!")
    if re.search(r"[!@+*?]\(.*\)", text):
        raise JobError(
            f"The pattern {pattern!r} has an extended glob, which is not supported. Use `{{a,b}}`."
        )
    negated = (len(pattern) - len(text)) % 2 == 1
    segments = [_Segment.parse(choice.removeprefix("**/")) for choice in _choices(text)]
    return [
        name
        for name in names
        if negated != any(not segment.regex or segment.regex.match(name) for segment in segments)
    ]


def _choices(pattern: str) -> Iterator[str]:
    pending, count = [pattern], 1
    while pending:
        if not (braces := _BRACES.search(text := pending.pop())):
            yield text
            continue
        choices = braces[1].split(",")
        if len(choices) == 1:
            first, last = sorted(map(int, braces[1].split("..")))
            choices = list(map(str, range(first, last + 1)[: MAX_PATTERNS + 1]))
        if (count := count + len(choices)) > MAX_PATTERNS:
            raise JobError(f"The pattern has over {MAX_PATTERNS:,} choices. Use `*` for some.")
        pending += [text[: braces.start()] + choice + text[braces.end() :] for choice in choices]
