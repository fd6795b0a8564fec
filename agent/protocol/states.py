"""The life of a job.

    blocked ──▶ queued ──▶ running ◀──▶ halted
       │           │          │            │
       ▼           ▼          ▼            ▼
    skipped    cancelled  succeeded, failed or cancelled

A job is blocked while it waits for other jobs, and queued while it waits for a host. It can fail
or be cancelled in any state that is not final.
"""

from enum import StrEnum


class JobState(StrEnum):
    BLOCKED = "blocked"
    QUEUED = "queued"
    RUNNING = "running"
    HALTED = "halted"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    @property
    def is_final(self) -> bool:
        return self not in UNFINISHED


ON_HOST = (JobState.RUNNING, JobState.HALTED)
UNFINISHED = (JobState.BLOCKED, JobState.QUEUED, *ON_HOST)


class Cause(StrEnum):
    """Why a job did not succeed. The list is public API: it labels metrics."""

    STEP = "step"
    WORKFLOW = "workflow"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    SILENCE = "no_output"
    CANCELLED = "cancelled"
    NO_HOST = "no_host"
    DEVICE_FAULT = "device_fault"
    IMAGE_PULL = "image_pull"
    DISK = "disk"
    HOST_LOST = "host_lost"
    RUNNER = "runner"  # GitHub's: it cannot be fetched, does not connect, or is too old


# Not the job's doing, so it may be tried again.
INFRASTRUCTURE = (Cause.DEVICE_FAULT, Cause.IMAGE_PULL, Cause.DISK, Cause.HOST_LOST)


class DeviceState(StrEnum):
    FREE = "free"
    LEASED = "leased"
    CHECKING = "checking"
    QUARANTINED = "quarantined"
