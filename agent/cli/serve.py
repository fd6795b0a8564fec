"""`agent serve` and `agent hub`."""

import click

from agent.cli.options import config_file, config_option


@click.command()
@config_option
def serve() -> None:
    """Run the daemon. Without hub.url it embeds a hub.

    Stopping it leaves running jobs alone, and the next start takes them up again.

    \b
    Example:
      agent serve --config /etc/fleet-agent/config.toml
    """
    from agent.cli import service
    from agent.config import load_settings

    service.run_daemon(load_settings(config_file()))


@click.command()
@config_option
def hub() -> None:
    """Run a hub alone, for hosts to join.

    \b
    Example:
      FLEET_HUB__DATABASE=postgresql://fleet@db.example/fleet agent hub
    """
    from agent.cli import service
    from agent.config import load_settings

    service.run_hub(load_settings(config_file()))
