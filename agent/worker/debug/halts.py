"""Holds a job where it is, with its container and devices, for a person to connect."""

import asyncio
import fcntl
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from agent.protocol.errors import UsageError
from agent.protocol.frames import Kind
from agent.protocol.messages import Action, Phase, Progress
from agent.protocol.states import Cause
from agent.protocol.units import duration
from agent.protocol.waiting import wait
from agent.worker.deadlines import Deadlines
from agent.worker.debug.clock import HaltClock
from agent.worker.site import Site

Verdict = Literal["continue", "retry"]

# Each keystroke moves an idle shell's deadline, and the hub need not hear of each.
REPORT_SECONDS = 30


class Script(NamedTuple):
    text: str
    path: str
    argv: list[str]
    cwd: str


@dataclass(frozen=True)
class Scene:
    """The step that a job is at, which is where a shell opens."""

    title: str
    env: Mapping[str, str]
    cwd: str
    script: Script | None
    files: Callable[[], AbstractContextManager[Mapping[str, str]]]  # the GITHUB_ENV family
    private: Collection[str] = ()  # variables that may hold a secret which our masker lacks


class Hold:
    """One halt."""

    def __init__(self, why: str, failed: bool, clock: HaltClock) -> None:
        self.why = why
        self.failed = failed
        self.clock = clock
        self.changed = asyncio.Event()
        self.verdict: Verdict | None = None

    def time_left(self) -> str:
        return duration(self.clock.expiry().at - time.time())


class Audience(Protocol):
    """Those who are attached."""

    def tell(self, text: str) -> None: ...

    async def close_shells(self, message: str, verdict: Verdict | None) -> None: ...


class Halts:
    audience: Audience

    def __init__(self, site: Site, deadlines: Deadlines) -> None:
        self.scene: Scene | None = None
        self.hold: Hold | None = None
        self.on_failure = "failure" in site.assignment.halt
        self.touched_by: dict[str, None] = {}  # an ordered set
        self.begun = asyncio.Event()  # there is a scene, or there never will be
        self.arrived = asyncio.Event()  # set by each arrival, for a watcher to clear
        self._people = 0
        self._site = site
        self._deadlines = deadlines
        self._wanted = (
            "as asked, before its first step" if "start" in site.assignment.halt else None
        )
        self.seconds = 0.0  # halted so far

    def at(self, scene: Scene) -> None:
        self.scene = scene
        self.begun.set()

    async def before(self, scene: Scene) -> None:
        self.at(scene)
        await self.if_wanted()

    def end(self) -> None:
        self.scene = None
        self.begun.set()

    def arrive(self, user: str) -> None:
        self.touched_by[user] = None
        self._people += 1
        self.arrived.set()
        if self.hold:
            self.activity()
            self.hold.changed.set()

    def activity(self) -> None:
        if self.hold:
            self.hold.clock.activity(time.time())

    def leave(self, for_good: bool) -> None:
        self._people -= 1
        if self.hold and not self._people:
            self.hold.clock.deserted(time.time(), for_good)
            self.hold.changed.set()

    async def if_wanted(self) -> None:
        why, self._wanted = self._wanted, None
        if why:
            await self.halt(why)

    async def after_failure(self, scene: Scene) -> bool:
        """Whether to run the step again."""
        self.scene = scene
        why = f"because step '{scene.title}' failed"
        return self.on_failure and await self.halt(why, failed=True) == "retry"

    async def halt(self, why: str, failed: bool = False) -> Verdict:
        """A halt that expires, or cannot be had, leaves the job to go on as it would have."""
        site, scene = self._site, self.scene
        if scene is None or self.hold or self._deadlines.interruption:
            return "continue"
        with self._slot() as granted:
            if not granted:
                limit = site.settings.halt.max_jobs
                site.log.warning(f"Not halting: {limit} jobs are halted here (halt.max_jobs).")
                return "continue"
            clock = HaltClock(site.settings.halt, time.time(), self.seconds)
            self.hold = hold = Hold(site.log.masked(why), failed, clock)
            if self._people:
                self.activity()
            with self._deadlines.paused(), scene.files() as files:
                self.scene = replace(scene, env={**scene.env, **files})
                ending = "The job is being cancelled."
                try:
                    async with self._deadlines.interruptible():
                        ending = await self._wait(hold)
                finally:
                    self.hold, self.seconds = None, self.seconds + time.time() - clock.began
                    site.report(Progress())
                    await self.audience.close_shells(ending, hold.verdict)
        return hold.verdict or "continue"

    def act(self, action: Action, user: str, minutes: float | None = None) -> str:
        """Do what a person asks, and return the answer."""
        job, hold = self._site.assignment.job, self.hold
        if action == "cancel":
            self._deadlines.interrupt(Cause.CANCELLED, f"cancelled by {user}")
            return f"Job {job} is being cancelled."
        if action == "halt":
            self._wanted = None if hold else f"at {user}'s request"
            return f"Job {job} {'is halted already' if hold else 'will halt before its next step'}."
        if hold is None or hold.verdict:
            raise UsageError(f"Job {job} is not halted. `agent halt {job}` halts it.")
        if action == "retry" and self._site.assignment.runner:
            raise UsageError(f"Only GitHub can rerun job {job}. Use `agent continue {job}`.")
        if action == "retry" and not hold.failed:
            raise UsageError(f"Job {job} did not halt at a failure. Use `agent continue {job}`.")
        hold.changed.set()
        if action == "extend":
            hold.clock.extend((minutes or self._site.settings.halt.extend_minutes) * 60)
            answer = f"The halt now ends in {hold.time_left()}"
            answer += ", at its overall limit." if hold.clock.expiry().is_last else "."
        else:
            hold.verdict = action
            answer = f"Job {job} goes on." if action == "continue" else "The step runs again."
        if action == "retry":
            self.touched_by[user] = None
        self._site.log.note(f"{user}: {action}. {answer}")
        return answer

    async def _wait(self, hold: Hold) -> str:
        """Returns how it ended."""
        site, job = self._site, self._site.assignment.job
        site.log.say(
            Kind.HALT,
            f"Halted {hold.why}. Connect within {hold.time_left()}: agent attach {job}",
        )
        reported, warned = 0.0, 0.0
        while not hold.verdict:
            hold.changed.clear()
            expiry, now = hold.clock.expiry(), time.time()
            if now >= expiry.at:
                site.log.note(ending := f"The halt has ended: {expiry.why}. The job goes on.")
                return ending
            if not reported <= expiry.at < reported + REPORT_SECONDS:
                reported = expiry.at
                detail = f"halted {hold.why}; connect with `agent attach {job}`"
                site.report(Progress(phase=Phase.HALTED, detail=detail, until=reported))
            if now >= expiry.warn_at and warned != expiry.at:
                warned = expiry.at
                warning = f"The halt ends in {hold.time_left()}, as {expiry.why}."
                if not expiry.is_last:
                    warning += f" For more time: agent extend {job}"
                site.log.warning(warning)
                self.audience.tell(warning)
            pause = (expiry.at if warned == expiry.at else expiry.warn_at) - now
            await wait(hold.changed, min(pause, REPORT_SECONDS))
        return "The step runs again." if hold.verdict == "retry" else f"Job {job} goes on."

    @contextmanager
    def _slot(self) -> Iterator[bool]:
        """Locks, not the daemon, count a host's halts, so the count is right while that is down."""
        settings = self._site.settings
        (folder := settings.state_dir / "halts").mkdir(mode=0o700, exist_ok=True)
        for number in range(settings.halt.max_jobs):
            with (folder / str(number)).open("w") as slot:
                try:
                    fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield True
                return
        yield False
