"""What jobs took of this host: their times, their results, and their use of its devices."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

from agent.host.attempt import Record
from agent.monitoring import OTHER, label
from agent.protocol.health import Usage
from agent.protocol.messages import Result
from agent.protocol.states import Cause, JobState

MAX_ACCOUNTS = 100  # pairs of repository and profile
FORGET_SECONDS = 24 * 3600
PHASES = ("queue", "pull", "start", "steps", "halt", "cleanup")
BUCKETS = (0.1, 0.25, 1, 5, 15, 60, 120, 300, 900, 1800, 3600, 7200, 14400, 28800)


@dataclass
class _Account:
    leased_seconds: float = 0
    busy_seconds: float | None = None
    used_at: float = 0


class Accounts:
    def __init__(self) -> None:
        self._results = Counter(
            "fleet_jobs", "Jobs that ended on this host.", ["result", "cause"], registry=None
        )
        self._duration = Histogram(
            "fleet_job_duration_seconds",
            "The time from a job's arrival on the host to its end.",
            buckets=BUCKETS,
            registry=None,
        )
        self._phases = Histogram(
            "fleet_job_phase_seconds",
            "The time that a job spent in one phase.",
            ["phase"],
            buckets=BUCKETS,
            registry=None,
        )
        self._accounts: dict[tuple[str, str], _Account] = {}
        self._charged: dict[str, Usage] = {}  # so far, by ticket
        # Prometheus sees no increase in a series that begins at 1.
        for phase in PHASES:
            self._phases.labels(phase)
        self._results.labels(JobState.SUCCEEDED, "")
        for cause in Cause:
            result = JobState.CANCELLED if cause is Cause.CANCELLED else JobState.FAILED
            self._results.labels(result, cause)

    def job_started(self, record: Record) -> None:
        self._phases.labels("queue").observe(record.queued_seconds)

    def charge(self, record: Record, usage: Usage, now: float) -> None:
        """Add what a job has used since the last call. `usage` is its total."""
        if not usage.leased_seconds:
            return
        before = self._charged.get(record.ticket, Usage())
        self._charged[record.ticket] = usage
        account = self._account(record, now)
        account.used_at = now
        account.leased_seconds += max(0, usage.leased_seconds - before.leased_seconds)
        if usage.busy_seconds is not None:
            more = max(0, usage.busy_seconds - (before.busy_seconds or 0))
            account.busy_seconds = (account.busy_seconds or 0) + more

    def job_ended(self, record: Record, result: Result, usage: Usage, now: float) -> None:
        self.charge(record, usage, now)
        self._charged.pop(record.ticket, None)
        self._results.labels(result.state, result.cause or "").inc()
        self._duration.observe(max(0, now - record.started))
        for phase in result.seconds.keys() & PHASES:
            self._phases.labels(phase).observe(result.seconds[phase])

    def collect(self) -> Iterator[Metric]:
        for metric in (self._results, self._duration, self._phases):
            yield from metric.collect()
        labels = ["repository", "profile"]
        leased = CounterMetricFamily(
            "fleet_device_leased_seconds", "The time for which jobs held devices.", labels=labels
        )
        busy = CounterMetricFamily(
            "fleet_device_busy_seconds", "Leased time, weighted by utilisation.", labels=labels
        )
        for key, account in self._accounts.items():
            leased.add_metric(key, account.leased_seconds)
            if account.busy_seconds is not None:
                busy.add_metric(key, account.busy_seconds)
        yield from (leased, busy)

    def _account(self, record: Record, now: float) -> _Account:
        key = label(record.repository), label(record.profile or "")
        if key not in self._accounts:
            recent = now - FORGET_SECONDS
            self._accounts = {k: a for k, a in self._accounts.items() if a.used_at > recent}
            if len(self._accounts) >= MAX_ACCOUNTS:
                key = OTHER, key[1]
        return self._accounts.setdefault(key, _Account())
