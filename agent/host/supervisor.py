"""Looks after the host's attempts, from the worker's start to the removal of its folder."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog

from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.host import metrics
from agent.host.attempt import Attempt
from agent.host.leases import Leases
from agent.host.shipping import Shipper
from agent.protocol.errors import AgentError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Assignment, Cancel, Finish, HostStatus, Phase, Progress, Result
from agent.protocol.states import Cause
from agent.uplink import Uplink, persistently
from agent.worker import cleanup
from agent.worker.folder import JobFolder
from agent.worker.spawner import Spawner

log = structlog.get_logger()

ENGINE_RETRY_SECONDS = 1


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        hub: Uplink,
        spawner: Spawner,
        leases: Leases,
        tasks: asyncio.TaskGroup,
        changed: Callable[[], None],
        status: Callable[[], HostStatus],
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._state_dir = settings.state_dir
        self._jobs = settings.state_dir / "jobs"
        self._engine = engine
        self._hub = hub
        self._spawner = spawner
        self._leases = leases
        self._tasks = tasks
        self._changed = changed
        self._status = status

    async def adopt(self) -> None:
        """Take over what an earlier daemon left, and remove what belongs to no job."""
        self._jobs.mkdir(mode=0o700, exist_ok=True)
        for path in sorted(self._jobs.iterdir()):
            if attempt := Attempt.load(path):
                attempt.log.info("job_adopted")
                if attempt.record.devices is not None:
                    self._leases.resume(attempt.record.job, attempt.record.devices)
                self._watch(attempt, None)
            else:
                await self._sweep(JobFolder(path))
                await cleanup.remove_tree(path)
        ours = cleanup.owner_labels(self._state_dir)
        for ticket in await self._engine.label_values(ours, cleanup.TICKET) - self.attempts.keys():
            log.warning("orphan_removed", ticket=ticket)
            await self._engine.remove(cleanup.job_labels(self._state_dir, ticket))

    def start(self, assignment: Assignment) -> None:
        attempt = Attempt.create(self._jobs, assignment)
        attempt.log.info("job_started", name=assignment.name)
        self._watch(attempt, assignment)
        with suppress(AgentError):  # it is raised again, and dealt with, when the worker asks
            self._leases.take(assignment.job, assignment.resources.devices)

    def grant_leases(self) -> None:
        """Serve the workers that wait for devices, oldest first."""
        for attempt in self.attempts.values():
            if attempt.progress.phase is not Phase.READY or attempt.cancel:
                continue
            try:
                if lease := self._leases.take(attempt.record.job, attempt.record.requests):
                    attempt.grant(lease)
            except (AgentError, OSError) as error:
                cause = Cause.DISK if isinstance(error, OSError) else Cause.NO_HOST
                attempt.stop(Cancel(count=2, cause=cause, reason=f"cannot lease devices: {error}"))

    def _watch(self, attempt: Attempt, assignment: Assignment | None) -> None:
        self.attempts[attempt.record.ticket] = attempt
        self._tasks.create_task(self._see_through(attempt, assignment), name=attempt.record.ticket)
        self._changed()

    async def _see_through(self, attempt: Attempt, assignment: Assignment | None) -> None:
        ticket = attempt.record.ticket
        shipper = Shipper(self._hub, ticket, attempt.folder.log)
        shipping = self._tasks.create_task(shipper.run())
        result = await self._work(attempt, assignment, shipper)
        shipper.seal()
        await self._sweep(attempt.folder)
        attempt.progress = Progress()
        self._leases.release(attempt.record.job)
        self.grant_leases()

        await shipping
        metrics.job_ended(result, time.time() - attempt.record.started)
        attempt.log.info("job_finished", state=result.state.value, reason=result.reason)
        with suppress(RefusedError):  # the hub has written this attempt off
            await persistently(partial(self._report, ticket, result))
        await cleanup.remove_tree(attempt.folder.path)
        del self.attempts[ticket]
        self._changed()

    async def _work(
        self, attempt: Attempt, assignment: Assignment | None, shipper: Shipper
    ) -> Result:
        if assignment:
            try:
                attempt.save()
                self._spawner.spawn(attempt.folder)
            except OSError as error:
                return Result.failure(Cause.DISK, f"cannot start in {self._jobs}: {error.strerror}")
        async for progress in attempt.follow(assignment):
            shipper.grew()
            if progress:
                if progress.phase is Phase.READY:
                    await self._begin(attempt)
                elif progress.phase is Phase.HALTED:
                    await shipper.flush()  # whoever sees the halt can read why
                attempt.progress = progress
                if progress.phase is Phase.FETCHING:
                    self._leases.release(attempt.record.job)
                self.grant_leases()
                self._changed()
        return attempt.result()

    async def _begin(self, attempt: Attempt) -> None:
        """No step runs until the hub knows, so it can give an unbegun job to another host."""
        path = f"/attempts/{attempt.record.ticket}/begin"
        try:
            await persistently(partial(self._hub.call, "POST", path))
        except RefusedError as error:
            attempt.stop(Cancel(count=2, reason=str(error)))

    async def _report(self, ticket: str, result: Result) -> None:
        finish = Finish(result=result, status=self._status())
        await self._hub.call("POST", f"/attempts/{ticket}/finish", finish)

    async def _sweep(self, folder: JobFolder) -> None:
        """Clean up for a worker that could not. Its devices stay leased until that has worked."""
        if not folder.mounts.exists():
            return
        labels = cleanup.job_labels(self._state_dir, folder.path.name)
        while True:
            try:
                await cleanup.remove_all(self._engine, folder, labels)
                return
            except EngineError as error:
                log.warning("cleanup_delayed", ticket=folder.path.name, error=str(error))
                await asyncio.sleep(ENGINE_RETRY_SECONDS)
            except AgentError as error:
                log.error("cleanup_failed", ticket=folder.path.name, error=str(error))
                return
