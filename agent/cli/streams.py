"""The standard streams, however the command was started."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from agent.protocol.errors import AgentError


@contextmanager
def usable_streams() -> Iterator[None]:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed, so the next socket would take its number
            _discard(fd)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _discard(1)  # or Python tries again as it exits
        raise AgentError(f"Cannot write: {error.strerror}. Free some space.") from None


def _discard(fd: int) -> None:
    if (null := os.open(os.devnull, os.O_RDWR)) != fd:
        os.dup2(null, fd)
        os.close(null)
    os.set_inheritable(fd, True)
