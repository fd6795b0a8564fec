"""When a halt ends by itself. Pure: the time is always given."""

from dataclasses import dataclass, field
from typing import NamedTuple

from agent.config import Halt


class Expiry(NamedTuple):
    at: float
    why: str
    warn_at: float
    is_last: bool  # it cannot be extended


@dataclass
class HaltClock:
    limits: Halt
    began: float
    used: float = 0  # by the job's earlier halts, since the overall limit is for them all
    _extended_to: float = 0
    _wait: tuple[float, float, str] = field(init=False)  # since when, for how long, and for what

    def __post_init__(self) -> None:
        self._wait = self.began, self.limits.arrive_seconds, "nobody connected"

    def activity(self, now: float) -> None:
        self._wait = now, self.limits.idle_seconds, "the shell was idle"

    def deserted(self, now: float, for_good: bool) -> None:
        """Closing a shell says that one is done. A dropped link or an ended command does not."""
        if for_good:
            self._wait = now, self.limits.leave_seconds, "everyone has left"
        else:
            self._wait = now, self.limits.return_seconds, "nobody came back"

    def extend(self, seconds: float) -> None:
        self._extended_to = self.expiry().at + seconds

    def expiry(self) -> Expiry:
        since, seconds, why = self._wait
        at = max(since + seconds, self._extended_to)
        if is_last := (last := self.began + self.limits.max_seconds - self.used) <= at:
            since, at, why = self.began, last, "it has reached its overall limit"
        return Expiry(at, why, at - min(self.limits.warn_seconds, (at - since) / 2), is_last)
