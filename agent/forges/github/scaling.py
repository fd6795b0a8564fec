"""What a scale set should have, and what it may be offered. Pure.

GitHub gives a job to a set, and later to any idle runner of it. So runners are counted and never
paired with jobs, and the count comes from GitHub's statistics, since items can be lost or repeated.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from agent.config import Profile
from agent.forges.github.wire import Item, ScaleSet, Statistics
from agent.protocol.messages import Result
from agent.protocol.states import Cause, JobState

GRACE_SECONDS = 30  # a runner that seems spare may be about to get a job
NEWS_SECONDS = 30  # by which GitHub's word of a job's end can trail the runner's exit
FORGET_SECONDS = 3600  # that word is then no longer expected
FIRST_PAUSE_SECONDS = 5
MAX_PAUSE_SECONDS = 600
MAX_QUEUED = 100  # of a set's runners, beyond those that there is room for
MAX_REMEMBERED = 1000  # of a set's jobs that wait

_RESULTS = {
    "succeeded": Result(state=JobState.SUCCEEDED),
    "succeededwithissues": Result(state=JobState.SUCCEEDED),
    "failed": Result.failure(Cause.STEP, "GitHub says that it failed. Its log is there."),
    "canceled": Result(
        state=JobState.CANCELLED, cause=Cause.CANCELLED, reason="cancelled on GitHub"
    ),
}


class Pause(BaseModel):
    """After runners that came to nothing. The next would most likely go the same way."""

    misses: int = 0
    until: float = 0
    broken: bool = False  # they failed. Otherwise they listened, and no job came.

    def longer(self, broken: bool, now: float) -> "Pause":
        if now < self.until:  # runners that were started together are one miss
            return self
        seconds = min(FIRST_PAUSE_SECONDS * 2 ** min(self.misses, 20), MAX_PAUSE_SECONDS)
        return Pause(misses=self.misses + 1, until=now + seconds, broken=broken)


class Set(BaseModel):
    """A scale set, as it is stored."""

    id: int
    session: str | None = None  # for the next leader to close
    assigned: int = 0
    running: int = 0
    waiting: dict[str, float] = {}  # when each job was assigned; for order only
    available: dict[str, int] = {}  # the request of each job that must first be acquired
    pause: Pause = Pause()

    def hear(self, statistics: Statistics | None, items: Iterable[Item], now: float) -> bool:
        """Returns whether the statistics allow for the jobs that the items assign."""
        new = set()
        for item in items:
            match item.message_type:
                case "JobAvailable":
                    self.offer(item)
                case "JobAssigned":
                    self.available.pop(item.key, None)
                    self.waiting.setdefault(item.key, _assigned_at(item, now))
                    new.add(item.key)
                case "JobStarted" | "JobCompleted":
                    self.available.pop(item.key, None)
                    self.waiting.pop(item.key, None)
        new &= self.waiting.keys()
        if new and not self.pause.broken:
            self.pause.until = 0
        if statistics:
            self.assigned = max(0, statistics.total_assigned_jobs)
            self.running = max(0, statistics.total_running_jobs)
        newest = sorted(self.waiting.items(), key=lambda each: -each[1])
        self.waiting = dict(newest[: min(max(0, self.assigned - self.running), MAX_REMEMBERED)])
        return self.assigned > 0 or not new

    def offer(self, item: Item) -> None:
        if len(self.available) < MAX_REMEMBERED:
            self.available[item.key] = item.runner_request_id


def _assigned_at(item: Item, now: float) -> float:
    when = item.scale_set_assign_time
    return min(when.timestamp(), now) if when and when.year > 1970 else now  # unset is the year 1


class Taken(BaseModel):
    repository: str = ""
    workflow: str = ""
    name: str = ""
    event: str = ""
    from_fork: bool = False


class Runner(BaseModel):
    """A runner job, as it is stored."""

    job: str
    profile: str
    asked_at: float | None = None  # for its config, which it does once it has its lease
    set: int = 0
    name: str | None = None  # from just before it is registered until it has been removed
    id: int | None = None
    retry_at: float = 0  # of its removal
    retired: str | None = None  # why
    taken: Taken | None = None
    reported: bool = False  # its worker has said which job it has
    refusal: str | None = None  # why that job may not use the profile
    result: str | None = None  # in GitHub's word
    ended_at: float | None = None


class Seen(NamedTuple):
    """A runner, and how its job stands in the hub."""

    runner: Runner
    state: JobState
    cause: Cause | None = None
    stopped: bool = False  # it has been cancelled here
    blocked: bool = False  # queued, and no host has room for it
    closed: bool = False  # its host takes no further jobs

    @property
    def had_job(self) -> bool:
        """Its result can reach us first, after a time in which the hub was away."""
        return (
            bool(self.runner.taken) or self.state is JobState.SUCCEEDED or self.cause is Cause.STEP
        )


class Offer(NamedTuple):
    capacity: int = 0  # how many jobs the set can have at once, counting those that it has
    acquire: int = 0  # how many more that is


@dataclass
class Decision:
    offer: Offer = field(default_factory=Offer)
    start: list[float] = field(default_factory=list)  # each with the time of its assignment
    retire: list[tuple[Runner, str]] = field(default_factory=list)  # with the reason


UNNEEDED = "GitHub no longer has a job for it"
UNUSED = "no job came for it (github.idle_seconds)"
ORPHANED = "its scale set is gone"
MISSED = "its job ended on GitHub without having reached it"


def decide(scale_set: Set, runners: Sequence[Seen], room: int, idle: float, now: float) -> Decision:
    """`runners` are oldest first, `room` is for further ones, and one may be `idle` so long."""
    unfinished = [seen for seen in runners if seen.runner.result is None]
    live = [s for s in unfinished if not s.state.is_final and (s.runner.taken or not s.stopped)]
    spare = [seen.runner for seen in live if not seen.runner.taken]
    # Jobs that GitHub counts, and that need no runner from us.
    just_ended = sum(
        bool(s.had_job and s.runner.ended_at and now - s.runner.ended_at < NEWS_SECONDS)
        for s in unfinished
    )
    elsewhere = max(0, scale_set.running - (len(live) - len(spare)) - just_ended)
    lack = scale_set.assigned - len(live) - just_ended - elsewhere

    decision = Decision(retire=_to_retire(scale_set, spare, -lack, idle, now))
    decision.retire += [(seen.runner, MISSED) for seen in runners if _has_missed(seen, idle, now)]
    if now >= scale_set.pause.until:
        queued = sum(seen.state is JobState.QUEUED for seen in live)
        count = max(0, min(lack, room + MAX_QUEUED - queued))
        times = sorted(scale_set.waiting.values())[len(spare) :]
        decision.start = (times + [now] * count)[:count]
    elif scale_set.pause.broken:
        room = 0
    elif room:
        elsewhere += max(0, lack)  # jobs that never come must not keep real ones out

    holders = [seen for seen in live if not seen.blocked]
    if not room:
        # The moment that a job ends, GitHub fills its place, which these will not give back.
        holders = [s for s in holders if not (s.closed or s.state is JobState.HALTED)]
    capacity = len(holders) + (elsewhere + room if room else 0)
    decision.offer = Offer(capacity, max(0, min(room, capacity - scale_set.assigned)))
    return decision


def _to_retire(
    scale_set: Set, spare: Sequence[Runner], surplus: int, idle: float, now: float
) -> list[tuple[Runner, str]]:
    chosen, newest_first = [], spare[::-1]
    # Those that have no lease go first, and the newest of them: the rest keep their turn.
    for runner in sorted(newest_first, key=lambda runner: runner.asked_at is not None):
        if runner.asked_at is None:
            reason = UNNEEDED if surplus > 0 else None
        elif runner.id and runner.set != scale_set.id:
            reason = ORPHANED
        elif surplus > 0:
            reason = UNNEEDED if now - runner.asked_at >= min(GRACE_SECONDS, idle) else None
        else:
            reason = UNUSED if now - runner.asked_at >= idle else None
        surplus -= 1
        if reason:
            chosen.append((runner, reason))
    return chosen


def _has_missed(seen: Seen, idle: float, now: float) -> bool:
    """GitHub will send it nothing more, and a runner never gives up by itself."""
    runner = seen.runner
    listens = seen.state is JobState.RUNNING and not (seen.stopped or runner.reported)
    return listens and runner.result is not None and now - (runner.asked_at or now) >= idle


def pause_after(pause: Pause, ended: Seen, now: float) -> Pause:
    runner = ended.runner
    if ended.had_job:
        return Pause()
    if runner.retired == UNUSED:
        return pause.longer(broken=runner.id is None, now=now)
    return pause if runner.retired or ended.stopped else pause.longer(broken=True, now=now)


def correction(ended: Seen) -> Result | None:
    """A job can forge what its runner prints, but only we know why the fleet let one down."""
    runner = ended.runner
    result = _RESULTS.get((runner.result or "").lower())
    if runner.retired and not runner.taken:  # it may have noticed, and left with an error
        result = Result(state=JobState.CANCELLED, cause=Cause.CANCELLED, reason=runner.retired)
    if not result or result.state is ended.state:
        return None
    is_ours = runner.taken and (ended.stopped or ended.cause not in (Cause.STEP, Cause.CANCELLED))
    return None if is_ours and JobState.SUCCEEDED not in (result.state, ended.state) else result


def result_label(word: str) -> str:
    return result.state if (result := _RESULTS.get(word.lower())) else "other"


def is_done(runner: Runner, now: float) -> bool:
    """Whether there is nothing left to do or to hear about it."""
    if runner.ended_at is None:
        return False
    awaits_result = runner.id and not runner.retired and runner.result is None
    return now - runner.ended_at > FORGET_SECONDS or not (runner.name or awaits_result)


def labels_of(name: str, profile: Profile) -> list[str]:
    labels: dict[str, str] = {}
    for label in (name, *profile.github_labels):
        labels.setdefault(label.lower(), label)
    return list(labels.values())


def label_difference(found: ScaleSet, wanted: Sequence[str]) -> str | None:
    theirs = [label.name for label in found.labels]
    if set(map(str.lower, theirs)) == set(map(str.lower, wanted)):
        return None
    return (
        f"The scale set '{wanted[0]}' has the labels {', '.join(theirs)}, not {', '.join(wanted)}."
    )
