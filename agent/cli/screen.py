"""One screenful of `agent status --watch`. What does not fit is cut, and the cut is counted."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from rich.text import Text

from agent.cli import text
from agent.cli.jobs import job_row
from agent.cli.text import Json
from agent.protocol.views import MAX_WAITING_SHOWN

Cell = Text | str

BAR, SMALL_BAR = 10, 3  # so that 64 devices fit in 80 by 24
JOB_LINES = 4  # that the devices or hosts must leave
GAP = "  "
GIB = 1 << 30


class Room(NamedTuple):
    width: int
    height: int


def screen(view: Json, width: int, height: int) -> list[Text]:
    of_fleet, jobs = "hosts" in view, view["jobs"]
    lines = [*(_fleet_heading(view["hosts"]) if of_fleet else _host_heading(view)), Text()]
    room = Room(width, max(2, height - len(lines) - 1 - min(len(jobs) + 1, JOB_LINES)))
    lines += [*(_hosts(view["hosts"], room) if of_fleet else _devices(view, room)), Text()]
    lines += _jobs(jobs, Room(width, max(2, height - len(lines))), of_fleet)
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def _host_heading(view: Json) -> list[Text]:
    host, devices = view["host"], view["devices"]
    lines = [_line(_cell(host["name"], "bold"), _state(host["state"]), text.machine(host))]
    if devices:
        lines.append(_line(text.models(devices), _tally(d["state"] for d in devices)))
    if host["reason"]:
        lines.append(_cell(host["reason"], "yellow"))
    return lines


def _fleet_heading(views: Sequence[Json]) -> list[Text]:
    hosts = [view["host"]["state"] for view in views]
    devices = [d["state"] for v in views if v["host"]["state"] != "offline" for d in v["devices"]]
    return [
        _line(_cell("Hosts  ", "bold"), _tally(hosts) or "none"),
        _line(_cell("Devices", "bold"), _tally(devices) or "none online"),
    ]


def _devices(view: Json, room: Room) -> list[Text]:
    devices, names = view["devices"], {job["id"]: job["name"] for job in view["jobs"]}

    def row(device: Json) -> list[Cell]:
        now, job = device.get("telemetry", {}), device["job"]
        used, size = now.get("memory_used_bytes"), device["memory_bytes"]
        memory = "/".join("-" if n is None else f"{n / GIB:.0f}" for n in (used, size))
        heat = [
            f"{now[key]:.0f}{unit}" if key in now else "-"
            for key, unit in (("temperature_celsius", "°C"), ("power_watts", "W"))
        ]
        holder = f"{job} {names.get(job, '')}" if job else ""
        busy, note = _bar(_busy(device)), _cell(device["reason"] or "", "yellow")
        return [device["id"], _state(device["state"]), busy, memory, *heat, note or holder]

    if not devices:
        return [Text("No accelerators.")]
    if len(devices) >= room.height:
        return _grid(devices, room)
    headings = ["DEVICE", "STATE", "BUSY", "GiB", "TEMP", "POWER", "JOB"]
    return _table(headings, map(row, devices), room)


def _grid(devices: Sequence[Json], room: Room) -> list[Text]:
    """Several devices to a line: each has its bar if it is leased, or else its job or its state."""
    indent = max(len(device["id"]) for device in devices) + 1
    each = indent + len(_bar(1, SMALL_BAR))

    def cell(device: Json) -> Text:
        gauge = _state(device["state"])
        if device["state"] == "leased" and _busy(device) is not None:
            gauge = _bar(_busy(device), SMALL_BAR)
        elif device["state"] == "leased" and device["job"]:
            gauge = _cell(device["job"], text.COLOURS["leased"])
        whole = Text.assemble(_cell(device["id"].ljust(indent)), gauge)
        whole.truncate(each, overflow="ellipsis", pad=True)
        return whole

    across = max(1, (room.width + len(GAP)) // (each + len(GAP)))
    fits = len(devices) <= across * room.height
    shown = devices if fits else devices[: across * (room.height - 1)]
    down = math.ceil(len(shown) / across)
    lines = [_line(*map(cell, shown[first::down])) for first in range(down)]
    return lines + _rest([device["state"] for device in devices[len(shown) :]])


def _hosts(views: Sequence[Json], room: Room) -> list[Text]:
    def count(view: Json, state: str) -> int:
        return sum(device["state"] == state for device in view["devices"])

    def calm(view: Json) -> tuple[bool, ...]:
        ready = view["host"]["state"] == "ready"
        return ready, not count(view, "quarantined"), not count(view, "leased")

    def row(view: Json) -> list[Cell]:
        host, devices, bad = view["host"], view["devices"], count(view, "quarantined")
        ratios = [ratio for ratio in map(_busy, devices) if ratio is not None]
        trouble = (host["reason"] or "").partition(": ")[2] or (f"{bad} quarantined" if bad else "")
        known = devices and host["state"] != "offline"
        return [
            _shortened(host["name"], room.width // 3),
            _state(host["state"]),
            f"{count(view, 'leased')}/{len(devices)}" if known else "-",
            _bar(fmean(ratios) if ratios else None),
            _cell(trouble, "yellow") or text.models(devices),
        ]

    if not views:
        return [Text("No host has joined yet.")]
    shown, rest = _fitting(views if len(views) < room.height else sorted(views, key=calm), room)
    last = _rest([view["host"]["state"] for view in rest])
    return _table(["HOST", "STATE", "LEASED", "BUSY", "NOTE"], map(row, shown), room, last)


def _jobs(jobs: Sequence[Json], room: Room, hosts: bool) -> list[Text]:
    def row(job: Json) -> list[Cell]:
        id, name, state, *others, reason = (str(cell or "") for cell in job_row(job, hosts))
        named: list[Cell] = [id, _shortened(name, room.width // 3), _state(state)]
        return [*named, *(_shortened(c, room.width // 4) for c in others), _cell(reason, "dim")]

    if not jobs:
        return [Text("No jobs.")]
    shown, rest = _fitting(jobs, room)
    counts = Counter(job["state"] for job in jobs)
    capped = max(counts["queued"], counts["blocked"]) >= MAX_WAITING_SHOWN
    last = _rest([job["state"] for job in rest], "and at least " if capped else "and ")
    headings = ["JOB", "NAME", "STATE", *["HOST"] * hosts, "TIME", "REASON"]
    return _table(headings, map(row, shown), room, last)


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], room: Room, last: Sequence[Text] = ()
) -> list[Text]:
    """A styled last cell is a sentence. If too long it goes below its row, while lines are left."""
    cells = [[_cell(heading, "dim") for heading in headings], *([*map(_cell, r)] for r in rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    lines, spare = [], room.height - len(cells) - len(last)
    for *row, note in cells:
        for cell, width in zip(row, widths, strict=False):
            cell.truncate(width, pad=True)
        below = []
        if note.style and _line(*row, note).cell_len > room.width:
            below = textwrap.wrap(note.plain, max(1, room.width - len(GAP)))
        if 0 < len(below) <= spare:
            lines += [_line(*row), *(Text(GAP + part, note.style) for part in below)]
            spare -= len(below)
        else:
            lines.append(_line(*row, note))
    return [*lines, *last]


def _fitting(items: Sequence[Json], room: Room) -> tuple[Sequence[Json], Sequence[Json]]:
    """Those that fit between a table's headings and the line that counts the rest; and the rest."""
    count = len(items) if len(items) < room.height else room.height - 2
    return items[:count], items[count:]


def _rest(states: Sequence[str], start: str = "and ") -> list[Text]:
    return [Text(start) + _tally(states)] if states else []


def _tally(states: Iterable[str]) -> Text:
    counts = sorted(Counter(states).items())
    return Text(", ").join(Text(f"{count} ") + _state(state) for state, count in counts)


def _busy(device: Json) -> float | None:
    ratio: float | None = device.get("telemetry", {}).get("utilization")
    return ratio


def _bar(ratio: float | None, width: int = BAR) -> Text:
    """Hardware that does not say gets no bar, since an empty one would claim that it is idle."""
    if ratio is None:
        return Text("-")
    ratio = min(max(ratio, 0), 1)
    full = round(ratio * width)
    return Text.assemble(("■" * full, "cyan"), ("·" * (width - full), "dim"), f"{ratio:5.0%}")


def _state(word: str) -> Text:
    return _cell(word, text.COLOURS.get(word, ""))


def _line(*cells: Cell) -> Text:
    return Text(GAP).join(map(_cell, cells))


def _shortened(words: str, width: int) -> Text:
    cell = _cell(words)
    cell.truncate(width, overflow="ellipsis")
    return cell


def _cell(value: Cell, style: str = "") -> Text:
    """Users' text is never markup, and never reaches the terminal's controls."""
    return value if isinstance(value, Text) else Text(text.printable(value), style)
