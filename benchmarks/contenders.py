"""Sets the programs up alike, in one scratch folder, and times them."""

import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import click
import tenacity
import yaml

from benchmarks.workloads import ANSWER, Job, Proof, Query

AGENT = str(Path(sys.executable).with_name("agent"))
IMAGE = "fleet-test/debian"
READY = "http://127.0.0.1:9464/readyz"
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    proof: Proof


class Arena:
    def __init__(self, folder: Path, network: str) -> None:
        self._folder = folder
        self._network = network
        self._project = folder / "project"
        self._environment = {
            **os.environ,
            "HOME": str(folder),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "FLEET_CONFIG": os.devnull,
            "FLEET_STATE_DIR": str(folder / "state"),
            "FLEET_HOST__NAME": "bench-host",
            "FLEET_CONTAINERS__DEFAULT_IMAGE": IMAGE,
            "FLEET_CONTAINERS__NETWORK": network,
        }
        self._project.mkdir()
        self._output("git", "init", "--quiet", "--initial-branch=main")
        author = ("-c", "user.name=bench", "-c", "user.email=bench@localhost")
        self._output("git", *author, "commit", "--allow-empty", "--message", "Start")

    @contextmanager
    def contest(self, workload: Job | Query) -> Iterator[tuple[Contender, Contender]]:
        """Ours and its peer. Each contest has a daemon of its own, or none."""
        if isinstance(workload, Query):
            with self._daemon():
                yield self._clients(workload)
        elif workload.daemon:
            with self._daemon():
                yield self._runners(workload)
        else:
            yield self._runners(workload)

    def time(self, contender: Contender) -> float:
        """Seconds from the start of the process to its end, once its output proves the work."""
        log = self._folder / "output"
        with log.open("wb") as file:
            start = time.perf_counter()
            # Not wait(timeout), which polls and would add up to 50 ms.
            status = self._start(["timeout", str(TIMEOUT_SECONDS), *contender.command], file).wait()
            seconds = time.perf_counter() - start
        output = log.read_text(errors="replace")
        faults = [f"exited with {status}"] if status else []
        for pattern, expected in contender.proof.items():
            if (found := len(re.findall(pattern, output))) != expected:
                faults.append(f"printed '{pattern}' {found} times, not {expected}")
        if faults:
            raise click.ClickException(f"{contender.name} {faults[0]}:\n{output[-2000:]}")
        return seconds

    def _runners(self, job: Job) -> tuple[Contender, Contender]:
        (self._project / "bench.yml").write_text(yaml.safe_dump(job.workflow(), sort_keys=False))
        secrets = [f"--secret={name}={value}" for name, value in job.secrets.items()]
        act = [
            *("act", "--workflows=bench.yml", f"--platform=self-hosted={IMAGE}", "--pull=false"),
            *(f"--network={self._network}", "--no-cache-server", "--container-daemon-socket=-"),
        ]
        return (
            Contender("agent", [AGENT, "run", "bench.yml", *secrets], job.proof),
            Contender("act", [*act, *secrets], job.proof),
        )

    def _clients(self, query: Query) -> tuple[Contender, Contender]:
        job = self._output(AGENT, "exec", "--detach", "--", "sh", "-c", ANSWER).strip()
        self._output(AGENT, "logs", "--follow", job)
        proof = {pattern.replace("{job}", job): count for pattern, count in query.proof.items()}
        return (
            Contender("agent", [AGENT, *query.arguments.format(job=job).split()], proof),
            Contender("import click", [sys.executable, "-c", "import click"], {}),
        )

    @contextmanager
    def _daemon(self) -> Iterator[None]:
        log = self._folder / "daemon.log"
        with log.open("wb") as file, self._start([AGENT, "serve"], file) as daemon:
            try:
                self._wait_until_ready()
                yield
            except (OSError, subprocess.SubprocessError) as error:
                raise click.ClickException(f"{error}\n{log.read_text()[-2000:]}") from error
            finally:
                daemon.terminate()

    @staticmethod
    @tenacity.retry(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.1), reraise=True)
    def _wait_until_ready() -> None:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(READY, timeout=5).close()

    def _start(self, command: list[str], output: BinaryIO) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            cwd=self._project,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def _output(self, *command: str) -> str:
        return subprocess.check_output(
            command, cwd=self._project, env=self._environment, text=True, timeout=TIMEOUT_SECONDS
        )
