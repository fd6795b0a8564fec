"""A job's log, masked and capped, on its way to the disk."""

import os
from collections.abc import Callable
from pathlib import Path

from agent.protocol import frames
from agent.protocol.frames import Kind, StepMark
from agent.worker.masking import Masker

MAX_MESSAGE_BYTES = 64 << 10
# The agent's own lines may pass the cap by this much, so that a flooded log still has its ending.
RESERVE_BYTES = 1 << 20
_OUTPUT_BYTES = frames.MAX_BYTES // 4


class Spool:
    """Never raises: a job with a full disk must still be able to stop and clean up."""

    def __init__(self, path: Path, masker: Masker, limit: int, grown: Callable[[], None]) -> None:
        self.masker = masker
        self.heard = False  # set by any output, for a watcher to clear
        self.failure: OSError | None = None
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._limit = limit
        self.size = os.fstat(self._fd).st_size
        self._capped = False
        self._noted: set[str] = set()
        self._grown = grown

    def output(self, masked: bytes) -> None:
        """What a step printed, once it has been through one of the masker's streams."""
        self.heard = True
        if self._capped:
            return
        room = max(0, self._limit - self.size)
        for start in range(0, min(len(masked), room), _OUTPUT_BYTES):
            self._append(Kind.OUTPUT, masked[start : min(start + _OUTPUT_BYTES, room)])
        if len(masked) <= room:
            return
        self._capped = True
        self.warning(
            f"The log has reached its limit of {self._limit:,} bytes (jobs.max_log_size). "
            "The job goes on, and the rest of its output is dropped."
        )

    def say(self, kind: Kind, text: str) -> None:
        self.heard = True
        if self.size <= self._limit + RESERVE_BYTES:
            self._append(kind, self.masker.mask(text.encode(errors="replace"))[:MAX_MESSAGE_BYTES])

    def mark(self, mark: StepMark) -> None:
        """It holds nothing of the job's, and a secret as short as "1" must not garble it."""
        self._append(Kind.STEP_MARK, mark.encode())

    def note(self, text: str) -> None:
        self.say(Kind.NOTE, text)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.note(text)

    def warning(self, text: str) -> None:
        self.say(Kind.WARNING, text)

    def error(self, text: str) -> None:
        self.say(Kind.ERROR, text)

    def masked(self, text: str) -> str:
        return self.masker.mask(text.encode(errors="replace")).decode(errors="replace")

    def _append(self, kind: Kind, data: bytes) -> None:
        frame = memoryview(frames.encode(kind, data))
        try:
            written = 0
            while written < len(frame):
                written += os.write(self._fd, frame[written:])
        except OSError as error:
            os.ftruncate(self._fd, self.size)  # half a frame would garble all that follows
            self.failure = error
            return
        self.size += len(frame)
        self._grown()

    def close(self) -> None:
        os.close(self._fd)


def cut_to_whole_frames(path: Path) -> None:
    with path.open("r+b") as spool:
        whole = 0
        while length := frames.whole_length(os.pread(spool.fileno(), frames.MAX_BYTES, whole)):
            whole += length
        spool.truncate(whole)
