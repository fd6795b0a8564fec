"""A real `agent hub` on loopback, with simulated hosts and a user who all hold real tokens."""

import asyncio
import json
import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from sqlalchemy import Table, Text, cast, func, insert, literal, select, text, true

from agent.hub.store.database import Database, Transaction
from agent.hub.store.postgres import Postgres
from agent.hub.store.schema import jobs, log_chunks, runs
from agent.hub.store.sqlite import Sqlite
from agent.protocol import frames, places
from agent.protocol.errors import UnreachableError
from agent.protocol.messages import Assignment
from agent.uplink import Uplink
from benchmarks.contenders import AGENT
from tests.support.simulated_hosts import Machine, SimulatedHost

START_SECONDS = 60
JOB_SECONDS = 120


class Simulation:
    def __init__(self, folder: Path, database: str | None, stack: AsyncExitStack) -> None:
        self.claims = Counter[str]()
        self.claimed_at: dict[str, float] = {}
        self.may_end = asyncio.Event()  # jobs wait for this
        self.may_end.set()
        self.arrivals = asyncio.Queue[str]()
        self._folder = folder
        self._database = database
        self._stack = stack
        self._ended = defaultdict[str, asyncio.Event](asyncio.Event)
        self._hosts: list[asyncio.Task[None]] = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._address = f"127.0.0.1:{listener.getsockname()[1]}"

    async def start(self) -> None:
        state, config = self._folder / "state", self._folder / "config.toml"
        database = f'database = "{self._database}"' if self._database else ""
        config.write_text(f'state_dir = "{state}"\n[hub]\nlisten = "{self._address}"\n{database}')
        with (log := self._folder / "hub.log").open("w") as output:
            self.hub = await asyncio.create_subprocess_exec(
                AGENT, "hub", "--config", config, stderr=output
            )
        self._stack.push_async_callback(self._stop_hub)
        local = aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(state / places.SOCKET)))
        self.admin = Uplink(await self._stack.enter_async_context(local), "http://hub")
        async with asyncio.timeout(START_SECONDS):
            while '"listening"' not in log.read_text():
                if self.hub.returncode is not None:
                    raise UnreachableError(f"The hub did not start:\n{log.read_text()}")
                await asyncio.sleep(0.05)
        self.user = await self._connect("ann", "user")

    async def _stop_hub(self) -> None:
        with suppress(ProcessLookupError):
            self.hub.terminate()
        await self.hub.wait()

    async def _connect(self, name: str, role: str) -> Uplink:
        made = await self.admin.call("POST", "/tokens", json={"name": name, "role": role})
        session = aiohttp.ClientSession(headers={"Authorization": f"Bearer {made['token']}"})
        return Uplink(await self._stack.enter_async_context(session), f"http://{self._address}")

    async def add_hosts(self, machines: Sequence[Machine], tasks: asyncio.TaskGroup) -> None:
        async def add(machine: Machine) -> None:
            hub = await self._connect(machine.name, "host")
            host = SimulatedHost(machine, hub, self._work, lambda a: self._ended[a.job].set())
            await host.register()
            self._hosts.append(tasks.create_task(host.run()))

        await asyncio.gather(*map(add, machines))

    def stop_hosts(self) -> None:
        for host in self._hosts:
            host.cancel()

    async def _work(self, assignment: Assignment) -> None:
        self.claimed_at[assignment.job] = time.perf_counter()
        self.claims[assignment.job] += 1
        if not self.may_end.is_set():
            self.arrivals.put_nowait(assignment.job)
            await self.may_end.wait()

    async def submit(self, workflow_jobs: dict[str, Any]) -> int:
        """The run. Its jobs are numbered from 1."""
        source = json.dumps({"on": "push", "jobs": workflow_jobs})
        request = {"file": "ci.yml", "files": {"ci.yml": source}, "checkout": {}}
        return int((await self.user.call("POST", "/runs", json=request))["run"])

    async def ended(self, job: str) -> None:
        await asyncio.wait_for(self._ended[job].wait(), JOB_SECONDS)

    async def log(self, target: object, follow: bool = False) -> list[frames.Frame]:
        """As `agent logs` reads it."""
        async with self.user.request("POST", f"/jobs/{target}/log", json={"follow": follow}) as got:
            return list(frames.decode(await got.read()))

    async def copy_run(self, run: int, copies: int) -> None:
        """Straight into the database, since to submit so many would take minutes."""
        file = self._folder / "state" / places.DATABASE
        db: Database = Postgres(self._database) if self._database else Sqlite(file)
        try:
            for done in range(0, copies, 1000):
                await db.write(_copy_run, run, min(1000, copies - done))
            if self._database:  # as autovacuum would have, in the time that they took to come
                await db.write(lambda tx: tx.execute(text("ANALYZE")))
        finally:
            await db.close()


@asynccontextmanager
async def simulate(
    folder: Path, database: str | None, machines: Sequence[Machine]
) -> AsyncIterator[Simulation]:
    """Without a `database`, on SQLite. A host that is given what it cannot take ends it all."""
    folder.mkdir()
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        await (simulation := Simulation(folder, database, stack)).start()
        await simulation.add_hosts(machines, tasks)
        yield simulation
        simulation.stop_hosts()
    if twice := [job for job, count in simulation.claims.items() if count > 1]:
        raise AssertionError(f"These jobs were claimed twice: {twice}")


def _copy_run(tx: Transaction, run: int, copies: int) -> None:
    def copy(table: Table, source: Any, *where: Any, **changed: Any) -> None:
        kept = (column for column in table.c if column is not runs.c.id)
        columns = {column.name: changed.get(column.name, column) for column in kept}
        query = select(*columns.values()).select_from(source).where(*where)
        tx.execute(insert(table).from_select(list(columns), query))

    last = tx.execute(select(func.max(runs.c.id))).scalar()
    times = select(literal(1).label("n")).cte(recursive=True)
    times = times.union_all(select(times.c.n + 1).where(times.c.n < copies))
    copy(runs, runs.join(times, true()), runs.c.id == run)
    new = jobs.c.run == run, runs.c.id > last
    id = cast(runs.c.id, Text) + "." + cast(jobs.c.number, Text)
    copy(jobs, jobs.join(runs, true()), *new, id=id, run=runs.c.id)
    copy(log_chunks, log_chunks.join(jobs).join(runs, true()), *new, job=id)


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, living or not."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    own = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu_seconds(int(child)) for child in children)
