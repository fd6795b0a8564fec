"""The syntax of `docker create`'s flags and of their values. Bad input raises ValueError."""

import re
import shlex
from collections.abc import Collection, Iterator

_LONG_NAMES = {
    "-a": "--attach",
    "-c": "--cpu-shares",
    "-d": "--detach",
    "-e": "--env",
    "-h": "--hostname",
    "-i": "--interactive",
    "-l": "--label",
    "-m": "--memory",
    "-p": "--publish",
    "-P": "--publish-all",
    "-q": "--quiet",
    "-t": "--tty",
    "-u": "--user",
    "-v": "--volume",
    "-w": "--workdir",
    "--dns-opt": "--dns-option",
    "--net": "--network",
    "--net-alias": "--network-alias",
}
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgt])i?)?b?")
_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "h": 3600e9}
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_NANOSECONDS)})")
_INT64_MAX = 2**63 - 1


def split_flags(text: str, switches: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag by its long name, with its value: "true" for a bare switch, None if missing."""
    try:
        words = iter(shlex.split(text))
    except ValueError:
        raise ValueError("a quote is never closed, or a backslash ends the text") from None
    for word in words:
        if not re.match("--?[^-=]", word):
            raise ValueError(f"{word!r} is not a flag. Put a value with spaces in double quotes")
        if word.startswith("--"):
            flag, equals, attached = word.partition("=")
        else:
            # Switches run together, and the last flag may have its value attached: -ite=A=1.
            flag, rest = word[:2], word[2:]
            while _LONG_NAMES.get(flag) in switches and rest[:1] not in ("", "="):
                yield _LONG_NAMES[flag], "true"
                flag, rest = f"-{rest[0]}", rest[1:]
            equals, attached = rest, rest.removeprefix("=")
        flag = _LONG_NAMES.get(flag, flag)
        if equals:
            yield flag, attached
        else:
            yield flag, "true" if flag in switches else next(words, None)


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError("expected true or false")
    return text.lower() in ("1", "t", "true")


def integer(text: str, minimum: int = 0) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", text) or int(text) < minimum:
        raise ValueError(f"expected a whole number, {minimum} or more")
    return int(text)


def decimal(text: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise ValueError("expected a number, such as 2 or 0.5")
    return float(text)


def size_bytes(text: str) -> int:
    match = _SIZE.fullmatch(text.lower())
    if not match:
        raise ValueError("expected a size, such as 512m or 16g")
    return _int64(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def duration_ns(text: str) -> int:
    if text != "0" and (not text or _DURATION_PART.sub("", text)):
        raise ValueError("expected a duration with its unit, such as 10s or 1m30s")
    return _int64(sum(float(n) * _NANOSECONDS[unit] for n, unit in _DURATION_PART.findall(text)))


def _int64(number: float) -> int:
    if number > _INT64_MAX:
        raise ValueError("the value is too large")
    return round(number)
