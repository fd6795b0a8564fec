"""The runner protocol's values. A reply leaves out whatever is zero or empty."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agent.protocol.states import JobState


class Result(StrEnum):
    """The server takes any other spelling for no result at all."""

    SUCCESS = "RESULT_SUCCESS"
    FAILURE = "RESULT_FAILURE"
    CANCELLED = "RESULT_CANCELLED"
    SKIPPED = "RESULT_SKIPPED"


RESULTS = {
    JobState.SUCCEEDED: Result.SUCCESS,
    JobState.FAILED: Result.FAILURE,
    JobState.CANCELLED: Result.CANCELLED,
    JobState.SKIPPED: Result.SKIPPED,
}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class Wire(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True
    )


class Runner(Wire):
    """Its credentials, which the server shows only once."""

    uuid: str
    token: str = Field(repr=False)


class Need(Wire):
    result: str = ""
    outputs: dict[str, str] = {}


class Task(Wire):
    """One leg of one job."""

    id: int
    workflow_payload: Base64Bytes = b""
    context: dict[str, Any] = Field({}, repr=False)
    secrets: dict[str, str] = Field({}, repr=False)
    vars: dict[str, str] = {}
    needs: dict[str, Need] = {}

    @property
    def runtime_token(self) -> str:
        """For the artifact service."""
        context = self.context
        return str(context.get("forgejo_runtime_token") or context.get("gitea_runtime_token"))


class Step(Wire):
    id: int  # its position in the job
    log_index: int
    log_length: int = 0
    started_at: str | None = None
    stopped_at: str | None = None
    result: Result | None = None


class Update(Wire):
    """What the server holds of a task."""

    result: str | None = None  # the first that anyone set
    sent_outputs: list[str] = []
