"""Options that several commands share."""

from pathlib import Path

import click


def _remember_config(context: click.Context, _: click.Parameter, file: Path | None) -> None:
    # It may stand before or after the command's name, and the later one wins.
    if file:
        context.meta["config"] = file


def config_file() -> Path | None:
    file: Path | None = click.get_current_context().meta.get("config")
    return file


config_option = click.option(
    "--config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    expose_value=False,
    callback=_remember_config,
    help="The settings file (also FLEET_CONFIG).",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
