"""A hub on PostgreSQL, with durable commits, under a simulated fleet. It takes about two minutes.

python -m benchmarks.scale [PART...]
"""

import asyncio
import itertools
import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from agent.protocol.frames import Kind
from benchmarks.simulation import Simulation, cpu_seconds, simulate
from tests.support.postgres import PostgresServer, running_postgres
from tests.support.simulated_hosts import Machine

PARTS = "latency", "throughput", "runs", "queue", "history"
HARDWARE: list[dict[str, Any]] = [{"h100": 8}, {"w7900": 2}, {"v5e": 8}, {}]
LABELS = "gpu", "self-hosted", "tpu-x4", "h100-x8", "amd"
SUBMITTERS = 32
LEGS_PER_COPY = 10
LONE_HOST = "lone"  # it alone serves the long queue, one job at a time


@dataclass(frozen=True)
class Size:
    hosts: int = 1000
    samples: int = 300
    seconds: float = 15
    legs: int = 256
    chain: int = 500
    jobs: int = 100_000  # queued, and past


def job(label: str, **keys: object) -> dict[str, object]:
    return {"runs-on": label, "steps": [{"run": "make test"}], **keys}


def matrix(legs: int, label: str = "gpu") -> dict[str, object]:
    return {"test": job(label, strategy={"matrix": {"leg": list(range(legs))}})}


def chain(length: int) -> dict[str, object]:
    return {f"j{n}": job("gpu", needs=[f"j{n - 1}"][:n]) for n in range(length)}


def show(measure: str, figure: str) -> None:
    click.echo(f"| {measure:<44} | {figure:<72} |")


def growth(small: float, large: float) -> str:
    return f"{small * 1000:.1f} ms, then {large * 1000:.1f} ms: {large / small:.2f}x"


async def median_seconds(call: Callable[[], Awaitable[object]], samples: int) -> float:
    times = []
    for _ in range(samples):
        began = time.perf_counter()
        await call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def check_succeeded(fleet: Simulation, run: int, jobs: int, follow: bool = False) -> None:
    log = await fleet.log(run, follow)
    lines = sorted(frame.data.decode() for frame in log if frame.kind == Kind.OUTPUT)
    assert lines == sorted(f"{run}.{n + 1} ran\n" for n in range(jobs)), lines
    assert json.loads(log[-1].data)["state"] == "succeeded", log[-1]


class Bench:
    """The parts that share the large fleet."""

    def __init__(self, fleet: Simulation, postgres: PostgresServer, size: Size) -> None:
        self._fleet = fleet
        self._size = size
        self._server = int((postgres.data / "postmaster.pid").read_text().split()[0])
        self._labels = itertools.cycle(LABELS)

    def _cpu(self) -> tuple[float, ...]:
        return cpu_seconds(self._fleet.hub.pid), cpu_seconds(self._server), time.process_time()

    @contextmanager
    def _cpu_per_job(self) -> Iterator[None]:
        before, claims = self._cpu(), len(self._fleet.claims)
        yield
        jobs = len(self._fleet.claims) - claims
        spent = (1000 * (b - a) / jobs for a, b in zip(before, self._cpu(), strict=True))
        show("  CPU per job", "hub {:.1f} ms, PostgreSQL {:.1f} ms, load {:.1f} ms".format(*spent))

    async def one_job(self) -> float:
        """From just before its submission until its host has it."""
        began = time.perf_counter()
        run = await self._fleet.submit({"test": job(next(self._labels))})
        await self._fleet.ended(f"{run}.1")
        return self._fleet.claimed_at[f"{run}.1"] - began

    async def latency(self) -> None:
        with self._cpu_per_job():
            times = [1000 * await self.one_job() for _ in range(self._size.samples)]
            cuts = statistics.quantiles(times, n=100, method="inclusive")
            figure = f"p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, most {max(times):.0f} ms"
            show(f"Submit to claim, {len(times)} jobs in turn", figure)

    async def throughput(self) -> None:
        async def submitter() -> int:
            count = 0
            while time.perf_counter() < began + self._size.seconds:
                await self.one_job()
                count += 1
            return count

        with self._cpu_per_job():
            began = time.perf_counter()
            count = sum(await asyncio.gather(*(submitter() for _ in range(SUBMITTERS))))
            took = time.perf_counter() - began
            show(f"One-job runs, to their end, for {took:.0f} s", f"{count / took:.0f} jobs/s")
        listed = await self._fleet.user.call("GET", f"/jobs?limit={count}")
        assert [each["state"] for each in listed] == ["succeeded"] * count

    async def runs(self) -> None:
        """Each is followed, as `agent run` does. Linear time is the same cost per job."""
        for shape, most in ((matrix, self._size.legs), (chain, self._size.chain)):
            for jobs in (most // 4, most):
                with self._cpu_per_job():
                    began = time.perf_counter()
                    run = await self._fleet.submit(shape(jobs))
                    await check_succeeded(self._fleet, run, jobs, follow=True)
                    took = time.perf_counter() - began
                    show(f"A {shape.__name__} of {jobs}", f"{took:.2f} s, {jobs / took:.0f} jobs/s")

    async def queue(self) -> None:
        fleet, most = self._fleet, self._size.jobs
        await self._drain("the queue is filling")
        claims, looks, queued = [], [], 0
        for length in (most // 10, most):
            run = await fleet.submit(matrix(LEGS_PER_COPY, LONE_HOST))
            await fleet.copy_run(run, (length - queued) // LEGS_PER_COPY - 1)
            times = [await self._claim() for _ in range(self._size.samples // 10)]
            claims.append(statistics.median(times))
            looks.append(await median_seconds(lambda: fleet.user.call("GET", "/fleet"), 5))
            queued = length
        view = await fleet.user.call("GET", "/fleet")
        assert len(view["jobs"]) + sum(view["not_shown"].values()) == most - 2 * len(times)
        show(f"A claim among {most // 10:,} and {most:,} queued", growth(*claims))
        show("  `status --fleet` meanwhile", growth(*looks))

    async def _claim(self) -> float:
        """From the opening of the host until it has the first job of the queue."""
        self._fleet.may_end.clear()
        began = time.perf_counter()
        await self._drain(None)
        claimed = await self._fleet.arrivals.get()
        await self._drain("one job is enough")
        self._fleet.may_end.set()
        await self._fleet.ended(claimed)
        return self._fleet.claimed_at[claimed] - began

    async def _drain(self, reason: str | None) -> None:
        await self._fleet.admin.call("POST", "/drain", json={"host": LONE_HOST, "reason": reason})


async def history(folder: Path, database: str | None, size: Size) -> None:
    """The calls behind the commands, which add the same start of Python to each."""
    async with simulate(folder, database, [Machine("host", h100=8)]) as fleet:
        run = await fleet.submit(matrix(50))
        await check_succeeded(fleet, run, 50, follow=True)
        calls: dict[str, Callable[[], Awaitable[object]]] = {
            "status": lambda: fleet.user.call("GET", "/status?host=host"),
            "jobs": lambda: fleet.user.call("GET", "/jobs?limit=50"),
            "logs": lambda: fleet.log(f"{run}.1"),
        }
        before = [await median_seconds(call, size.samples // 5) for call in calls.values()]
        await fleet.copy_run(run, size.jobs // 50 - 1)
        for (name, call), few in zip(calls.items(), before, strict=True):
            many = await median_seconds(call, size.samples // 5)
            where = "PostgreSQL" if database else "SQLite"
            show(f"`{name}`, 50 and {size.jobs:,} past, {where}", growth(few, many))


async def measure(parts: tuple[str, ...], size: Size, postgres: PostgresServer, at: Path) -> None:
    if on_fleet := [part for part in PARTS if part in parts and part != "history"]:
        hardware = itertools.cycle(HARDWARE)
        machines = [Machine(f"host-{n}", **next(hardware)) for n in range(size.hosts - 1)]
        machines.append(Machine(LONE_HOST, max_jobs=1, labels=[LONE_HOST]))
        began = time.perf_counter()
        async with simulate(at / "fleet", postgres.new_database(), machines) as fleet:
            bench = Bench(fleet, postgres, size)
            await asyncio.gather(*(bench.one_job() for _ in range(SUBMITTERS)))
            show(
                f"Start, join {size.hosts:,} hosts, warm up", f"{time.perf_counter() - began:.1f} s"
            )
            for part in on_fleet:
                await getattr(bench, part)()
            hosts = (await fleet.user.call("GET", "/fleet"))["hosts"]
            assert sum(view["host"]["state"] != "offline" for view in hosts) == size.hosts
    if "history" in parts:
        await history(at / "postgres", postgres.new_database(), size)
        await history(at / "sqlite", None, size)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--hosts", type=click.IntRange(min=5), default=Size.hosts, show_default=True)
@click.option("--seconds", type=float, default=Size.seconds, help="Of sustained load.")
def main(parts: tuple[str, ...], hosts: int, seconds: float) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    click.echo(f"{os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}.\n")
    show("Measure", "Figure")
    show("-" * 44, "-" * 72)
    with running_postgres() as postgres, tempfile.TemporaryDirectory(prefix="fleet-") as folder:
        size = Size(hosts=hosts, seconds=seconds)
        asyncio.run(measure(parts or PARTS, size, postgres, Path(folder)))


if __name__ == "__main__":
    main()
