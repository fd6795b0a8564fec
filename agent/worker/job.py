"""One job of either kind, from top to bottom: fetch, lease, start, run, clean up, and judge."""

import asyncio
import errno
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from agent.protocol.errors import AgentError, JobError
from agent.protocol.messages import Lease, Phase, Progress, Result
from agent.protocol.states import Cause, JobState
from agent.protocol.units import duration
from agent.worker.deadlines import Deadlines, Interruption
from agent.worker.debug.halts import Halts
from agent.worker.debug.sessions import Sessions
from agent.worker.process import ExitError
from agent.worker.runner.work import RunnerWork
from agent.worker.site import Site
from agent.worker.steps import StepFailure
from agent.worker.work import Work
from agent.worker.workflow_work import WorkflowWork

# Devices are set aside for a job at once. If its downloads take longer than this, they go back.
PATIENCE_SECONDS = 0.5
WATCH_SECONDS = 1
MAX_REASON_CHARACTERS = 1000
_FETCHING = Progress(phase=Phase.FETCHING, detail="getting its images, actions and services")
_READY = Progress(phase=Phase.READY, detail="waiting for its devices")
_CUT_SHORT = (Cause.CANCELLED, Cause.TIMEOUT, Cause.SILENCE, Cause.DEVICE_FAULT, Cause.HOST_LOST)


class JobRun:
    def __init__(self, site: Site) -> None:
        self.deadlines = Deadlines()
        self._site = site
        self._halts = Halts(site, self.deadlines)
        kind = RunnerWork if site.assignment.runner else WorkflowWork
        self._work: Work = kind(site, self.deadlines, self._halts)
        self.sessions = Sessions(site, self._work, self._halts)
        self._lease: asyncio.Future[Lease] = asyncio.Future()
        self._seconds: dict[str, float] = {}

    def grant(self, lease: Lease) -> None:
        if not self._lease.done():  # a daemon that has restarted grants it again
            self._lease.set_result(lease)

    async def run(self) -> Result:
        timer = asyncio.create_task(
            self.deadlines.interrupt_after(self._site.assignment.timeout_minutes)
        )
        try:
            await self._prepare()
            failure = await self._run_work()
        except Exception as error:
            failure = _as_job_error(error)
        timer.cancel()
        if failure and failure.cause is Cause.STEP and self._site.folder.is_disk_full():
            failure = _as_job_error(OSError(errno.ENOSPC, ""))
        await self.sessions.close()
        if failure and not isinstance(failure, StepFailure):
            self._site.log.error(str(failure))
        peak = self._work.memory.peak_bytes()
        with self._timed("cleanup"):
            await self._work.remove(gently=bool(failure and failure.cause in _CUT_SHORT))
        if self._site.log.failure:
            failure = _as_job_error(self._site.log.failure)
        return self._result(failure, peak)

    async def _prepare(self) -> None:
        self._site.folder.create_mounts()
        async with self.deadlines.interruptible():
            with self._timed("pull"), self._lending_devices_if_slow():
                await self._work.fetch()
            self._site.report(_READY)
            lease = await asyncio.shield(self._lease)
            self._site.report(Progress())
            with self._timed("start"):
                await self._work.start(lease)

    async def _run_work(self) -> JobError | None:
        watcher = asyncio.create_task(self._watch_log())
        try:
            with self._timed("steps"):
                failure = await self._work.run()
        finally:
            watcher.cancel()
            if self._halts.seconds:
                self._seconds["halt"] = self._halts.seconds
                self._seconds["steps"] -= self._halts.seconds
        return self.deadlines.interruption or failure

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds[phase] = time.monotonic() - began

    @contextmanager
    def _lending_devices_if_slow(self) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(
            PATIENCE_SECONDS, self._site.report, _FETCHING
        )
        try:
            yield
        finally:
            timer.cancel()

    async def _watch_log(self) -> None:
        """Stop a job that has hung without a word, or whose log cannot be written."""
        log, minutes, quiet = self._site.log, self._site.settings.jobs.no_output_minutes, 0.0
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            quiet = 0 if log.heard or self._halts.hold else quiet + WATCH_SECONDS
            log.heard = False
            if log.failure:
                error = _as_job_error(log.failure)
                self.deadlines.interrupt(error.cause, str(error))
            elif self._work.is_heard and 0 < minutes * 60 <= quiet:
                reason = f"no output for {duration(minutes * 60)} (jobs.no_output_minutes)"
                self.deadlines.interrupt(Cause.SILENCE, reason)

    def _result(self, failure: JobError | None, peak: int | None) -> Result:
        people = list(self._halts.touched_by)
        result = Result(
            state=JobState.SUCCEEDED,
            reason=f"passed after {', '.join(people)} touched it" if people else None,
            touched_by=people,
            peak_memory_bytes=peak,
            seconds=self._seconds,
            **self._work.findings()._asdict(),
        )
        if failure is None:
            return result
        error = failure.error if isinstance(failure, StepFailure) else failure
        cancelled = isinstance(failure, Interruption) and failure.cause is Cause.CANCELLED
        return result.model_copy(
            update={
                "state": JobState.CANCELLED if cancelled else JobState.FAILED,
                "cause": failure.cause,
                "reason": self._site.log.masked(str(failure))[:MAX_REASON_CHARACTERS],
                "exit_status": error.status if isinstance(error, ExitError) else None,
            }
        )


def _as_job_error(error: Exception) -> JobError:
    match error:
        case JobError():
            return error
        case AgentError():
            return JobError(str(error), Cause.WORKFLOW)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return JobError("the host's disk is full. Free some space under state_dir.", Cause.DISK)
    traceback.print_exception(error)
    return JobError(f"the worker failed: {error!r}. The daemon's log has more.", Cause.HOST_LOST)
