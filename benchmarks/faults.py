"""Runs jobs on a real fleet while its daemons, hubs, database and links fail, then audits them.

The seed fixes the jobs and the sequence of faults. How they interleave is up to the machine.
"""

import json
import os
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import docker

from agent.cli.client import Client
from agent.git.facts import describe
from agent.protocol import frames
from agent.protocol.errors import UnreachableError
from benchmarks.audit import Evidence, Job, audit
from tests.support.cluster import new_cluster

HOST_TIMEOUT_SECONDS = 8
BACKLOG = 12  # unfinished jobs, so that submissions too go on through the faults
STALL_SECONDS = 180

# Each attempt names itself, and signs for its devices with every line that it prints.
SCRIPT = """
me=$(cat /proc/sys/kernel/random/uuid)
echo "$GITHUB_RUN_ID $me" >> /ledger/began
for i in $(seq LINES); do
    for node in /dev/dri/renderD*; do
        [ ! -e "$node" ] || echo "$me" >> "/ledger/device-$RUNNER_NAME-${node##*/}"
    done
    echo "$me $i"
    sleep 0.02
done
echo "$me" >> /ledger/ended
"""

# The server itself records each write that ends a job, or changes one that has ended.
TRIGGER = """
CREATE TABLE endings (run integer, state text);
CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO endings VALUES (NEW.run, NEW.state); RETURN NULL; END';
CREATE TRIGGER ending AFTER UPDATE ON jobs FOR EACH ROW
    WHEN (NEW.number > 0 AND (OLD.finished_at IS NOT NULL OR NEW.finished_at IS NOT NULL)
        AND (OLD.state, OLD.finished_at) IS DISTINCT FROM (NEW.state, NEW.finished_at))
    EXECUTE FUNCTION note_ending();
"""


class Fault(NamedTuple):
    name: str
    begin: Callable[[], object]
    end: Callable[[], object]


class Campaign:
    def __init__(self, cluster: Any, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self._cluster = cluster
        self._seed = seed
        self._ledger: Path = cluster.folder / "ledger"
        self._ledger.mkdir()
        self._done, self._round_ended = threading.Event(), threading.Event()
        grants = {"mounts": [str(self._ledger)]}
        cluster.configure_hubs(
            hub={"host_timeout_seconds": HOST_TIMEOUT_SECONDS},
            profiles={"audited": {"grants": grants, "allow": ["user:campaign"]}},
        )
        hosts = {"one": [0, 1], "two": [1, 0], "three": [0, 1]}
        cluster.start(hosts, host={"grants": grants, "max_jobs": 3})
        cluster.sql(TRIGGER)
        user = cluster.user("campaign", 0)
        self._hubs: list[Client] = [cluster.client(number, user) for number in (0, 1)]
        self._checkout = describe(user.project)._asdict()

    def run(self, count: int) -> Evidence:
        """Runs `count` jobs, or as many more as it takes to get through one round of faults."""
        with ThreadPoolExecutor() as pool:
            sabotage = pool.submit(self._sabotage)
            sabotage.add_done_callback(lambda _: self._round_ended.set())
            try:
                jobs = self._submit(count)
                self._wait_until(lambda: self._unfinished() == 0)
            finally:
                self._done.set()
                sabotage.result()
        self._wait_until(lambda: not self._leftovers())
        return self._evidence(jobs)

    def _submit(self, count: int) -> dict[int, Job]:
        """The accepted jobs, by run. One whose answer was lost may run too, and is not counted."""
        dice, accepted = random.Random(f"jobs {self._seed}"), dict[int, Job]()

        def offer(job: Job, request: dict[str, Any]) -> bool:
            if self._unfinished() < BACKLOG:
                accepted[int(self._call("POST", "/runs", request)["run"])] = job
                return True
            return False

        while len(accepted) < count or not self._round_ended.is_set():
            job = Job(lines=dice.randint(10, 120), reruns=dice.choice([0, 2, 2]))
            definition = {
                "runs-on": ["audited", dice.choice(["linux", "gpu", "gpu", "gpu-x2"])],
                "container": {
                    "image": "fleet-test/busybox",
                    "volumes": [f"{self._ledger}:/ledger"],
                },
                "steps": [{"run": SCRIPT.replace("LINES", str(job.lines))}],
            }
            files = {"job.yml": json.dumps({"on": "push", "jobs": {"job": definition}})}
            request = {"file": "job.yml", "files": files, "checkout": self._checkout}
            self._wait_until(partial(offer, job, request | {"reruns": job.reruns}))
        return accepted

    def _call(self, method: str, path: str, body: Any = None) -> Any:
        try:
            return self._hubs[0].call(method, path, body)
        except UnreachableError:
            self._hubs.reverse()
            raise

    def _unfinished(self) -> int:
        return len(self._call("GET", "/fleet")["jobs"])

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                if condition():
                    return
            time.sleep(0.2)
        raise click.ClickException(f"The fleet has stalled. See {self._cluster.folder}.")

    def _sabotage(self) -> None:
        """Every kind of fault comes once in each round, up to two at a time."""
        cluster, dice = self._cluster, random.Random(f"faults {self._seed}")

        def killing(name: str, machine: Any) -> Fault:
            return Fault(name, partial(machine.stop, kill=True), machine.start)

        def mend_after_deadline(host: Any) -> None:
            self._done.wait(HOST_TIMEOUT_SECONDS + 1)
            host.mend()

        while not self._done.is_set():
            hosts = dice.sample([*cluster.hosts.values()], 3)
            hubs = dice.sample(cluster.hubs, 2)
            faults = [  # in the order in which they must end
                Fault("database crashed", cluster.postgres.crash, cluster.postgres.start),
                Fault("hub's link cut", hubs[0].cut, hubs[0].mend),
                Fault("host's link cut", hosts[0].cut, hosts[0].mend),
                killing("hub killed", hubs[1]),
                killing("daemon killed", hosts[1]),
                Fault(
                    "host cut off for long", hosts[2].cut, partial(mend_after_deadline, hosts[2])
                ),
            ]
            to_come = dice.sample(faults, len(faults))
            while to_come and not self._done.wait(dice.uniform(1, 4)):
                batch = [to_come.pop() for _ in range(min(len(to_come), dice.randint(1, 2)))]
                for fault in batch:
                    self.faults[fault.name] += 1
                    fault.begin()
                self._done.wait(dice.uniform(0, 3))
                for fault in sorted(batch, key=faults.index):
                    fault.end()
            self._round_ended.set()

    def _leftovers(self) -> list[object]:
        with closing(docker.from_env(version="auto")) as engine:
            return [
                each for host in self._cluster.hosts.values() for each in host.leftovers(engine)
            ]

    def _evidence(self, jobs: dict[int, Job]) -> Evidence:
        def log(run: int) -> str:
            stream = b"".join(self._hubs[0].chunks("POST", f"/jobs/{run}/log", {}))
            output = (f.data for f in frames.decode(stream) if f.kind == frames.Kind.OUTPUT)
            return b"".join(output).decode()

        def lines(file: Path) -> list[str]:
            return file.read_text().splitlines()

        self._wait_until(lambda: self._unfinished() == 0)
        query = (
            "SELECT run, endings.state, cause FROM endings JOIN jobs USING (run) WHERE number > 0"
        )
        endings = [row.split("|") for row in self._cluster.sql(query)]
        return Evidence(
            jobs=jobs,
            endings=[(int(run), cause or state) for run, state, cause in endings],
            began=[(int(run), me) for run, me in map(str.split, lines(self._ledger / "began"))],
            ended=set(lines(self._ledger / "ended")),
            devices={file.name: lines(file) for file in self._ledger.glob("device-*")},
            logs={run: log(run) for run in jobs},
        )


@click.command()
@click.option("--jobs", type=click.IntRange(1), default=500, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
def main(jobs: int, seed: int) -> None:
    """Exits with 1 if the audit finds anything, and then keeps the fleet's logs."""
    if "TESTBED_GROUP" not in os.environ:
        raise click.UsageError("This needs the test bed. Run `make faults`.")
    folder, began = Path(tempfile.mkdtemp(prefix="fleet-faults-")), time.monotonic()
    with new_cluster(folder) as cluster:
        evidence = (campaign := Campaign(cluster, seed)).run(jobs)
    outcomes = Counter(outcome for run, outcome in evidence.endings if run in evidence.jobs)
    starts = Counter(run for run, _ in evidence.began if run in evidence.jobs)
    figures = {
        "seconds": round(time.monotonic() - began),
        **campaign.faults,
        "jobs accepted": len(evidence.jobs),
        **{f"jobs ended as {outcome}": count for outcome, count in outcomes.items()},
        "reruns": starts.total() - len(starts),
        "log lines checked": sum(log.count("\n") for log in evidence.logs.values()),
        "device signatures checked": sum(map(len, evidence.devices.values())),
        "violations": len(violations := audit(evidence)),
    }
    for name, figure in figures.items():
        click.echo(f"{name:<28}{figure:>8,}")
    if violations:
        raise click.ClickException("\n".join([*violations, f"The logs are in {folder}."]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
