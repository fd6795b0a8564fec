"""What the parts of a worker are given. It does not change while the job runs."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.config import Settings
from agent.containers.engine import Engine
from agent.protocol.messages import Assignment, Progress
from agent.uplink import Uplink
from agent.worker.folder import WORK, JobFolder
from agent.worker.spool import Spool


@dataclass(frozen=True, kw_only=True)
class Site:
    assignment: Assignment
    settings: Settings
    folder: JobFolder
    log: Spool
    engine: Engine
    hub: Uplink
    report: Callable[[Progress], None]

    @property
    def workspace(self) -> str:
        name = self.assignment.contexts["github"]["repository"].rpartition("/")[2]
        return f"{WORK}/{name}/{name}"
