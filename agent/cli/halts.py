"""`agent halt`, `continue`, `retry` and `extend`, and `agent sessions`."""

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.jobs import job_id
from agent.cli.options import config_option, json_option
from agent.cli.standalone import hub_or_archive

job_argument = click.argument("job", callback=job_id)


def _ask(job: str, action: str, minutes: float | None = None) -> None:
    answer = find_hub().call("POST", f"/jobs/{job}/control", {"action": action, "minutes": minutes})
    click.echo(text.printable(answer["message"]))


@click.command()
@job_argument
@config_option
def halt(job: str) -> None:
    """Have a running job halt before its next step.

    \b
    Example:
      agent halt 7.1
    """
    _ask(job, "halt")


@click.command("continue")
@job_argument
@config_option
def resume(job: str) -> None:
    """End a job's halt. A step that failed stays failed.

    \b
    Example:
      agent continue 7.1
    """
    _ask(job, "continue")


@click.command()
@job_argument
@config_option
def retry(job: str) -> None:
    """Run a halted job's failed step again, with your changes in place.

    \b
    Example:
      agent retry 7.1
    """
    _ask(job, "retry")


@click.command()
@job_argument
@click.option("-m", "--minutes", type=click.FloatRange(0, min_open=True), help="[default: 30]")
@config_option
def extend(job: str, minutes: float | None) -> None:
    """Give a halt more time.

    \b
    Example:
      agent extend 7.1 --minutes 60
    """
    _ask(job, "extend", minutes)


@click.command()
@job_argument
@json_option
@config_option
def sessions(job: str, as_json: bool) -> None:
    """Show who connected to a job or a run, and when.

    \b
    Example:
      agent sessions 7.1
    """
    with hub_or_archive() as client:
        records = client.call("GET", f"/jobs/{job}/sessions")
    if as_json:
        text.print_json(records)
        return
    rows = [[text.moment(r["at"]), r["job"], r["user"], r["purpose"]] for r in records]
    click.echo(
        text.table(["WHEN", "JOB", "WHO", "WHAT"], rows) if rows else "Nobody has connected."
    )
