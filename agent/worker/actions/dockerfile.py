"""Rewrites a Dockerfile so that its build can do no more than its job.

The engine has no switch for any of this. It is sent only lines that we have understood, so the two
cannot disagree about what a Dockerfile says.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from agent.devices.passthrough import NO_LEASE, is_reserved
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.pulls import Image

FindImage = Callable[[str], Awaitable[Image]]

_HARMLESS = {"RUN", "CMD", "ENTRYPOINT", "EXPOSE", "SHELL", "USER", "VOLUME", "WORKDIR"}
# These change nothing for an action, and a LABEL could replace those that have its image removed.
_DROPPED = {"LABEL", "MAINTAINER", "HEALTHCHECK", "STOPSIGNAL", "ONBUILD"}
_NAME = re.compile(r"[\w.-]+", re.ASCII)
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"?|'[^']*+'?|\S)+""")
_FLAG = re.compile(r"""--[a-z]+(=[^"'\\]*)?""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}$]*))?\})")
_HERE_DOCUMENT = re.compile(r"(^|\s)[0-9]*<<[^<\s]")
_PREBUILD = "Build the image beforehand, and name it as docker://IMAGE"


async def confine(text: str, file: str, labels: Mapping[str, str], find_image: FindImage) -> str:
    rewriter, lines = _Rewriter(labels, find_image), []
    for number, keyword, rest in _instructions(text):
        try:
            lines += await rewriter.rewrite(keyword, rest)
        except ValueError as error:
            raise JobError(f"{file}:{number}: {error}.", Cause.WORKFLOW) from None
    return "".join(f"{line}\n" for line in lines)


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    """Each one's line number, keyword and arguments, with continued lines joined."""
    lines = [
        (number, line.rstrip("\r \t"))
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    parts: list[str] = []
    for number, line in lines:
        if not parts:
            first = number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\") or number == lines[-1][0]:
            # A backslash left at the end would join the line that we write next.
            if words := "".join(parts).rstrip("\\\r \t").split(None, 1):
                yield first, words[0].upper(), "".join(words[1:])
            parts = []


class _Rewriter:
    """What it refuses raises ValueError."""

    def __init__(self, labels: Mapping[str, str], find_image: FindImage) -> None:
        self._labels = labels
        self._find_image = find_image
        self._arguments: dict[str, str] = {}  # those before the first FROM
        self._stages: list[str] = []

    async def rewrite(self, keyword: str, rest: str) -> list[str]:
        if keyword in ("RUN", "COPY", "ADD") and _HERE_DOCUMENT.search(rest):
            raise ValueError(f"a here-document needs BuildKit, which is not used. {_PREBUILD}")
        match keyword:
            case "FROM":
                return await self._from(_split_flags(rest)[1])
            case "COPY" | "ADD":
                return [await self._copy(keyword, *_split_flags(rest))]
            case "ENV" | "ARG":
                return [f"{keyword} {rest}", *self._after_setting(keyword, _WORD.findall(rest))]
            case _ if keyword in _HARMLESS:
                return [f"{keyword} {rest}"]
            case _ if keyword in _DROPPED:
                return []
        raise ValueError(f"{keyword[:40]!r} is not an instruction. Check the line above it too")

    async def _from(self, words: list[str]) -> list[str]:
        """The base goes through the job's own rules for aliases, pulls and private images."""
        match words:
            case [written]:
                stage = f"stage-{len(self._stages)}"
            case [written, word, stage] if word.upper() == "AS" and _NAME.fullmatch(stage):
                stage = stage.lower()
            case _:
                raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
        base, preset = self._expanded(written), []
        if base.lower() not in (*self._stages, "scratch"):
            image = await self._find_image(base)
            base, preset = image.details["Id"], list(filter(is_reserved, image.variables))
            if image.config.get("OnBuild") or len(set(preset)) < len(preset):
                raise ValueError(
                    f"{image.name} has ONBUILD triggers or repeats a device variable. {_PREBUILD}"
                )
        self._stages.append(stage)
        labels = " ".join(f"{name}={json.dumps(value)}" for name, value in self._labels.items())
        return [f"FROM {base.lower()} AS {stage}", f"LABEL {labels}", _no_devices(preset)]

    async def _copy(self, keyword: str, flags: list[str], paths: list[str]) -> str:
        for index, flag in enumerate(flags):
            name, _, origin = flag.partition("=")
            if name == "--from" and not (origin.isdecimal() or origin.lower() in self._stages):
                flags[index] = f"--from={(await self._find_image(origin)).details['Id']}"
        if keyword == "ADD" and any(re.search("[:$]", path) for path in paths[:-1]):
            raise ValueError(
                "ADD of a URL or a variable would download from the host's network, not the "
                "job's. Use COPY, or RUN with curl or wget"
            )
        return " ".join([keyword, *flags, json.dumps(paths)])

    def _after_setting(self, keyword: str, words: list[str]) -> list[str]:
        if keyword == "ENV" and words and "=" not in words[0]:
            words = words[:1]  # the old form, ENV NAME VALUE
        values = dict(word.partition("=")[::2] for word in words)
        _check_names(values)
        if not self._stages:
            self._arguments |= {name: self._expanded(value) for name, value in values.items()}
            return []
        reserved = list(filter(is_reserved, values))
        return [_no_devices(reserved)] if reserved else []

    def _expanded(self, word: str) -> str:
        """Cut short, since arguments can double each other, and no image's name is this long."""
        word = word.strip("\"'")[:1000]
        return _VARIABLE.sub(lambda m: self._arguments.get(m[1] or m[2]) or m[3] or "", word)[:1000]


def _split_flags(rest: str) -> tuple[list[str], list[str]]:
    """The flags, and then the words, which may be written as a JSON list."""
    match = re.match(r"(--\S*\s*)*", rest)
    assert match
    flags, rest = match[0].split(), rest[match.end() :]
    for flag in flags:
        if not _FLAG.fullmatch(flag):
            raise ValueError(f"write {flag[:40]} as --NAME=VALUE, without quotes")
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(rest), list):
            return flags, list(map(str, words))
    return flags, rest.split()


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name[:40]!r} is not a plain name for a variable. Write it out")


def _no_devices(reserved: list[str]) -> str:
    """Where a vendor's runtime is the engine's default, variables alone give RUN its GPUs."""
    _check_names(reserved)
    values = dict.fromkeys(reserved, "") | NO_LEASE.env
    return "ENV " + " ".join(f'{name}="{value}"' for name, value in values.items())
