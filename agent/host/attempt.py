"""The daemon's side of one attempt at a job: it follows the worker, and reports how it ended."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

import structlog
from pydantic import ValidationError

from agent.protocol.frames import Kind
from agent.protocol.messages import (
    Assignment,
    Cancel,
    Instruction,
    Lease,
    Message,
    Phase,
    Progress,
    Result,
)
from agent.protocol.places import socket_address
from agent.protocol.states import Cause, JobState
from agent.worker.folder import JobFolder, write_whole
from agent.worker.masking import Masker
from agent.worker.spool import Spool, cut_to_whole_frames

log = structlog.get_logger()


class Record(Message):
    """What a daemon must know in order to adopt the attempt. It holds no secret."""

    job: str
    ticket: str
    name: str
    requests: list[str]
    started: float
    repository: str
    profile: str | None
    queued_seconds: float
    lease: Lease | None = None  # while the worker has it
    concluded: bool = False  # the lease is over, and the log and the result are final


class Attempt:
    def __init__(self, folder: JobFolder, record: Record) -> None:
        self.folder = folder
        self.record = record
        self.progress = Progress()
        self.cancel: Cancel | None = None
        self.log = log.bind(job=record.job, ticket=record.ticket)
        self.has_devices = record.lease is not None or record.concluded  # set aside, or granted
        self.nudged = asyncio.Event()  # it may be able to get, or have to give back, its devices
        self.vacated = asyncio.Event()  # it has no containers or devices any more
        self._worker: asyncio.StreamWriter | None = None

    @classmethod
    def create(cls, jobs: Path, assignment: Assignment) -> Self:
        record = Record(
            job=assignment.job,
            ticket=assignment.ticket,
            name=assignment.name,
            requests=assignment.resources.devices,
            started=time.time(),
            repository=assignment.contexts["github"]["repository"],
            profile=assignment.resources.profile,
            queued_seconds=assignment.queued_seconds,
        )
        return cls(JobFolder(jobs / assignment.ticket), record)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        folder = JobFolder(path)
        try:
            return cls(folder, Record.model_validate_json(folder.record.read_bytes()))
        except (OSError, ValidationError):
            return None

    @property
    def reported(self) -> Progress:
        """To the hub, READY means that it has yet to take devices that look free."""
        match self.progress.phase, self.has_devices:
            case Phase.WORKING, False:
                return Progress(phase=Phase.READY)
            case Phase.READY, True:
                return Progress()
        return self.progress

    def view(self, host: str) -> dict[str, Any]:
        """As much of the hub's view of the job as the host knows."""
        halted = self.progress.phase is Phase.HALTED
        return {
            "id": self.record.job,
            "run": self.record.job.partition(".")[0],
            "name": self.record.name,
            "state": JobState.HALTED if halted else JobState.RUNNING,
            "host": host,
            "reason": self.progress.detail or None,
            "started_at": self.record.started,
            "halted_until": self.progress.until,
        }

    def save(self) -> None:
        self.folder.path.mkdir(mode=0o700, exist_ok=True)
        self.folder.log.touch()
        write_whole(self.folder.record, self.record.model_dump_json())

    async def follow(self, assignment: Assignment | None) -> AsyncIterator[Progress | None]:
        """The worker's reports, and None when its spool grows, until it exits."""
        with suppress(OSError, asyncio.IncompleteReadError):
            with socket_address(self.folder.control) as address:
                reader, self._worker = await asyncio.open_unix_connection(address)
            try:
                self.tell(Instruction(assignment=assignment))
                self.tell(Instruction(lease=self.record.lease, cancel=self.cancel))
                while True:
                    line = (await reader.readuntil()).strip()
                    yield Progress.model_validate_json(line) if line else None
            finally:
                self._worker.close()
                self._worker = None

    def tell(self, instruction: Instruction) -> None:
        if self._worker and not self._worker.is_closing():
            self._worker.write(instruction.model_dump_json().encode() + b"\n")

    def stop(self, cancel: Cancel) -> None:
        if self.cancel and self.cancel.count >= cancel.count:
            return
        self.cancel = cancel
        self.log.info("job_cancelling", reason=cancel.reason)
        self.tell(Instruction(cancel=cancel))

    def grant(self, lease: Lease) -> None:
        self.record = self.record.model_copy(update={"lease": lease})
        self.save()
        self.progress = Progress()
        self.log.info("job_leased", devices=lease.devices)
        self.tell(Instruction(lease=lease))

    def book_to(self, repository: str) -> None:
        self.record = self.record.model_copy(update={"repository": repository})
        with suppress(OSError):
            self.save()

    def conclude(self, result: Result, lines: Sequence[tuple[Kind, str]]) -> None:
        """A full disk loses these lines. The result still reaches the hub, from memory."""
        self.record = self.record.model_copy(update={"lease": None, "concluded": True})
        with suppress(OSError):
            if not self.folder.result.exists():  # the worker may have died in mid-frame
                cut_to_whole_frames(self.folder.log)
            with closing(Spool(self.folder.log, Masker(), sys.maxsize, lambda: None)) as spool:
                for kind, line in lines:
                    spool.say(kind, line)
            write_whole(self.folder.result, result.model_dump_json())
            self.save()

    def result(self) -> Result:
        """Call once the worker has exited."""
        with suppress(OSError):
            if said := self.folder.worker_log.read_text(errors="replace").strip():
                self.log.warning("worker_output", output=said[-8000:])
        with suppress(OSError, ValidationError):
            return Result.model_validate_json(self.folder.result.read_bytes())
        if self.record.started < time.time() - time.clock_gettime(time.CLOCK_BOOTTIME):
            return Result.failure(Cause.HOST_LOST, "the host rebooted")
        if self.folder.is_disk_full():
            return Result.failure(
                Cause.DISK, "the host's disk is full. Free some space under state_dir."
            )
        return Result.failure(
            Cause.HOST_LOST, "its worker process died. The daemon's log may say why."
        )
