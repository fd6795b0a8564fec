"""`agent quarantine` and `agent release`."""

from http import HTTPStatus

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.options import config_option
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError


def _change(device: str, quarantine: str | None) -> None:
    elsewhere = UnreachableError("No daemon runs on this machine. Run this on the device's host.")
    if (client := find_hub(prefer_daemon=True)).remote:
        raise elsewhere
    try:
        status = client.call("POST", "/local/devices", {"device": device, "quarantine": quarantine})
    except RefusedError as error:
        if error.status == HTTPStatus.NOT_FOUND:  # a hub alone has answered
            raise elsewhere from None
        raise
    if status is None:
        click.echo(text.printable(f"{device} is gone, and is now forgotten."))
    else:
        why = f": {status['reason']}" if status["reason"] else "."
        click.echo(text.printable(f"{device} is {status['state']}{why}"))


@click.command()
@click.argument("device")
@click.option("--reason", default="", help="Shown in `agent status`.")
@config_option
def quarantine(device: str, reason: str) -> None:
    """Take one of this host's devices out of service. A job that is on it runs to its end.

    \b
    Example:
      agent quarantine amd-83 --reason "fan is noisy"
    """
    _change(device, reason)


@click.command()
@click.argument("device")
@config_option
def release(device: str) -> None:
    """Put a quarantined device back in service, or forget one that has been removed.

    \b
    Example:
      agent release amd-83
    """
    _change(device, None)
