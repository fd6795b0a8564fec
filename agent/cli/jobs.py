"""`agent jobs`, `agent logs` and `agent cancel`."""

import sys
import time
from collections.abc import Iterable
from urllib.parse import quote, urlencode

import click

from agent.cli import text
from agent.cli.client import find_hub
from agent.cli.follow import Printer, follow
from agent.cli.options import config_option, json_option
from agent.cli.standalone import hub_or_archive
from agent.cli.text import Json


def job_id(_: click.Context, __: click.Parameter, value: str) -> str:
    if not value:  # as a failed `JOB=$(agent exec --detach ...)` leaves it
        raise click.BadParameter("it is empty. A run is like 7 and a job like 7.1.")
    return quote(value, safe="", errors="replace")


def verdict(outcome: Json) -> str:
    """How a job or a run stands, and why."""
    state, reason = outcome["state"], text.printable(outcome["reason"] or "")
    if reason.startswith(f"{state} by "):
        return text.state(state) + reason.removeprefix(state) + "."
    return text.state(state) + (f": {reason}" if reason else ".")


def ending(job: Json) -> str:
    return f"Job {job['id']} {verdict(job)}"


def job_row(job: Json, hosts: bool) -> list[object]:
    since, reason, now = job["started_at"] or job.get("queued_at"), job["reason"], time.time()
    took = since and text.duration((job.get("finished_at") or now) - since)
    if job["halted_until"]:
        reason += f" ({text.duration(job['halted_until'] - now)} left)"
    name = job["name"]
    if job.get("submitter", "").startswith("forge:"):
        name = f"{job['repository']}: {job['workflow']} / {name}"
    return [job["id"], name, job["state"], *[job["host"]] * hosts, took, reason]


def jobs_table(jobs: Iterable[Json], *, hosts: bool = False) -> str:
    headings = ["JOB", "NAME", "STATE", *["HOST"] * hosts, "TIME", "REASON"]
    return text.table(headings, (job_row(job, hosts) for job in jobs))


@click.command()
@click.option("--run", metavar="RUN", help="Only the jobs of this run.")
@click.option("-n", "--limit", type=click.IntRange(1), help="How many [default: 50; JSON: 1000].")
@json_option
@config_option
def jobs(run: str | None, limit: int | None, as_json: bool) -> None:
    """List the latest jobs, finished ones included.

    \b
    Example:
      agent jobs --run 7
    """
    query = {"limit": limit or (1000 if as_json or run else 50), "run": run or ""}
    with hub_or_archive() as client:
        listed = client.call("GET", f"/jobs?{urlencode(query)}")
    if as_json:
        text.print_json(listed)
    elif listed:
        click.echo(jobs_table(listed, hosts=len({job["host"] for job in listed} - {None}) > 1))
    else:
        click.echo("No jobs yet. Try `agent exec -- echo hello`.")


@click.command()
@click.argument("job", callback=job_id)
@click.option("-f", "--follow", "wait", is_flag=True, help="Go on until it ends.")
@config_option
def logs(job: str, wait: bool) -> None:
    """Print the log of a job, or of all the jobs of a run.

    \b
    Example:
      agent logs -f 7.1
    """
    with hub_or_archive() as client:
        outcome = follow(client, job, Printer(sys.stdout.buffer), wait=wait)
    for listed in outcome["jobs"]:
        if listed["finished_at"] and not listed["log_size"]:  # it never reached a host
            click.echo(ending(listed), err=True)


@click.command()
@click.argument("job", callback=job_id)
@config_option
def cancel(job: str) -> None:
    """Stop a job, or a whole run.

    Steps and jobs with `if: always()` still run. Cancel again to stop those too.

    \b
    Example:
      agent cancel 7.1
    """
    state = find_hub().call("POST", f"/jobs/{job}/cancel")["state"]
    click.echo(f"{job} is {'being cancelled' if state in ('running', 'halted') else state}.")
