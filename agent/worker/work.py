"""The part of a job that depends on its kind. `job.py` has the life cycle around it."""

from typing import NamedTuple, Protocol

from agent.containers.cgroup import MemoryGauge
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import JobError
from agent.protocol.messages import Annotation, Lease


class Findings(NamedTuple):
    outputs: dict[str, str]
    annotations: list[Annotation]
    summary: str


class Work(Protocol):
    """`fetch`, `start` and `run` come in that order, until one raises. The rest always come."""

    is_heard: bool  # its output passes through our log, so silence there means a hang

    @property
    def sandbox(self) -> Sandbox:
        """Where a shell opens."""

    @property
    def memory(self) -> MemoryGauge: ...

    async def fetch(self) -> None:
        """All that needs no device."""

    async def start(self, lease: Lease) -> None: ...

    async def run(self) -> JobError | None:
        """Returns why the job failed, if it did. It heeds interruptions by itself."""

    def findings(self) -> Findings: ...

    async def remove(self, gently: bool) -> None: ...
