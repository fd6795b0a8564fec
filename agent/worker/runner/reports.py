"""What a worker asks and tells its hub about a runner."""

import asyncio
from functools import partial

from agent.protocol.errors import JobError
from agent.protocol.http import RefusedError
from agent.protocol.runner import RunnerConfig, RunnerReport
from agent.protocol.states import Cause
from agent.protocol.waiting import wait
from agent.uplink import persistently
from agent.worker.site import Site

PARTING_SECONDS = 2


class Reports:
    """Sent in the background, so that a job goes on while the hub is away."""

    def __init__(self, site: Site) -> None:
        self._call = partial(site.hub.call, path=f"/attempts/{site.assignment.ticket}/runner")
        self._report = RunnerReport(version="")
        self._changed = asyncio.Event()
        self._answered = asyncio.Event()
        self._refusal: RefusedError | None = None

    async def config(self) -> RunnerConfig:
        try:
            return RunnerConfig.model_validate(await persistently(partial(self._call, "POST")))
        except RefusedError as error:
            raise JobError(f"The hub has no runner for it: {error}", Cause.RUNNER) from None

    def update(self, **facts: object) -> None:
        if (report := self._report.model_copy(update=facts)) != self._report:
            self._report = report
            self._answered.clear()
            self._changed.set()

    async def send(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            self._refusal = None
            try:
                await persistently(lambda: self._call("PUT", message=self._report))
            except RefusedError as error:
                self._refusal = error
            if not self._changed.is_set():
                self._answered.set()

    async def refusal(self, seconds: float | None) -> str | None:
        """Waits that long for the hub's answer to all that has been said."""
        is_answered = await wait(self._answered, seconds)
        return str(self._refusal) if is_answered and self._refusal else None

    async def flush(self) -> None:
        await wait(self._answered, PARTING_SECONDS)
