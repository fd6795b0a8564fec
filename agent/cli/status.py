"""`agent status`."""

import time
from collections import Counter

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.jobs import jobs_table
from agent.cli.options import config_option, json_option
from agent.cli.text import Json

REFRESH_SECONDS = 1


@click.command()
@click.option("--fleet", is_flag=True, help="Show every host.")
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@json_option
@config_option
def status(fleet: bool, watch: bool, as_json: bool) -> None:
    """Show the devices, who holds them, and why each queued job waits.

    \b
    Example:
      agent status --watch
    """
    client = find_hub(prefer_daemon=not fleet)
    while True:
        view = client.call("GET", "/fleet" if fleet else "/status")
        if as_json:
            text.print_json(view)
        else:
            if watch:
                click.clear()
            click.echo(render(view))
        if not watch:
            return
        time.sleep(REFRESH_SECONDS)


def render(view: Json) -> str:
    names = {job["id"]: job["name"] for job in view["jobs"]}
    parts = [_hosts(view["hosts"])] if "hosts" in view else _host(view, names)
    jobs = jobs_table(view["jobs"], hosts="hosts" in view) if view["jobs"] else "No jobs."
    return "\n\n".join([*parts, jobs])


def _host(view: Json, names: dict[str, str]) -> list[str]:
    host = view["host"]
    facts = f"{host['platform']}, {host['cpus']} CPUs, {text.size(host['memory_bytes'])}"
    lines = [f"{text.styled(host['name'], bold=True)}  {text.state(host['state'])}  "]
    lines[0] += text.printable(facts)
    labels = host["labels"] and f"Labels: {', '.join(host['labels'])}"
    lines += [text.printable(line) for line in (host["reason"], labels, *host["notes"]) if line]

    def row(device: Json) -> list[object]:
        memory = device["memory_bytes"] and text.size(device["memory_bytes"])
        holder = device["job"] and f"{device['job']} {names.get(device['job'], '')}"
        return [device["id"], device["model"], memory, device["state"], holder or device["reason"]]

    devices = text.table(["DEVICE", "MODEL", "MEMORY", "STATE", "JOB"], map(row, view["devices"]))
    return ["\n".join(lines), devices if view["devices"] else "No accelerators."]


def _hosts(views: list[Json]) -> str:
    def row(view: Json) -> list[object]:
        host, devices = view["host"], view["devices"]
        models = Counter(device["model"] for device in devices)
        states = Counter(device["state"] for device in devices)
        return [
            host["name"],
            host["state"],
            ", ".join(f"{count} x {model}" for model, count in models.items()),
            host["reason"] or ", ".join(f"{count} {state}" for state, count in states.items()),
        ]

    if not views:
        return "No host has joined yet."
    return text.table(["HOST", "STATE", "DEVICES", "NOW"], map(row, views))
