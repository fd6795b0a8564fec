"""What GitHub's scale-set service says, as far as we use it."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from agent.forges.errors import ForgeAwayError


class Reply(BaseModel):
    """The official client reads keys in any case, and null as absent, so GitHub may send either."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("_", ""))

    @model_validator(mode="before")
    @classmethod
    def _leniently(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key.lower(): value for key, value in data.items() if value is not None}


R = TypeVar("R", bound=Reply)


def read(model: type[R], data: object) -> R:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:  # whose own text could show a token
        place = ".".join(map(str, invalid.errors()[0]["loc"])) or "body"
        raise ForgeAwayError(f"GitHub's answer has no usable '{place}'.") from None


class Listing(Reply):
    value: list[Any] = []


class Named(Reply):
    id: int
    name: str = ""


class Token(Reply):
    token: str = Field(min_length=1, repr=False)


class Service(Token):
    url: str = Field(min_length=1)


class Label(Reply):
    name: str


class ScaleSet(Named):
    labels: list[Label] = []


class Statistics(Reply):
    total_available_jobs: int = 0
    total_assigned_jobs: int = 0  # those that wait for a runner, and those that have one
    total_running_jobs: int = 0


class Session(Reply):
    session_id: str = Field(min_length=1)
    message_queue_url: str = ""
    message_queue_access_token: str = Field("", repr=False)
    statistics: Statistics | None = None


class Runner(Named):
    runner_scale_set_id: int = 0


class Registration(Reply):
    runner: Runner
    encoded_jit_config: str = Field(min_length=1, repr=False)


class Item(Reply):
    """News of one job."""

    message_type: str = ""
    job_id: str = ""
    runner_request_id: int = 0
    owner_name: str = ""
    repository_name: str = ""
    job_workflow_ref: str = ""
    job_display_name: str = ""
    event_name: str = ""
    scale_set_assign_time: datetime | None = None
    runner_name: str = ""
    result: str = ""

    @property
    def key(self) -> str:
        return self.job_id or str(self.runner_request_id)

    @property
    def repository(self) -> str:
        named = self.owner_name and self.repository_name
        return f"{self.owner_name}/{self.repository_name}" if named else ""

    @property
    def workflow_file(self) -> str:
        return self.job_workflow_ref.partition("@")[0].rpartition("/")[2]


class Envelope(Reply):
    message_id: int
    message_type: str = ""
    body: str = ""
    statistics: Statistics | None = None

    def items(self) -> list[Item]:
        """What cannot be read is left out: a message that is not acknowledged blocks the rest."""
        found = []
        if self.message_type == "RunnerScaleSetJobMessages":
            with suppress(ValueError, TypeError):
                for each in json.loads(self.body):
                    with suppress(ValidationError):
                        found.append(Item.model_validate(each))
        return found
