"""`agent token`."""

from urllib.parse import quote

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.options import config_option, json_option
from agent.cli.text import Json

POSITIVE = click.FloatRange(0, min_open=True)


@click.group()
@config_option
def token() -> None:
    """Make, list and revoke tokens.

    \b
    Example:
      agent token join
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(["user", "admin", "host", "metrics"]), default="user")
@click.option("--days", type=POSITIVE, help="How long it lasts [default: until it is revoked].")
@click.option(
    "--repo",
    multiple=True,
    metavar="OWNER/NAME",
    help="It may attach to and cancel the jobs that a forge sends for this one, or for OWNER/*.",
)
@json_option
@config_option
def create(name: str, role: str, days: float | None, repo: tuple[str, ...], as_json: bool) -> None:
    """Print a new token for NAME. It is shown only this once.

    \b
    Example:
      agent token create ada --days 90
    """
    request = {"name": name, "role": role, "seconds": days and days * 86400, "repositories": repo}
    _show(find_hub().call("POST", "/tokens", request), "login", as_json)


@token.command()
@click.option("--name", default="", help="Only for this host, which it replaces if it has joined.")
@click.option("--minutes", type=POSITIVE, default=15, show_default=True, help="How long it lasts.")
@click.option("--uses", type=click.IntRange(1), default=1, help="How many hosts may use it.")
@json_option
@config_option
def join(name: str, minutes: float, uses: int, as_json: bool) -> None:
    """Print a short-lived token, which a new host trades for its own with `agent join`.

    \b
    Example:
      agent token join --uses 20
    """
    request = {"name": name, "role": "join", "seconds": minutes * 60, "uses": uses}
    _show(find_hub().call("POST", "/tokens", request), "join", as_json)


def _show(made: Json, command: str, as_json: bool) -> None:
    if as_json:
        text.print_json(made)
        return
    click.echo(made["token"])
    if made["role"] in ("user", "admin", "join"):
        url = made["url"] or "https://HUB:8443"
        click.echo(f"On the other machine, run `agent {command} {url}` and paste it.", err=True)


@token.command("list")
@json_option
@config_option
def list_tokens(as_json: bool) -> None:
    """List the tokens that are valid.

    \b
    Example:
      agent token list
    """
    tokens = find_hub().call("GET", "/tokens")
    if as_json:
        text.print_json(tokens)
        return
    rows = [
        [
            t["id"],
            t["name"],
            t["role"],
            " ".join(t["repositories"] or ()),
            t["created_by"],
            t["expires_at"] and text.moment(t["expires_at"]),
        ]
        for t in tokens
    ]
    click.echo(text.table(["ID", "NAME", "ROLE", "REPOSITORIES", "MADE BY", "EXPIRES"], rows))


@token.command()
@click.argument("which", metavar="ID_OR_NAME")
@config_option
def revoke(which: str) -> None:
    """Revoke one token, or all of a name's, and end the sessions that use them.

    \b
    Example:
      agent token revoke ada
    """
    count = find_hub().call("DELETE", f"/tokens/{quote(which, safe='')}")["revoked"]
    click.echo(f"Revoked {count} token{'s' * (count != 1)}.")
