"""`agent drain`, `undrain` and `forget`."""

import time
from urllib.parse import quote, urlencode

import click

from agent.cli.client import find_hub
from agent.cli.options import config_option

POLL_SECONDS = 0.5

host_option = click.option("--host", metavar="NAME", help="[default: this machine]")


@click.command()
@host_option
@click.option("--reason", default="no reason given", help="Shown in `agent status`.")
@click.option("--wait", is_flag=True, help="Return when its running jobs have ended.")
@config_option
def drain(host: str | None, reason: str, wait: bool) -> None:
    """Give a host no more jobs, until `agent undrain`. Its running jobs go on.

    \b
    Example:
      agent drain --wait --reason "driver upgrade"
    """
    client = find_hub(prefer_daemon=host is None)
    name = client.call("POST", "/drain", {"host": host, "reason": reason})["host"]
    click.echo(f"{name} is drained.")
    shown: list[str] = []
    while wait:
        jobs = client.call("GET", f"/status?{urlencode({'host': name})}")["jobs"]
        if not (running := [job["id"] for job in jobs if job["host"] == name]):
            click.echo(f"{name} has no jobs.")
            return
        if running != shown:
            click.echo(f"Waiting for {', '.join(shown := running)}.")
        time.sleep(POLL_SECONDS)


@click.command()
@host_option
@config_option
def undrain(host: str | None) -> None:
    """Let a drained host take jobs again.

    \b
    Example:
      agent undrain --host w7900-01
    """
    name = find_hub(prefer_daemon=host is None).call("POST", "/drain", {"host": host})["host"]
    click.echo(f"{name} is no longer drained.")


@click.command()
@click.argument("host")
@config_option
def forget(host: str) -> None:
    """Remove a host that is gone for good, and revoke its token.

    \b
    Example:
      agent forget w7900-01
    """
    find_hub().call("DELETE", f"/hosts/{quote(host, safe='')}")
    click.echo(f"{host} is forgotten.")
