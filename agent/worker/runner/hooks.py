"""Answers the runner's hooks, from the start of its job to the end."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from agent.containers.cgroup import MemoryGauge
from agent.containers.launcher import Process
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import JobError
from agent.protocol.runner import TakenJob
from agent.protocol.states import Cause
from agent.worker.containers import JobContainers
from agent.worker.deadlines import Deadlines, Interruption
from agent.worker.debug.halts import Halts, Scene, Script
from agent.worker.runner.containers import HookedContainers
from agent.worker.runner.requests import (
    CleanupJob,
    ContainerStep,
    JobCompleted,
    JobStarted,
    PrepareJob,
    Request,
    ScriptStep,
)
from agent.worker.runner.server import Ending, StepLog
from agent.worker.site import Site

# Returns why the job may not run here, if it may not.
Admit = Callable[[TakenJob], Awaitable[str | None]]

_PLAIN_VARIABLES = {"CI", "HOME", "HOSTNAME", "LANG", "PATH", "PWD"}


def scene(title: str, env: Mapping[str, str], cwd: str, script: Script | None = None) -> Scene:
    """Only the runner knows the secrets, so all but its own variables count as such."""
    private = {
        name
        for name in env
        if "TOKEN" in name
        or not (name in _PLAIN_VARIABLES or name.startswith(("GITHUB_", "RUNNER_")))
    }
    return Scene(title, env, cwd, script, lambda: nullcontext({}), private)


class Hooks:
    def __init__(
        self, site: Site, runner: JobContainers, deadlines: Deadlines, halts: Halts, admit: Admit
    ) -> None:
        self.log = StepLog()
        self.release = Path()  # the runner's folder, once it has been fetched
        self.containers: HookedContainers | None = None  # once the job has been admitted
        self.memory: MemoryGauge | None = None  # of the job's container
        self.trouble: Cause | None = None  # why its containers did not start
        self._site = site
        self._runner = runner
        self._deadlines = deadlines
        self._halts = halts
        self._admit = admit
        self._has_started = False
        self._failed_at: Scene | None = None

    @property
    def sandbox(self) -> Sandbox:
        """Where the job's steps run."""
        own = self.containers
        return (own if own and own.has_container else self._runner).sandbox

    async def handle(self, request: Request) -> Ending:
        if isinstance(request, JobStarted):
            return await self._started(request)
        if not (containers := self.containers):
            raise JobError("Fleet Agent has not admitted this job.", Cause.WORKFLOW)
        match request:
            case PrepareJob():
                return await self._prepare(containers, request)
            case ScriptStep():
                return await self._run_step(containers.process(request))
            case ContainerStep():
                return Ending(await containers.run_action(request, self.log.consumer()))
            case CleanupJob():
                return Ending()  # they go with the runner's container, since a halt may follow
            case JobCompleted():
                return await self._completed(request)

    async def _started(self, request: JobStarted) -> Ending:
        """The first of these comes before any of the job's code has run, so it is believed."""
        site, job = self._site, self._site.assignment.job
        if self._has_started:
            raise JobError("The job has started already.", Cause.WORKFLOW)
        self._has_started = True
        if refusal := await self._admit(request.job):
            self.log.error(refusal)
            self._deadlines.interrupt(Cause.WORKFLOW, refusal)
            await asyncio.Future()  # if the hook failed, steps with `if: always()` would run
        contexts = {"github": {"repository": request.job.repository}}
        assignment = site.assignment.model_copy(update={"contexts": contexts})
        theirs = replace(site, log=self.log, assignment=assignment)
        self.containers = HookedContainers(theirs, self._runner, self.release)
        devices = ", ".join(self._runner.lease.devices) or "no device"
        self.log.note(
            f"Fleet Agent job {job}, on {site.settings.host.name} with {devices}. "
            f"For a shell: agent attach {job}"
        )
        self._halts.at(scene(request.job.name or "unknown", request.env, theirs.workspace))
        if not request.has_container:
            await self._halts.if_wanted()
        return Ending()

    async def _prepare(self, containers: HookedContainers, request: PrepareJob) -> Ending:
        try:
            response = await containers.prepare_job(request)
        except JobError as error:
            self.trouble = self.trouble or error.cause
            raise
        if containers.has_container:
            self.memory = await containers.sandbox.gauge()
        return Ending(0, response)

    async def _run_step(self, process: Process) -> Ending:
        # The script's text stays out of the banner: the runner has written secrets into it.
        script = Script("", process.argv[-1], list(process.argv), process.cwd)
        here = scene(process.env.get("GITHUB_ACTION", "unknown"), process.env, process.cwd, script)
        await self._halts.before(here)
        if status := await self.sandbox.run(process, self.log.consumer()):
            self._failed_at = here
        return Ending(status)

    async def _completed(self, request: JobCompleted) -> Ending:
        """Only now is it known that a failure counts, and that `continue-on-error` did not."""
        halts, job = self._halts, self._site.assignment.job
        with suppress(Interruption):
            if request.failed and halts.on_failure:
                self.log.note(f"The job failed, and halts for a shell: agent attach {job}")
                if self._failed_at:
                    halts.at(self._failed_at)
                await halts.halt("because it failed")
            else:
                await halts.if_wanted()
        return Ending()
