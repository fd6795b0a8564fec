"""`agent status`."""

from collections import Counter
from functools import partial

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.jobs import jobs_table
from agent.cli.options import config_option, json_option
from agent.cli.text import Json


@click.command()
@click.option("--fleet", is_flag=True, help="Show every host.")
@click.option("--watch", is_flag=True, help="A live view, with utilisation, until Ctrl-C.")
@json_option
@config_option
def status(fleet: bool, watch: bool, as_json: bool) -> None:
    """Show the devices, who holds them, and why each queued job waits.

    \b
    Example:
      agent status --watch
    """
    client = find_hub(prefer_daemon=not fleet)
    fetch = partial(client.call, "GET", "/fleet" if fleet else "/status")
    if watch:
        from agent.cli.watch import keep_showing  # rich would double the time of a plain status

        keep_showing(fetch, None if as_json else render)
    elif as_json:
        text.print_json(fetch())
    else:
        click.echo(render(fetch()))


def render(view: Json) -> str:
    names = {job["id"]: job["name"] for job in view["jobs"]}
    parts = [_hosts(view["hosts"])] if "hosts" in view else _host(view, names)
    jobs = jobs_table(view["jobs"], hosts="hosts" in view) if view["jobs"] else "No jobs."
    if more := [f"{n:,} more {state}" for state, n in view.get("not_shown", {}).items() if n]:
        jobs += f"\nNot shown: {' and '.join(more)}."
    return "\n\n".join([*parts, jobs])


def _host(view: Json, names: dict[str, str]) -> list[str]:
    host = view["host"]
    lines = [f"{text.styled(host['name'], bold=True)}  {text.state(host['state'])}  "]
    lines[0] += text.printable(text.machine(host))
    labels = host["labels"] and f"Labels: {', '.join(host['labels'])}"
    lines += [text.printable(line) for line in (host["reason"], labels, *host["notes"]) if line]

    def row(device: Json) -> list[object]:
        memory = device["memory_bytes"] and text.size(device["memory_bytes"])
        holder = device["job"] and f"{device['job']} {names.get(device['job'], '')}"
        ratio = device.get("telemetry", {}).get("utilization")
        use = [device["state"], "-" if ratio is None else f"{ratio:.0%}"]
        return [device["id"], device["model"], memory, *use, holder or device["reason"]]

    headings = ["DEVICE", "MODEL", "MEMORY", "STATE", "BUSY", "JOB"]
    devices = text.table(headings, map(row, view["devices"]))
    return ["\n".join(lines), devices if view["devices"] else "No accelerators."]


def _hosts(views: list[Json]) -> str:
    def row(view: Json) -> list[object]:
        host, devices = view["host"], view["devices"]
        states = Counter(device["state"] for device in devices)
        return [
            host["name"],
            host["state"],
            text.models(devices),
            host["reason"] or ", ".join(f"{count} {state}" for state, count in states.items()),
        ]

    if not views:
        return "No host has joined yet."
    return text.table(["HOST", "STATE", "DEVICES", "NOW"], map(row, views))
