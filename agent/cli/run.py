"""`agent run` and `agent exec`."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from agent.cli import argv, summary, text
from agent.cli.follow import CommandPrinter, Printer, at_terminal, follow
from agent.cli.jobs import ending
from agent.cli.options import config_option, json_option
from agent.cli.standalone import hub_or_standalone
from agent.cli.submit import Submission, current_checkout, read_payload, workflow_files

F = TypeVar("F", bound=Callable[..., Any])
Pairs = Sequence[tuple[str, str]]


def _pairs(_: click.Context, option: click.Parameter, values: Sequence[str]) -> Pairs:
    pairs = []
    for given in values:
        name, equals, value = given.partition("=")
        if not equals and option.name == "secrets":
            if name not in os.environ:
                raise click.BadParameter("a name with no value must be set in the environment.")
            value = os.environ[name]
        elif not equals or not name:
            raise click.BadParameter("write it as NAME=VALUE.")
        pairs.append((name, value))
    return pairs


def _pairs_option(flag: str, name: str, help: str, metavar: str = "K=V") -> Callable[[F], F]:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=_pairs, help=help)


halt_option = click.option(
    "--halt",
    multiple=True,
    type=click.Choice(["start", "failure"]),
    help="Wait for `agent attach` before the first step, or after a step fails.",
)
priority_option = click.option(
    "--priority",
    type=click.IntRange(-100, 100),
    default=0,
    help="Each point counts as a minute of having waited.",
)
reruns_option = click.option(
    "--reruns",
    type=click.IntRange(0, 10),
    default=0,
    help="How often a job that had begun may start over after its host or device fails.",
)
detach_option = click.option("--detach", is_flag=True, help="Print the id and leave it running.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("-j", "--job", "jobs", multiple=True, help="Run this job and what it needs.")
@click.option("--event", metavar="NAME", help="The event [default: one that the workflow accepts].")
@click.option("--payload", type=click.Path(path_type=Path), help="The event's JSON payload.")
@_pairs_option("--input", "inputs", "An input of the workflow.")
@_pairs_option("--secret", "secrets", "A secret; K alone reads the variable K.", "K[=V]")
@_pairs_option("--var", "variables", "An entry of `vars`.")
@_pairs_option("--matrix", "matrix", "Only the legs of a matrix where K is V.")
@halt_option
@priority_option
@reruns_option
@click.option("--debug", is_flag=True, help="Set RUNNER_DEBUG, and show `::debug::` lines.")
@click.option("--dry-run", is_flag=True, help="Show the jobs, their devices and their images.")
@detach_option
@json_option
@config_option
def run(
    file: Path,
    jobs: Sequence[str],
    event: str | None,
    payload: Path | None,
    inputs: Pairs,
    secrets: Pairs,
    variables: Pairs,
    matrix: Pairs,
    halt: Sequence[str],
    priority: int,
    reruns: int,
    debug: bool,
    dry_run: bool,
    detach: bool,
    as_json: bool,
) -> None:
    """Run a workflow on the current working tree, uncommitted changes included.

    With no daemon to connect to, it starts one for this run. With --json, the logs go to standard
    error and the result to standard output.

    \b
    Example:
      agent run .github/workflows/gpu.yml -j test --input suite=fast --secret HF_TOKEN
    """
    argv.hide(secrets)
    checkout = current_checkout()
    request = {
        **workflow_files(file, Path(checkout.root)),
        "jobs": jobs,
        "event": event,
        "payload": payload and read_payload(payload),
        "inputs": dict(inputs),
        "secrets": dict(secrets),
        "vars": dict(variables),
        "matrix": {key: [v for k, v in matrix if k == key] for key, _ in matrix},
        "halt": halt,
        "priority": priority,
        "reruns": reruns,
        "debug": debug,
        "dry_run": dry_run,
    }
    with hub_or_standalone(runs_jobs=not dry_run) as client, Submission(client) as submission:
        accepted = submission.send(request, checkout)
        for warning in accepted["warnings"]:
            click.echo(text.printable(f"warning: {warning}"), err=True)
        if dry_run and as_json:
            text.print_json(accepted)
            return
        if dry_run:
            click.echo(summary.preview(accepted))
            return
        if detach:
            click.echo(accepted["run"])
            return
        click.echo(summary.heading(accepted), err=as_json)
        out = sys.stderr if as_json else sys.stdout
        outcome = follow(client, accepted["run"], Printer(out.buffer), shells=at_terminal())
        if as_json:
            text.print_json({"run": accepted["run"]} | outcome)
        else:
            click.echo(summary.results(accepted["run"], outcome))
    sys.exit(outcome["state"] not in ("succeeded", "skipped"))


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--runs-on", "labels", metavar="LABEL", multiple=True, help="A label to be met.")
@click.option("--image", metavar="IMAGE", help="[default: the profile's, or the host's]")
@halt_option
@priority_option
@reruns_option
@detach_option
@config_option
def execute(
    command: Sequence[str],
    labels: Sequence[str],
    image: str | None,
    halt: Sequence[str],
    priority: int,
    reruns: int,
    detach: bool,
) -> None:
    """Run one command as a job, and exit with its status.

    It starts in an empty folder, with no input. Both of its streams go to standard output.

    \b
    Example:
      agent exec --runs-on gpu --image rocm/dev-ubuntu-24.04 -- rocminfo
    """
    split = [label.strip() for given in labels for label in given.split(",")]
    task = {"argv": command, "labels": split, "image": image}
    request = {"command": task, "halt": halt, "priority": priority, "reruns": reruns}
    checkout = current_checkout()
    with hub_or_standalone() as client, Submission(client) as submission:
        job = submission.send(request, checkout)["jobs"][0]
        if detach:
            click.echo(job)
            return
        printer = CommandPrinter(sys.stdout.buffer)
        (ended,) = follow(client, job, printer, shells=at_terminal())["jobs"]
    if ended["state"] != "succeeded":
        if not ended["log_size"]:
            click.echo(ending(ended), err=True)
        sys.exit((ended["result"] or {}).get("exit_status") or 1)
