"""`agent join` and `agent login`: store a token, and point the settings at its hub."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.cli.client import Client
from agent.cli.options import config_file, config_option
from agent.protocol import places
from agent.protocol.callers import Role, token_prefix
from agent.protocol.endpoint import endpoint, read_token
from agent.protocol.errors import UsageError

if TYPE_CHECKING:
    from agent.config import Settings

ca_option = click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="The certificate of the hub's own authority, if it has one.",
)


@click.command()
@click.argument("url")
@click.argument("token", required=False)
@ca_option
@config_option
def join(url: str, token: str | None, ca_file: Path | None) -> None:
    """Make this machine a host of the hub at URL, with a token from `agent token join`.

    Without TOKEN it is read from standard input, which keeps it out of the shell's history.

    \b
    Example:
      agent join https://hub.example:8443
    """
    file = _settings_file(places.SYSTEM_CONFIG if os.geteuid() == 0 else places.user_config())

    def trade(client: Client, settings: Settings) -> str:
        if _is_for(Role.USER, client):
            raise UsageError("That token is for `agent login`. Make one with `agent token join`.")
        return str(client.call("POST", "/join", {"name": settings.host.name})["token"])

    settings = _enrol(file, url, token, ca_file, trade)
    click.echo(f"{settings.host.name} has joined {url}, and {file} says so. Next: agent serve")


@click.command()
@click.argument("url")
@click.argument("token", required=False)
@ca_option
@config_option
def login(url: str, token: str | None, ca_file: Path | None) -> None:
    """Use the hub at URL from now on, with a token from `agent token create`.

    Without TOKEN it is read from standard input, which keeps it out of the shell's history.

    \b
    Example:
      agent login https://hub.example:8443
    """

    def check(client: Client, settings: Settings) -> str:
        if _is_a_hosts(settings.hub.token_file):
            raise UsageError(
                f"{settings.hub.token_file} is this host's credential, and would be lost. "
                "Log in as another user, or with --config and a file in another folder."
            )
        if _is_for(Role.JOIN, client):
            raise UsageError("That token is for `agent join`. Make one with `agent token create`.")
        caller = client.call("GET", "/whoami")
        click.echo(f"You are {caller['name']} ({caller['role']}) at {url}.")
        assert client.remote
        return client.remote.token

    _enrol(_settings_file(places.user_config()), url, token, ca_file, check)


def _is_for(role: Role, client: Client) -> bool:
    return bool(client.remote and client.remote.token.startswith(token_prefix(role)))


def _is_a_hosts(token_file: Path | None) -> bool:
    stored = read_token(token_file) if token_file and token_file.exists() else ""
    return stored.startswith(token_prefix(Role.HOST))


def _settings_file(default: Path) -> Path:
    return Path(config_file() or os.environ.get("FLEET_CONFIG") or default).absolute()


def _enrol(
    file: Path,
    url: str,
    token: str | None,
    ca_file: Path | None,
    credential: Callable[[Client, Settings], str],
) -> Settings:
    """Makes sure of both files before it asks the hub, since a join token works only once."""
    import tomlkit  # these two would make `agent --help` four times slower

    from agent.config import load_settings

    is_new = not os.path.lexists(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()
        try:
            settings = load_settings(file)
        finally:
            if is_new:  # left empty by a failure, a user's file would hide the machine's
                file.unlink()
        token_file = settings.hub.token_file or file.with_name(places.TOKEN)
        draft = token_file.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None
    try:
        if not token:
            token = (
                click.prompt("Token", hide_input=True) if sys.stdin.isatty() else sys.stdin.read()
            )
        ca_file = ca_file or settings.hub.ca_file
        remote = endpoint(url, token.strip(), ca_file, settings.hub.tls_proxy)
        draft.write_text(credential(Client(settings.state_dir, remote), settings) + "\n")
        draft.rename(token_file)
    finally:
        draft.unlink(missing_ok=True)
    document = tomlkit.parse("" if is_new else file.read_text("utf-8-sig"))
    values = {"url": remote.url, "token_file": token_file, "ca_file": ca_file}
    document.setdefault("hub", {}).update({k: str(v) for k, v in values.items() if v})
    file.write_text(tomlkit.dumps(document))
    return settings
