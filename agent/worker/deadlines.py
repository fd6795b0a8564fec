"""What cuts a step short: timeouts, whose clocks stop during a halt, and requests to cancel."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from agent.protocol.errors import JobError
from agent.protocol.states import Cause

# How long the steps that run after a cancel (`if: always()`) get in all, as on GitHub.
WIND_DOWN_SECONDS = 300


class Interruption(JobError):
    """The whole job is to stop, which `continue-on-error` does not excuse."""


def timed_out(what: str, minutes: float) -> str:
    return f"{what} timed out after {minutes:g} minute{'s' * (minutes != 1)}"


class Deadlines:
    def __init__(self) -> None:
        self.interruption: Interruption | None = None
        self.forced = False  # not even `if: always()` steps may run
        self._clocks: set[asyncio.Timeout] = set()
        self._work: set[asyncio.Timeout] = set()

    def interrupt(self, cause: Cause, reason: str, force: bool = False) -> None:
        """Safe to repeat: only the first request, and the first forced one, do anything."""
        if self.forced or (self.interruption and not force):
            return
        if not self.interruption:
            self.interruption = Interruption(reason, cause)
            asyncio.get_running_loop().call_later(
                WIND_DOWN_SECONDS, self.interrupt, cause, reason, True
            )
        self.forced = force
        for work in self._work:
            if not work.expired():
                work.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Raises `Interruption` if one arrives in the block."""
        work = asyncio.timeout(0 if self.forced else None)
        try:
            async with work:
                self._work.add(work)
                yield
        except TimeoutError:
            if work.expired() and self.interruption:
                raise self.interruption from None
            raise
        finally:
            self._work.discard(work)

    @asynccontextmanager
    async def limit(self, minutes: float | None, what: str) -> AsyncIterator[None]:
        clock = asyncio.timeout(minutes * 60 if minutes else None)
        try:
            async with clock:
                self._clocks.add(clock)
                yield
        except TimeoutError:
            if clock.expired() and minutes:
                raise JobError(timed_out(what, minutes), Cause.TIMEOUT) from None
            raise
        finally:
            self._clocks.discard(clock)

    async def interrupt_after(self, minutes: float) -> None:
        try:
            async with self.limit(minutes, "the job"):
                await asyncio.Future()
        except JobError as error:
            self.interrupt(error.cause, str(error))

    @contextmanager
    def paused(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        left = {c: when - now() for c in self._clocks if (when := c.when()) and not c.expired()}
        for clock in left:
            clock.reschedule(None)
        try:
            yield
        finally:
            for clock in left.keys() & self._clocks:
                clock.reschedule(now() + left[clock])
