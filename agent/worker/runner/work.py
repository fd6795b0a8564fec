"""The work of a runner job: GitHub's runner listens in the profile's image, and takes one job."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial

from agent.containers.cgroup import MemoryGauge
from agent.containers.engine import EngineError
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import JobError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Lease, Progress
from agent.protocol.runner import RunnerConfig, TakenJob
from agent.protocol.states import Cause
from agent.protocol.units import duration
from agent.protocol.waiting import first_of
from agent.uplink import persistently
from agent.worker.containers import JobContainers
from agent.worker.deadlines import Deadlines, Interruption
from agent.worker.debug.halts import Halts
from agent.worker.folder import WORK
from agent.worker.once import together
from agent.worker.process import plain_output
from agent.worker.runner import releases, root
from agent.worker.runner.hooks import Hooks, scene
from agent.worker.runner.listener import Listener
from agent.worker.runner.releases import Releases
from agent.worker.runner.root import Root
from agent.worker.runner.server import HookServer
from agent.worker.runner.waiter import Waiter
from agent.worker.site import Site
from agent.worker.work import Findings

# The runner gives a step 10 s to stop, and then uploads its logs and its result.
SHUT_DOWN_SECONDS = 45


class RunnerWork:
    is_heard = False  # its steps' output goes to GitHub

    def __init__(self, site: Site, deadlines: Deadlines, halts: Halts) -> None:
        self._site = site
        self._deadlines = deadlines
        self._halts = halts
        self._containers = JobContainers(site, role="runner")
        self._releases = Releases(site.settings, site.log.note)
        self._root = Root(site.folder)
        self._call_hub = partial(site.hub.call, path=f"/attempts/{site.assignment.ticket}/runner")
        self._hooks = Hooks(site, self._containers, deadlines, halts, self._admit)
        self._listener = Listener(version="")
        self._memory = MemoryGauge()

    @property
    def sandbox(self) -> Sandbox:
        return self._hooks.sandbox

    @property
    def memory(self) -> MemoryGauge:
        return self._hooks.memory or self._memory

    async def fetch(self) -> None:
        await together(self._containers.prepare(None, {}), self._fetch_runner())

    async def start(self, lease: Lease) -> None:
        await self._containers.start(lease)
        self._memory = await self.sandbox.gauge()

    async def run(self) -> JobError | None:
        if self._deadlines.interruption:
            return None
        server = HookServer(self._hooks.handle, self._hooks.log)
        async with AsyncExitStack() as stack, self._deadlines.interruptible():
            await stack.enter_async_context(server.serving(self._root.socket))
            await self._register()
            running = asyncio.create_task(self.sandbox.run(root.LISTENER, self._hear))
            stack.push_async_callback(self._shut_down, running)
            waiter = Waiter(self._halts, lambda: self.sandbox)
            await first_of(asyncio.wait([running]), self._require_connection(), waiter.watch())
        return self._judge(running.result())

    def findings(self) -> Findings:
        """GitHub has the outputs, the annotations and the summary."""
        return Findings({}, [], "")

    async def remove(self, gently: bool) -> None:
        if self._hooks.containers:
            await self._hooks.containers.remove(gently)
        await self._containers.remove(gently=False)
        self._releases.close()

    async def _fetch_runner(self) -> None:
        installed = await self._releases.obtain()
        if warning := releases.warning(installed, time.time()):
            self._site.log.warning(warning)
        self._containers.binds += self._root.create(installed.folder)
        self._hooks.release, self._listener.version = installed.folder, installed.version

    async def _register(self) -> None:
        try:
            config = RunnerConfig(**await persistently(partial(self._call_hub, "POST")))
        except RefusedError as error:
            raise JobError(f"The hub has no runner for it: {error}", Cause.RUNNER) from None
        self._root.configure(config.encoded)
        self._site.log.note(f"Starting GitHub's runner {self._listener.version} as {config.name}")
        self._halts.at(scene("waiting for a job", {}, WORK))

    async def _hear(self, chunks: AsyncIterator[bytes]) -> None:
        async def followed() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                self._listener.feed(chunk)
                yield chunk

        await plain_output(self._site.log)(followed())

    async def _require_connection(self) -> None:
        """The runner would try for ever, while it holds devices and a job waits."""
        await asyncio.sleep(seconds := self._site.settings.runner.connect_seconds)
        if not self._listener.listening:
            raise JobError(
                f"GitHub's runner did not connect in {duration(seconds)} (runner.connect_seconds). "
                "Check that containers can reach GitHub, and that they trust its certificate.",
                Cause.RUNNER,
            )
        await asyncio.Future()

    async def _admit(self, job: TakenJob) -> str | None:
        """Waits however long the hub is away: only it knows whom the profile allows."""
        site, resources, refusal = self._site, self._site.assignment.resources, None
        site.log.note(f"Took a job of {job.repository}: {job.workflow}, run {job.run_id}")
        named = job.model_copy(update={"name": self._listener.job or ""})
        try:
            await persistently(partial(self._call_hub, "PUT", message=named))
        except RefusedError as error:
            refusal = str(error)
        site.report(Progress(repository=job.repository))
        if resources.grants and job.from_fork:  # even if a reload has changed the profile since
            return f"The profile {resources.profile} has grants, so it runs no job of a fork."
        return refusal

    async def _shut_down(self, running: asyncio.Task[int]) -> None:
        """Gives the runner time to tell GitHub, where the job would otherwise hang for minutes."""
        try:
            with suppress(EngineError, Interruption, TimeoutError):
                async with self._deadlines.interruptible(), asyncio.timeout(SHUT_DOWN_SECONDS):
                    if self._listener.listening and not running.done():
                        async with self._containers.sandbox.visit(root.SHUT_DOWN):
                            await asyncio.wait([running])
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def _judge(self, status: int) -> JobError | None:
        if self._listener.was_refused(status):
            self._releases.refused()
        if (failure := self._listener.failure(status)) is None or failure.cause is not Cause.STEP:
            return failure
        if cause := self._hooks.trouble:
            return JobError("its containers did not start. Its log on GitHub says why.", cause)
        if self.memory.oom_kills():
            problem = "it failed after the kernel killed a process for lack of memory"
            return JobError(problem, Cause.OUT_OF_MEMORY)
        return failure
