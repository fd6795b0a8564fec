"""The format of a job's log, the same in the worker's spool, the hub's store and on the wire.

A log is a sequence of frames: a kind, a length, a time, and that many bytes. Frames keep what the
agent says apart from what a job prints, so neither has to be escaped or can be forged.
"""

import struct
import time
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Self

HEADER = struct.Struct("!BId")
MAX_BYTES = 4 << 20  # no stored frame is larger


class Kind(IntEnum):
    OUTPUT = 1  # bytes that a step wrote
    STEP = 2  # a step begins; its name
    NOTE = 3
    WARNING = 4
    ERROR = 5
    GROUP = 6  # the title of a `::group::`
    HALT = 7  # the job has halted; why, and how to connect
    STEP_MARK = 8  # for a forge, which shows each step apart: a `StepMark`

    # Never stored: the hub adds these when it streams the logs of a run.
    JOB = 100  # a job as JSON; the frames that follow are from its log
    END = 101  # the result as JSON
    KEEP_ALIVE = 102


class Frame(NamedTuple):
    kind: int  # a reader skips a kind that it does not know
    time: float
    data: bytes

    @property
    def size(self) -> int:
        return HEADER.size + len(self.data)


class StepMark(NamedTuple):
    """One of the job's own steps begins, or has ended. Pre and post stages lie outside them all."""

    position: int
    conclusion: str = ""  # as in the `steps` context, once it has ended

    def encode(self) -> bytes:
        return f"{self.position} {self.conclusion}".encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        position, conclusion = data.decode().split(" ")
        return cls(int(position), conclusion)


def encode(kind: Kind, data: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(data), time.time()) + data


def whole_length(data: bytes) -> int:
    """How much of `data` is complete frames."""
    end = 0
    while end + HEADER.size <= len(data):
        following = end + HEADER.size + HEADER.unpack_from(data, end)[1]
        if following > len(data):
            break
        end = following
    return end


def decode(data: bytes) -> Iterator[Frame]:
    """The frames in `data`, which must end where a frame does."""
    start = 0
    while start < len(data):
        kind, length, at = HEADER.unpack_from(data, start)
        start += HEADER.size + length
        yield Frame(kind, at, data[start - length : start])
