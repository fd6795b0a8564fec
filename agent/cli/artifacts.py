"""`agent artifacts`."""

import time
from pathlib import Path

import click

from agent.cli import text
from agent.cli.jobs import job_id
from agent.cli.options import config_option, json_option
from agent.cli.standalone import hub_or_archive
from agent.cli.text import Json
from agent.protocol import units
from agent.protocol.errors import UsageError, did_you_mean


@click.command()
@click.argument("run", callback=job_id)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "-d",
    "--download",
    "folder",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Download each one into a new folder, FOLDER/NAME.",
)
@json_option
@config_option
def artifacts(run: str, names: tuple[str, ...], folder: Path | None, as_json: bool) -> None:
    """List a run's artifacts, or download them: all, or those that are named.

    \b
    Examples:
      agent artifacts 7
      agent artifacts 7 wheels --download .
    """
    with hub_or_archive() as client:
        chosen = _choose(client.call("GET", f"/runs/{run}/artifacts"), names, run)
        if folder:
            from agent.cli.extract import extract, new_folder

            targets = [new_folder(folder, artifact["name"]) for artifact in chosen]
            for artifact, target in zip(chosen, targets, strict=True):
                paths = (f"/runs/{run}/artifacts/{part}" for part in artifact["parts"])
                extract((client.chunks("GET", path) for path in paths), target)
                artifact["path"] = str(target)
                if not as_json:
                    click.echo(text.printable(str(target)))
    if as_json:
        text.print_json(chosen)
    elif not chosen:
        click.echo(f"Run {run} has no artifacts.")
    elif not folder:
        click.echo(text.table(["JOB", "FILES", "SIZE", "EXPIRES", "NAME"], map(_row, chosen)))


def _choose(listed: list[Json], names: tuple[str, ...], run: str) -> list[Json]:
    known = [artifact["name"] for artifact in listed]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" See `agent artifacts {run}`."
            raise UsageError(f"Run {run} has no artifact named '{name}'.{hint}")
    return [artifact for artifact in listed if not names or artifact["name"] in names]


def _row(artifact: Json) -> list[object]:
    expires = time.strftime("%Y-%m-%d", time.localtime(artifact["expires_at"]))
    size = units.size(artifact["size_bytes"])
    return [artifact["job"], f"{artifact['files']:,}", size, expires, artifact["name"]]
