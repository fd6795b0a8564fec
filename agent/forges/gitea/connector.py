"""Takes tasks while the fleet has room, and sees each one through.

A fetch is a claim that cannot be given back. So there is one at a time, only for a profile that has
room, and no other until its job is in our queue, where the next count of room sees it. The task is
stored before anything else is done with it.
"""

import asyncio
import uuid
from collections import defaultdict
from functools import partial

import structlog

from agent.forges.errors import ERRORS, ForgeError, retrying
from agent.forges.forge import Forge, served
from agent.forges.gitea import tasks
from agent.forges.gitea.claims import Claim, Note
from agent.forges.gitea.client import NAME, Client, UnregisteredError, connect
from agent.forges.gitea.log import MAX_PAUSE_SECONDS, RowsLostError
from agent.forges.gitea.messages import Runner
from agent.forges.gitea.report import Report
from agent.forges.gitea.runners import MEND_SECONDS, Runners
from agent.hub.hub import Hub
from agent.hub.intake import Closure
from agent.hub.store.database import Transaction
from agent.protocol.errors import UnreachableError, UsageError
from agent.protocol.frames import Kind
from agent.workflow.model import Job

log = structlog.get_logger()

PARTING_SECONDS = 5
# Gitea shows a job as cancelled at once, and starts the one that replaces it.
GRACE_SECONDS = 0.5


async def serve(hub: Hub) -> None:
    forge = Forge(NAME, hub)

    async def run() -> None:
        async with connect(hub.settings.gitea) as client, asyncio.TaskGroup() as reports:
            await Connector(forge, client, reports).run()

    await forge.lead(run)


class Connector:
    def __init__(self, forge: Forge, client: Client, reports: asyncio.TaskGroup) -> None:
        self._forge = forge
        self._hub = forge.hub
        self._client = client
        self._reports = reports
        self._runners = Runners(forge, client)
        self._prefix = f"{client.url} task "
        self._reported: set[int] = set()
        self._unstored: Claim | None = None
        self._may_have_missed = True  # a stored claim that has no report
        self._last_task: dict[str, int] = defaultdict(int)  # by profile
        self._request_keys: dict[str, str] = defaultdict(lambda: str(uuid.uuid4()))

    async def run(self) -> None:
        while True:
            pause = self._hub.settings.gitea.poll_seconds
            try:
                if await retrying(NAME, self._round, max_pause=MAX_PAUSE_SECONDS):
                    continue
            except UnreachableError as error:
                log.warning("gitea_delayed", error=str(error))
                pause = MAX_PAUSE_SECONDS
            except ForgeError as error:
                log.error("gitea_refused", error=str(error))
                pause = MEND_SECONDS
            await asyncio.sleep(pause)

    async def _round(self) -> bool:
        """Asks once for each profile that has room. Returns whether there was a task."""
        if self._may_have_missed:
            await self._resume()
        # Profiles that share devices take turns, or one with a backlog would keep them for ever.
        profiles = sorted(served(NAME, self._hub.planner.profiles), key=self._last_task.__getitem__)
        room, found = await self._forge.room(profiles, most=1), False
        for profile in profiles:
            runner = await self._runners.get(profile)
            if runner and room[profile] and (claim := await self._claim_whole(profile, runner)):
                self._last_task[profile] = claim.task.id
                await self._begin(claim)
                self._may_have_missed = False
                room, found = await self._forge.room(profiles, most=1), True
        return found

    async def _resume(self) -> None:
        await self._store_fetched()
        for claim in (
            await self._hub.db.read(self._forge.state.under, self._prefix, Claim)
        ).values():
            if claim.task.id not in self._reported:
                await self._begin(claim)
        self._may_have_missed = False

    async def _claim_whole(self, profile: str, runner: Runner) -> Claim | None:
        """A hub that is stopping still waits for the answer, or the task would be nobody's."""
        claiming = asyncio.create_task(self._claim(profile, runner))
        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            await asyncio.wait([claiming], timeout=PARTING_SECONDS)
            claiming.cancel()
            raise

    async def _claim(self, profile: str, runner: Runner) -> Claim | None:
        try:
            task = await self._client.fetch(runner, self._request_keys[profile])
        except UnregisteredError:
            self._runners.doubt(profile)
            return None
        del self._request_keys[profile]
        if task is None:
            return None
        self._unstored = claim = Claim(runner=runner, task=task)
        self._may_have_missed = True
        await self._store_fetched()
        return claim

    async def _store_fetched(self) -> None:
        if self._unstored:
            await self._hub.db.write(self._store, self._unstored)
            self._unstored = None

    def _store(self, tx: Transaction, claim: Claim) -> None:
        self._forge.state.put(tx, f"{self._prefix}{claim.task.id}", claim)

    async def _begin(self, claim: Claim) -> None:
        if not (claim.run or claim.is_closed):
            await self._plan(claim)
        self._reported.add(claim.task.id)
        self._reports.create_task(self._report(claim.task.id))

    async def _plan(self, claim: Claim) -> None:
        """A task that cannot be planned fails there, saying why."""
        actions_url = self._hub.settings.actions.base_url
        try:
            closure = await tasks.closure_of(self._client, claim.task, actions_url)
            await self._hub.db.write(self._start_run, claim, closure)
            return
        except UnreachableError:
            raise
        except UsageError as error:
            why = str(error)
        except Exception:
            log.exception("gitea_task_unreadable", task=claim.task.id)
            why = "The hub cannot read this task. Its log has more."
        claim.journal.append(Note(kind=Kind.ERROR, text=why, is_last=True))
        await self._hub.db.write(self._store, claim)

    def _start_run(self, tx: Transaction, claim: Claim, closure: Closure) -> None:
        task = claim.task
        workflow = closure.workflows[tasks.file_of(task)]
        run = self._forge.start_run(
            tx,
            tasks.origin_of(task),
            tasks.context_of(task, workflow),
            closure,
            task.secrets,
            forge_run=f"{self._client.url} {task.context['repository']} {task.context['run_id']}",
            max_grace_seconds=GRACE_SECONDS,
        )
        (job,) = workflow.jobs.values()
        planned = Claim(runner=claim.runner, task=task, run=run)
        if isinstance(job, Job):
            planned.steps, planned.outputs = len(job.steps), list(job.outputs)
        self._store(tx, planned)
        log.info("gitea_task_taken", task=task.id, run=run)

    async def _report(self, task: int) -> None:
        """Whatever goes wrong, it starts over from what is stored, and no other task suffers."""
        db, state, key = self._hub.db, self._forge.state, f"{self._prefix}{task}"
        while True:
            try:
                if claim := await db.read(state.get, key, Claim):
                    store = partial(self._store, claim=claim)
                    await Report(self._forge, self._client, claim, store).run()
                    await db.write(state.remove, key)
                break
            except (UnreachableError, RowsLostError) as error:
                log.warning("gitea_report_delayed", task=task, error=repr(error))
                await asyncio.sleep(MAX_PAUSE_SECONDS)
            except Exception:
                ERRORS.labels(NAME).inc()
                log.exception("gitea_report_failed", task=task)
                await asyncio.sleep(MEND_SECONDS)
        self._reported.remove(task)
