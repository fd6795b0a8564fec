"""Times a cache's save and restore beside plain `tar | zstd`, and reads the memory that they take.

scripts/testbed python -m benchmarks.storage --gigabytes 5
"""

import json
import os
import random
import re
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from benchmarks.contenders import AGENT, IMAGE

ROW = "| {:<14} | {:<7} | {:>11} | {:>12} | {:>6} | {:>15} | {:>15} |"


def write_large(folder: Path, gigabytes: float) -> None:
    """Like object files, these compress to about a half."""
    noise = random.Random(0)
    for number in range(round(gigabytes * 100)):
        pieces = (noise.randbytes(500) * 2 for _ in range(10_000))
        (folder / f"{number}.o").write_bytes(b"".join(pieces))


def write_small(folder: Path, files: int) -> None:
    noise = random.Random(0)
    for number in range(files):
        (inner := folder / str(number // 100)).mkdir(exist_ok=True)
        (inner / f"{number}.h").write_bytes(noise.randbytes(500) * 4)


class Bench:
    """One job, which waits before each of its steps until it is told to go on."""

    def __init__(self, folder: Path) -> None:
        self._state = folder / "state"
        self._project = folder / "project"
        self._project.mkdir()
        self._env = os.environ | {
            "FLEET_CONFIG": os.devnull,
            "FLEET_STATE_DIR": str(self._state),
            "FLEET_CONTAINERS__DEFAULT_IMAGE": IMAGE,
            "FLEET_CONTAINERS__NETWORK": "none",
        }

    def compare(self, name: str, fill: Callable[[Path], None], runs: int) -> None:
        pause = {"run": "mkfifo /__w/go; echo paused; cat /__w/go; rm /__w/go"}
        steps: list[object] = [pause]
        for run in range(runs):
            inputs = {"path": "data", "key": str(run)}
            for action in ("save", "restore"):
                steps += [{"uses": f"actions/cache/{action}@v4", "with": inputs}, pause]
        workflow = {"on": "push", "jobs": {"bench": {"runs-on": "self-hosted", "steps": steps}}}
        (self._project / "bench.yml").write_text(json.dumps(workflow))
        with subprocess.Popen(
            [AGENT, "run", "bench.yml"], cwd=self._project, env=self._env, stdout=subprocess.PIPE
        ) as self._agent:
            try:
                self._await_pause("")
                (self._work,) = self._state.glob("jobs/*/mounts/work")
                self._measure(name, fill, runs)
            except BaseException:
                self._agent.send_signal(signal.SIGINT)  # which cancels the job
                raise
            self._go()

    def _measure(self, name: str, fill: Callable[[Path], None], runs: int) -> None:
        workspace = self._work / "project/project"
        (workspace / "data").mkdir()
        fill(workspace / "data")
        idle = self._peak_memory()

        def plain(script: str) -> float:
            os.sync()
            start = time.perf_counter()
            subprocess.run(["bash", "-o", "pipefail", "-c", script], cwd=workspace, check=True)
            return time.perf_counter() - start

        def ours(proof: str) -> float:
            os.sync()
            start = time.perf_counter()
            self._go()
            self._await_pause(proof)
            return time.perf_counter() - start

        times: dict[str, list[tuple[float, float]]] = {"save": [], "restore": []}
        for run in range(runs):
            # Moved, not removed: ext4 is slow to make files just after many have been deleted.
            theirs = plain("tar -c data | zstd -qfT0 -o plain.zst")
            times["save"].append((ours("Saved the cache"), theirs))
            plain(f"mv data old-{run}; mkdir plain-{run}")
            theirs = plain(f"zstd -qdc plain.zst | tar -xC plain-{run}")
            times["restore"].append((ours("Restored the cache"), theirs))
        plain("diff -r data old-0")
        memory = [f"{a} -> {b} MB" for a, b in zip(idle, self._peak_memory(), strict=True)]
        for action, pairs in times.items():
            best, floor = map(min, zip(*pairs, strict=True))
            cells = f"{best:.2f} s", f"{floor:.2f} s", f"{best / floor:.2f}x"
            click.echo(ROW.format(name, action, *cells, *memory))

    def _go(self) -> None:
        (self._work / "go").write_text("")

    def _await_pause(self, proof: str) -> None:
        said = b"".join(iter(self._line, b"paused\n")).decode()
        if proof not in said:
            raise click.ClickException(f"The job did not say '{proof}':\n{said}")

    def _line(self) -> bytes:
        assert self._agent.stdout
        if not (line := self._agent.stdout.readline()):
            raise click.ClickException("The job ended early.")
        return line

    def _peak_memory(self) -> list[int]:
        """Of the worker and of the hub, which are who write to these files."""
        peaks = []
        for file in (self._work.parents[1] / "log", self._state / "hub.db"):
            links = (
                fd for fd in Path("/proc").glob("[0-9]*/fd/*") if os.path.realpath(fd) == str(file)
            )
            holders = {fd.parents[1] for fd in links if fd.lstat().st_mode & stat.S_IWUSR}
            sizes = (re.findall(r"VmHWM:\s*(\d+)", (p / "status").read_text()) for p in holders)
            peaks.append(max(int(size) for (size,) in sizes) // 1000)
        return peaks


@click.command()
@click.option("--gigabytes", default=1.0, show_default=True)
@click.option("--files", default=100_000, show_default=True)
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True)
def main(gigabytes: float, files: int, runs: int) -> None:
    """Time a cache of large files, and one of many small files."""
    if "TESTBED_GROUP" not in os.environ:
        raise click.UsageError("This needs the test bed's engine. Run it under scripts/testbed.")
    click.echo(f"{os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}. The best of {runs}.\n")
    headings = (
        "Cache",
        "Step",
        "Fleet Agent",
        "tar and zstd",
        "Ratio",
        "Worker's peak",
        "Hub's peak",
    )
    click.echo(ROW.format(*headings))
    click.echo(ROW.replace(":", ":-").format(*[""] * len(headings)))
    for name, fill in (
        (f"{gigabytes:g} GB", partial(write_large, gigabytes=gigabytes)),
        (f"{files:,} files", partial(write_small, files=files)),
    ):
        with tempfile.TemporaryDirectory(prefix="fleet-bench-") as folder:
            Bench(Path(folder)).compare(name, fill, runs)


main()
