"""Times a job's start, its cancel and a long log, against a real Gitea.

scripts/testbed python -m benchmarks.gitea
"""

import os
import random
import statistics
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import docker

from tests.support.fleet import Agent, until
from tests.support.gitea import running_gitea

WORKFLOW = """
on: {workflow_dispatch: {inputs: {script: {type: string}}}}
jobs:
  job:
    runs-on: cpu
    steps: [run: "echo started; ${{ inputs.script }}"]
"""


def dispatch(gitea: Any, script: str) -> tuple[Any, float]:
    """A new repository, and when its job was fetchable."""
    (repo := gitea.repository()).push(ci=WORKFLOW)
    time.sleep(1 + random.random())  # for Gitea to fall idle, and to miss the rhythm of our polls
    repo.dispatch("ci", script=script)
    return repo, time.time()


def start_and_cancel(gitea: Any, agent: Any, engine: Any) -> tuple[float, float]:
    repo, fetchable = dispatch(gitea, "trap '' INT TERM; sleep 600")
    time.sleep(1)  # to watch would take a core
    repo.wait_for_row("job", "^started$")
    (started,) = (at for at, text in repo.timed_log("job") if text == "started")
    time.sleep(random.random())
    repo.press("cancel")
    cancelled = time.time()
    until(lambda: not agent.containers(engine))
    return datetime.fromisoformat(started).timestamp() - fetchable, time.time() - cancelled


@click.command()
@click.option("--runs", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--lines", type=click.IntRange(min=1), default=200_000, show_default=True)
def main(runs: int, lines: int) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="fleet-bench-") as name,
        running_gitea() as gitea,
        closing(docker.from_env(version="auto")) as engine,
        closing(Agent(Path(name), gitea=gitea.settings(Path(name)), profiles={"cpu": {}})) as agent,
    ):
        agent.start()
        _, *rounds = (start_and_cancel(gitea, agent, engine) for _ in range(1 + runs))
        repo, fetchable = dispatch(gitea, f"yes {'x' * 75} | head -n {lines}")
        assert repo.conclusions() == {"job": "success"}
        flood = time.time() - fetchable
        assert repo.log("job").count("x" * 75) == lines
    click.echo(f"{os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}; median (least-most)")
    titles = "Fetchable to the first step's output", "Cancel to no container, signals ignored"
    for title, times in zip(titles, zip(*rounds, strict=True), strict=True):
        click.echo(f"{title}: {statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})")
    click.echo(f"Fetchable to green, with {lines:,} lines of log: {flood:.1f} s")


main()
