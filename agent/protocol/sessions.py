"""A session joins a client to a job's worker, through the hub: a shell, a command or a request.

The client's first message is a `SessionRequest`. After that, each message is a tag and its data.
"""

from enum import IntEnum

CHUNK_BYTES = 64 << 10


class Tag(IntEnum):
    DATA = 1  # standard input one way, standard output the other
    END_OF_INPUT = 2
    RESIZE = 3  # rows and columns, as JSON
    ERRORS = 4  # standard error
    NOTICE = 5  # a line from the agent, for the person
    READY = 6  # the process has started
    EXIT = 7  # JSON: `status`, and `message`, `error` or `verdict`


def tagged(tag: Tag, data: bytes = b"") -> bytes:
    return bytes([tag]) + data
