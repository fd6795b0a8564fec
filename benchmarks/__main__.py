"""Runs each contender in turn, so that a machine's drift falls on both alike."""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import click

from benchmarks.contenders import Arena
from benchmarks.workloads import WORKLOADS

ROW = "| {:<12} | {:>26} | {:<12} | {:>26} | {:>12} |"


def summary(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f}-{max(seconds):.3f})"


def describe_machine() -> str:
    act = subprocess.getoutput("ACT_DISABLE_VERSION_CHECK=1 act --version")
    engine = subprocess.getoutput("docker version --format {{.Server.Version}}")
    return f"{os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}, Docker {engine}, {act}"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--network", type=click.Choice(["none", "bridge"]), default="none", show_default=True)
def main(names: tuple[str, ...], runs: int, network: str) -> None:
    """Time the named workloads, or all of them."""
    if "TESTBED_GROUP" not in os.environ:
        raise click.UsageError("act dials out unless it is in the test bed. Run `make bench`.")
    click.echo(f"{describe_machine()}, network {network}.")
    click.echo(f"Seconds: median (least-most) of {runs} runs, after one that is not counted.\n")
    click.echo(ROW.format("Workload", "Fleet Agent", "Peer", "Peer's time", "Peer / ours"))
    click.echo(ROW.replace(":", ":-").format(*[""] * 5))
    for name in names or WORKLOADS:
        with (
            tempfile.TemporaryDirectory(prefix="fleet-bench-") as folder,
            (arena := Arena(Path(folder), network)).contest(WORKLOADS[name]) as (agent, peer),
        ):
            rounds = [(arena.time(agent), arena.time(peer)) for _ in range(1 + runs)]
        ours, theirs = map(list, zip(*rounds[1:], strict=True))
        ratio = statistics.median(theirs) / statistics.median(ours)
        click.echo(ROW.format(name, summary(ours), peer.name, summary(theirs), f"{ratio:.2f}x"))


main()
