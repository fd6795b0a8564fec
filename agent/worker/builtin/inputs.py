"""What a step gives to a built-in action."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from agent.protocol.errors import JobError, did_you_mean
from agent.protocol.states import Cause
from agent.worker import transfer
from agent.worker.invocation import Invocation


def lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]


Unused = str  # an input that makes no difference here


class Inputs(BaseModel):
    """Those of every major version of an action. An empty one is as if it were not given."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        extra="forbid",
        frozen=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        try:
            return cls.model_validate({k: v.strip() for k, v in given.items() if v.strip()})
        except ValidationError as invalid:
            error = invalid.errors()[0]
        name = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            known = [field.alias or "" for field in cls.model_fields.values()]
            raise unsupported(name, did_you_mean(name, known).strip() or "Remove it.")
        if error["type"] == "missing":
            raise JobError(f"The input '{name}' is required. Give it under `with`.", Cause.WORKFLOW)
        cause = re.sub("^Input|^List", "it", error["msg"]).removeprefix("Value error, ")
        raise JobError(f"The input '{name}' is wrong: {cause}.", Cause.WORKFLOW)


def unsupported(name: str, advice: str) -> JobError:
    return JobError(f"The input '{name}' is not supported here. {advice}", Cause.WORKFLOW)


def github(step: Invocation) -> Mapping[str, Any]:
    context = step.scope.contexts["github"]
    assert isinstance(context, Mapping)
    return context


async def home_for(step: Invocation, paths: str) -> str:
    """What `~` means in these paths. Unless the step sets it, only the container knows."""
    if "~" not in paths:
        return "/"
    script = 'echo "${HOME:-/}"'
    return step.env.get("HOME") or await transfer.shell(step.containers, "Cannot find ~", script)
