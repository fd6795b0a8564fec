"""`agent serve` and `agent hub`."""

from typing import TYPE_CHECKING

import click

from agent.cli.options import config_file, config_option

if TYPE_CHECKING:
    from agent.config import Settings


@click.command()
@click.option("--unit", metavar="NAME", help="The systemd service that runs this command.")
@config_option
def serve(unit: str | None) -> None:
    """Run the daemon. Without hub.url it embeds a hub.

    Stopping it leaves running jobs alone, and the next start takes them up again. SIGHUP reloads
    labels, job slots and profiles.

    \b
    Example:
      agent serve --config /etc/fleet-agent/config.toml
    """
    from agent.cli import service

    service.run_daemon(_load, unit)


@click.command()
@config_option
def hub() -> None:
    """Run a hub alone, for hosts to join. SIGHUP reloads its profiles.

    \b
    Example:
      FLEET_HUB__DATABASE=postgresql://fleet@db.example/fleet agent hub
    """
    from agent.cli import service

    service.run_hub(_load)


def _load() -> "Settings":
    from agent.config import load_settings
    from agent.systemd.credentials import with_credentials

    return with_credentials(load_settings(config_file()))
