"""Tells the server how a task's run goes, and the run when the server has ended the task."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import structlog
from sqlalchemy import select

from agent.forges.errors import ForgeError, retrying
from agent.forges.forge import Forge
from agent.forges.gitea import artifacts
from agent.forges.gitea.claims import Claim, Note, Turn, next_job
from agent.forges.gitea.client import NAME, Client
from agent.forges.gitea.log import MAX_PAUSE_SECONDS, LogSender
from agent.forges.gitea.messages import RESULTS, Result, Step, Update
from agent.hub import signals
from agent.hub.rows import Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs, waits
from agent.protocol.frames import Kind
from agent.protocol.states import JobState
from agent.protocol.waiting import first_of, wait

log = structlog.get_logger()

# A cancel comes only in the answer to an update, so this is also how late it can be.
BEAT_SECONDS = 0.75
GATHER_SECONDS = 0.05
LOOK_SECONDS = 5  # in case a signal from another hub is lost

_JOBS = (
    select(*jobs.c["id", "name", "listed", "state", "reason", "log_size"])
    .add_columns(waits.c.reason.label("wait"))
    .select_from(jobs.outerjoin(waits, waits.c.demand == jobs.c.demand))
    .order_by(jobs.c.number)
)


def _ending(name: str, job: Record) -> str:
    return f"{name} {job.state}" + (f": {job.reason}" if job.reason else "")


class Report:
    """It can be cut short anywhere, and another made from the stored claim."""

    def __init__(
        self, forge: Forge, client: Client, claim: Claim, store: Callable[[Transaction], None]
    ) -> None:
        self._forge = forge
        self._db = forge.hub.db
        self._client = client
        self._claim = claim
        self._store = store
        self._log = LogSender(forge.hub, client, claim, self._show)
        self._steps: list[Step] = []
        self._steps_known = asyncio.Event()  # to send older ones would undo steps there
        self._steps_changed = asyncio.Event()
        self._is_over_there = False

    async def run(self) -> None:
        await first_of(self._relay(), self._beat())
        result = Result.FAILURE
        if self._claim.run:
            result = RESULTS[JobState((await self._db.read(find_job, self._job)).state)]
        with suppress(ForgeError):
            await self._update(self._log.transcript.steps(result), result)
        log.info("gitea_task_ended", task=self._claim.task.id, run=self._claim.run, result=result)

    @property
    def _job(self) -> Target:
        assert self._claim.run
        return Target(self._claim.run, 1)

    async def _relay(self) -> None:
        await self._log.resume({job.id: job.log_size for job in await self._db.read(self._jobs)})
        self._show(self._log.transcript.steps())
        if not self._claim.is_closed:
            await self._follow()
            await self._close()

    def _jobs(self, tx: Transaction) -> Sequence[Record]:
        return tx.execute(_JOBS.where(jobs.c.run == self._claim.run)).all()

    async def _follow(self) -> None:
        """Until the run has ended, and the server has all of its logs."""
        with self._db.signals.watch(signals.of_run(self._job.run), signals.WAITS) as changed:
            while True:
                changed.clear()
                whole, *parts = await self._db.read(self._jobs)
                current = next((job for job in parts if job.id == self._shown()), None)
                unsent = [job for job in parts if job.log_size > self._log.offsets[job.id]]
                if job := next_job(unsent, current):
                    await self._copy(job)
                elif JobState(whole.state).is_final and not unsent:
                    return
                elif not (current and current.state == JobState.RUNNING):
                    await self._explain_waits(parts)
                if not job:
                    await wait(changed, LOOK_SECONDS)

    def _shown(self) -> str | None:
        match self._claim.journal:
            case [*_, Turn(job=job)]:
                return job
        return None

    async def _copy(self, job: Record) -> None:
        if job.id != self._shown():
            heading = Note(text=f"Fleet Agent runs this as job {job.id}.")
            if job.id != self._job.id:
                heading = Note(kind=Kind.GROUP, text=f"{job.name} (job {job.id})")
            await self._add(heading, Turn(job=job.id))
        await self._log.copy(job.id, job.log_size)

    async def _explain_waits(self, parts: Sequence[Record]) -> None:
        for job in parts:
            if job.wait and job.id not in self._claim.said_to_wait:
                self._claim.said_to_wait.append(job.id)
                await self._add(Note(text=f"{job.name} is queued: {job.wait}"))

    async def _close(self) -> None:
        """The task's token dies with its result, and the result releases the jobs that need it."""
        job = await self._db.read(find_job, self._job)
        problems = []
        if not self._is_over_there:
            problems += await artifacts.publish(self._forge.hub, self._client, self._claim)
            problems += await self._send_outputs(job.node["outputs"])
        _, _, *called = await self._db.read(self._jobs)
        lines = [_ending(f"{part.name} (job {part.id})", part) for part in called if part.listed]
        lines.append(_ending(f"Job {job.id}", job))
        warnings = [Note(kind=Kind.WARNING, text=problem) for problem in problems]
        await self._add(*warnings, Note(text="\n".join(lines), is_last=True))

    async def _send_outputs(self, given: Mapping[str, str]) -> list[str]:
        """Even empty ones: of a matrix, the server passes on only the last leg's names."""
        if not (outputs := dict.fromkeys(self._claim.outputs, "") | dict(given)):
            return []
        try:
            kept = (await self._update(self._steps, outputs=outputs)).sent_outputs
        except ForgeError as error:
            return [f"Gitea has none of the job's outputs. {error}"]
        limits = "A name may have 255 bytes, and a value 1 MiB."
        return [f"Gitea dropped the output '{n}'. {limits}" for n in outputs if n not in kept]

    async def _add(self, *entries: Turn | Note) -> None:
        match self._claim.journal:
            case [*_, Turn() as last]:
                last.stop = self._log.offsets[last.job]
        self._claim.journal += entries
        await self._db.write(self._store)
        for entry in entries:
            if isinstance(entry, Note):
                await self._log.say(entry)

    def _show(self, steps: list[Step]) -> None:
        if steps != self._steps:
            self._steps = steps
            self._steps_changed.set()
        self._steps_known.set()

    async def _beat(self) -> None:
        """Keeps the task alive, halted or not, until the server has a result that is not ours."""
        await self._steps_known.wait()
        reason = None
        while not reason:
            await asyncio.sleep(GATHER_SECONDS)
            self._steps_changed.clear()
            try:
                result = (await self._update(self._steps)).result
            except ForgeError as error:
                reason = f"Gitea no longer takes reports of it. {error}"
            else:
                if result == Result.CANCELLED:
                    reason = "cancelled in Gitea"
                elif result:
                    reason = "Gitea has ended it; see ENDLESS_TASK_TIMEOUT and ZOMBIE_TASK_TIMEOUT"
                else:
                    await wait(self._steps_changed, BEAT_SECONDS)
        self._is_over_there = True
        if self._claim.run:
            await self._db.write(self._stop, reason)
        await asyncio.Future()

    def _stop(self, tx: Transaction, reason: str) -> None:
        """Twice, which spares no `if: always()`: the server has moved on, and the token is dead."""
        for _ in range(2):
            self._forge.cancel(tx, Target(self._job.run), reason)

    async def _update(
        self, steps: Sequence[Step], result: Result | None = None, outputs: Mapping[str, str] = {}
    ) -> Update:
        claim = self._claim
        call = partial(self._client.update, claim.runner, claim.task.id, steps, result, outputs)
        return await retrying(NAME, call, max_pause=MAX_PAUSE_SECONDS)
