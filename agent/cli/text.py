"""Plain tables and phrases for a terminal. `click.echo` drops the colours when output is piped."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import click

from agent.protocol.errors import UsageError
from agent.protocol.units import duration as duration
from agent.protocol.units import size as size

Json = dict[str, Any]

COLOURS = {
    **dict.fromkeys(("succeeded", "free", "ready"), "green"),
    **dict.fromkeys(("failed", "quarantined", "offline", "unready"), "red"),
    **dict.fromkeys(("halted", "cancelled", "checking", "drained"), "yellow"),
    **dict.fromkeys(("running", "leased"), "cyan"),
}


def printable(text: str, keep: str = "") -> str:
    """Spells out what a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def require_utf8(request: Json) -> None:
    """Arguments can hold any bytes, and a request cannot. The value may be a secret."""
    for key, value in request.items():
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"What was given as '{key}' is not UTF-8 text. Rename it, or encode it as base64."
            ) from None


def styled(text: str, **style: Any) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def state(word: str, width: int = 0) -> str:
    return styled(word.ljust(width), fg=COLOURS.get(word))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The last column is left unpadded, so it is the place for long text."""
    cells = [[printable(" ".join(str(cell or "").split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    widths[-1] = 0
    lines = [styled("  ".join(map(str.ljust, headings, widths)), dim=True)]
    for row in cells:
        columns = zip(headings, row, widths, strict=True)
        padded = (state(c, w) if h == "STATE" else c.ljust(w) for h, c, w in columns)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def machine(host: Json) -> str:
    return f"{host['platform']}, {host['cpus']} CPUs, {size(host['memory_bytes'])}"


def models(devices: Iterable[Json]) -> str:
    counts = Counter(device["model"] for device in devices)
    return ", ".join(f"{count} x {model}" for model, count in counts.items())


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
