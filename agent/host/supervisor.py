"""Looks after the host's attempts, from the worker's start to the removal of its folder."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.devices.requests import Request, request_for
from agent.host import epilogue
from agent.host.accounts import Accounts
from agent.host.attempt import Attempt
from agent.host.health.monitor import Monitor
from agent.host.shipping import Shipper
from agent.protocol.errors import AgentError, JobError
from agent.protocol.health import Fault
from agent.protocol.http import RefusedError
from agent.protocol.messages import Assignment, Cancel, Finish, HostStatus, Phase, Progress, Result
from agent.protocol.states import INFRASTRUCTURE, Cause, DeviceState
from agent.uplink import Uplink, persistently
from agent.worker import cleanup
from agent.worker.folder import JobFolder
from agent.worker.spawner import Spawner

log = structlog.get_logger()

ENGINE_RETRY_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Host:
    """What the supervisor needs of the daemon."""

    settings: Settings
    engine: Engine
    hub: Uplink
    spawner: Spawner
    devices: Monitor
    tasks: asyncio.TaskGroup
    report: Callable[[], None]  # tells the hub the status, if it is news
    status: Callable[[], HostStatus]
    check_up: Callable[[], Awaitable[None]]  # brings the status up to date


class Supervisor:
    def __init__(self, host: Host) -> None:
        self.attempts: dict[str, Attempt] = {}  # by ticket, oldest first
        self.shippers: dict[str, Shipper] = {}  # likewise
        self.accounts = Accounts()
        self._host = host
        self._state_dir = host.settings.state_dir
        self._jobs = host.settings.state_dir / "jobs"

    async def adopt(self) -> None:
        """Take over what an earlier daemon left, and remove what belongs to no job."""
        engine = self._host.engine
        self._jobs.mkdir(mode=0o700, exist_ok=True)
        found = {path: Attempt.load(path) for path in self._jobs.iterdir()}
        for attempt in sorted(filter(None, found.values()), key=lambda a: a.record.started):
            attempt.log.info("job_adopted")
            if lease := attempt.record.lease:
                self._host.devices.resume(attempt.record.job, lease.devices)
            self._watch(attempt, None)
        for path in (path for path, attempt in found.items() if not attempt):
            await self._sweep(JobFolder(path))
            await cleanup.remove_tree(path)
        ours = cleanup.owner_labels(self._state_dir)
        for ticket in await engine.label_values(ours, cleanup.TICKET) - self.attempts.keys():
            if self._jobs / ticket not in found:
                log.warning("orphan_removed", ticket=ticket)
                await engine.remove(cleanup.job_labels(self._state_dir, ticket))

    def start(self, assignment: Assignment) -> None:
        attempt = Attempt.create(self._jobs, assignment)
        attempt.log.info("job_started", name=assignment.name)
        self.accounts.job_started(attempt.record)
        self._watch(attempt, assignment)

    def nudge(self) -> None:
        """Devices may have come free. The oldest attempt is woken first, and so is served first."""
        for attempt in self.attempts.values():
            attempt.nudged.set()

    def device_went_bad(self, job: str, fault: Fault) -> None:
        for attempt in self.attempts.values():
            if attempt.record.job == job and attempt.record.lease:
                attempt.stop(Cancel(count=2, cause=Cause.DEVICE_FAULT, reason=fault.reason))

    def _watch(self, attempt: Attempt, assignment: Assignment | None) -> None:
        # One that the hub has written off can still be stopping when the job comes here again.
        earlier = [a for a in self.attempts.values() if a.record.job == attempt.record.job]
        self.attempts[attempt.record.ticket] = attempt
        work = self._see_through(attempt, assignment, earlier)
        self._host.tasks.create_task(work, name=attempt.record.ticket)

    async def _see_through(
        self, attempt: Attempt, assignment: Assignment | None, earlier: list[Attempt]
    ) -> None:
        host, ticket = self._host, attempt.record.ticket
        shipper = self.shippers[ticket] = Shipper(host.hub, ticket, attempt.folder.log)
        shipping = host.tasks.create_task(shipper.run())
        for other in earlier:
            await other.vacated.wait()
        leasing = host.tasks.create_task(self._lease(attempt))
        result = await self._follow(attempt, assignment, shipper)
        leasing.cancel()
        await asyncio.wait([leasing])
        await self._sweep(attempt.folder)
        result = await self._conclude(attempt, result)
        attempt.vacated.set()

        shipper.seal()
        await shipping
        if result.cause in INFRASTRUCTURE:
            await host.check_up()  # or the hub might send the job straight back
        with suppress(RefusedError):  # the hub has written this attempt off
            await persistently(partial(self._report, ticket, result))
        await cleanup.remove_tree(attempt.folder.path)
        del self.attempts[ticket], self.shippers[ticket]
        host.report()

    async def _follow(
        self, attempt: Attempt, assignment: Assignment | None, shipper: Shipper
    ) -> Result:
        if assignment:
            try:
                attempt.save()
                self._host.spawner.spawn(attempt.folder)
            except OSError as error:
                return Result.failure(Cause.DISK, f"cannot start in {self._jobs}: {error.strerror}")
        async for progress in attempt.follow(assignment):
            shipper.grew()
            if progress:
                if progress.phase is Phase.HALTED:
                    await shipper.flush()  # whoever sees the halt can read why
                if progress.repository:
                    attempt.book_to(progress.repository)
                attempt.progress = progress
                attempt.nudged.set()
                self._host.report()
        return attempt.result()

    async def _lease(self, attempt: Attempt) -> None:
        """Set devices aside unless the worker is downloading, and grant them when it is ready."""
        devices, record = self._host.devices, attempt.record
        try:
            while not (attempt.cancel or attempt.record.lease):
                await attempt.nudged.wait()
                attempt.nudged.clear()
                phase = attempt.progress.phase
                if phase is Phase.FETCHING:
                    attempt.has_devices = False
                    devices.give_back(record.job)
                else:
                    lease = await devices.take(record.job, record.requests)
                    attempt.has_devices = lease is not None
                    if lease and phase is Phase.READY:
                        await self._begin(attempt)
                        attempt.grant(lease)
                    elif not lease:
                        self._require_working_devices(attempt)
                self._host.report()
        except AgentError as error:
            cause = error.cause if isinstance(error, JobError) else Cause.HOST_LOST
            attempt.stop(Cancel(count=2, cause=cause, reason=str(error)))
        except OSError as error:
            attempt.stop(Cancel(count=2, cause=Cause.DISK, reason=f"cannot lease: {error}"))

    def _require_working_devices(self, attempt: Attempt) -> None:
        """A job should wait in the queue, not here, for a device to be mended."""
        devices = self._host.devices
        request = request_for(attempt.record.requests, devices.inventory)
        bad = {id for id, s in devices.status().items() if s.state is DeviceState.QUARANTINED}
        if isinstance(request, Request) and len(request.candidates - bad) < request.count:
            names = ", ".join(sorted(request.candidates & bad))
            raise JobError(f"{names} went out of service before it began", Cause.DEVICE_FAULT)

    async def _begin(self, attempt: Attempt) -> None:
        """No step runs until the hub knows, so it can give an unbegun job to another host."""
        path = f"/attempts/{attempt.record.ticket}/begin"
        await persistently(partial(self._host.hub.call, "POST", path))

    async def _conclude(self, attempt: Attempt, result: Result) -> Result:
        """End the lease, and add what the devices have to say."""
        devices, job = self._host.devices, attempt.record.job
        attempt.progress, attempt.has_devices = Progress(), True  # it waits for none
        if attempt.record.concluded:  # by an earlier daemon
            return result
        usage, fault = devices.usage(job), None
        if attempt.record.lease is None:
            devices.give_back(job)
        else:
            fault = await devices.finish(job, failed=epilogue.is_suspect(result))
        result = epilogue.blamed(result, fault)
        attempt.conclude(result, epilogue.lines(result, usage, fault))
        self.accounts.job_ended(attempt.record, result, usage, time.time())
        attempt.log.info("job_finished", state=result.state.value, reason=result.reason)
        return result

    async def _report(self, ticket: str, result: Result) -> None:
        finish = Finish(result=result, status=self._host.status())
        await self._host.hub.call("POST", f"/attempts/{ticket}/finish", finish)

    async def _sweep(self, folder: JobFolder) -> None:
        """Clean up for a worker that could not. Its devices stay leased until that has worked."""
        labels, warned = cleanup.job_labels(self._state_dir, folder.path.name), False
        while folder.mounts.exists():
            try:
                await cleanup.remove_all(self._host.engine, folder, labels)
            except EngineError as error:
                if not warned:
                    log.warning("cleanup_delayed", ticket=folder.path.name, error=str(error))
                warned = True
                await asyncio.sleep(ENGINE_RETRY_SECONDS)
            except AgentError as error:
                log.error("cleanup_failed", ticket=folder.path.name, error=str(error))
                return
