"""What a hook may ask of the worker. The job's code can send these too, so nothing is trusted.

No request names a path of the host. The mounts that the runner asks for on its own behalf, the
engine's socket among them, are not even read.
"""

import posixpath
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from agent.containers.options import MAX_VOLUMES
from agent.containers.ports import MAX_PORTS
from agent.containers.program import split_arguments
from agent.protocol.errors import JobError
from agent.protocol.runner import TakenJob
from agent.protocol.states import Cause
from agent.worker.folder import WORK
from agent.worker.services import MAX_SERVICES
from agent.workflow.sections import Container, Credentials

MAX_REQUEST_BYTES = 8 << 20  # Linux gives a process 2 MiB of arguments and variables
MAX_VARIABLES = 10_000
MAX_WORDS = 100_000


def _in_work_folder(path: str) -> str:
    if not (path := posixpath.normpath(path)).startswith(f"{WORK}/"):
        raise ValueError(f"it must be under {WORK}")
    return path


Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Folder = Annotated[str, Field(pattern=r"^/[^\x00]*$", max_length=4096)]
Variables = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text], Field(max_length=MAX_VARIABLES)
]
Words = Annotated[list[Text], Field(max_length=MAX_WORDS)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Which is how the runner writes what is not set."""
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


class Registry(Part):
    username: Text
    password: Text = Field("", repr=False)


class Volume(Part):
    user_provided_value: Text


class Command(Part):
    entry_point: Text = ""
    entry_point_args: Words = []
    environment_variables: Variables = Field({}, repr=False)

    @property
    def arguments(self) -> str:
        """The runner cut this at each space, and left the quotes in."""
        return " ".join(self.entry_point_args)


class ContainerSpec(Command):
    image: Text = ""
    create_options: Text = ""
    registry: Registry | None = None
    port_mappings: Annotated[list[Text], Field(max_length=MAX_PORTS)] = []
    user_mount_volumes: Annotated[list[Volume], Field(max_length=MAX_VOLUMES)] = []

    def as_written(self) -> Container:
        """As our own parser would have read it from the workflow."""
        login = self.registry
        return Container(
            image=self.image,
            credentials=Credentials(login.username, login.password) if login else None,
            env=self.environment_variables,
            options=self.create_options,
            ports=tuple(self.port_mappings),
            volumes=tuple(volume.user_provided_value for volume in self.user_mount_volumes),
            entrypoint=self.entry_point,
            command=self.arguments,
        )


class JobStarted(Part):
    command: Literal["job_started"]
    job: TakenJob
    has_container: bool = False
    env: Variables = Field({}, repr=False)


class PrepareJob(Part):
    command: Literal["prepare_job"]
    container: ContainerSpec | None = None
    services: Annotated[list[ContainerSpec], Field(max_length=MAX_SERVICES)] = []
    service_names: Annotated[list[str], Field(max_length=MAX_SERVICES)] = []

    def named_services(self) -> dict[str, Container]:
        """The runner leaves the names out, so the hook finds them in its diagnostics. Failing
        that, a service goes by the last part of its image's name."""
        names = self.service_names
        if len(names) != len(self.services):
            names = [re.split("[:@]", s.image.rpartition("/")[2])[0] for s in self.services]
        named: dict[str, Container] = {}
        for name, service in zip(names, self.services, strict=True):
            if not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
                raise JobError(f"{name[:100]!r} cannot be the name of a service.", Cause.WORKFLOW)
            named[f"{name}-{len(named) + 1}" if name in named else name] = service.as_written()
        return named


class ScriptStep(Command):
    command: Literal["run_script_step"]
    entry_point: Annotated[Text, Field(min_length=1)]
    prepend_path: Words = []
    working_directory: Folder

    @property
    def argv(self) -> list[str]:
        return [self.entry_point, *split_arguments(self.arguments)]


class ContainerStep(Command):
    command: Literal["run_container_step"]
    image: Text = ""
    dockerfile: Annotated[Folder, AfterValidator(_in_work_folder)] | None = None


class CleanupJob(Part):
    command: Literal["cleanup_job"]


class JobCompleted(Part):
    command: Literal["job_completed"]
    failed: bool = False


Request = JobStarted | PrepareJob | ScriptStep | ContainerStep | CleanupJob | JobCompleted
_REQUEST: TypeAdapter[Request] = TypeAdapter(
    Annotated[Request, Field(discriminator="command")], config=ConfigDict(defer_build=True)
)


def parse_request(line: bytes) -> Request:
    try:
        return _REQUEST.validate_json(line)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"][:3]))
        problem = f"The hook's request is not valid: {place}: {first['msg']}"
        raise JobError(problem[:500], Cause.WORKFLOW) from None
