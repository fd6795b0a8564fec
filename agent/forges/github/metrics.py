"""What only the hub that listens to GitHub knows."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge

from agent.forges.github.scaling import result_label
from agent.forges.github.wire import Item
from agent.hub.metrics import REGISTRY
from agent.monitoring import OTHER, label

MAX_JOBS = 1000  # that are named

JOBS = Counter(
    "fleet_github_jobs",
    "Jobs that ran here, by GitHub's word of their result.",
    ["repository", "workflow", "name", "profile", "result"],
    registry=REGISTRY,
)
MISMATCHES = Counter(
    "fleet_github_mismatches",
    "Messages that assigned a job while their statistics counted none.",
    ["profile"],
    registry=REGISTRY,
)
ASSIGNED = Gauge(
    "fleet_github_assigned_jobs", "Jobs that wait or run.", ["profile"], registry=REGISTRY
)
CAPACITY = Gauge(
    "fleet_github_capacity_jobs", "What GitHub is offered.", ["profile"], registry=REGISTRY
)

_named: set[tuple[str, ...]] = set()


def count_job(profile: str, completed: Item) -> None:
    whose = completed.repository, completed.workflow_file, completed.job_display_name
    key = tuple(map(label, whose))
    if len(_named) < MAX_JOBS:
        _named.add(key)
    JOBS.labels(
        *key if key in _named else [OTHER] * 3, profile, result_label(completed.result)
    ).inc()


def show(gauge: Gauge, values: Mapping[str, float]) -> None:
    gauge.clear()
    for key, value in values.items():
        gauge.labels(key).set(value)
