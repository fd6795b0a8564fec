"""Takes secrets out of this process's command line, which every user can read with `ps`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ARG_START = 45  # the place of this field in /proc/self/stat, counted from after the name


def hide(secrets: Iterable[tuple[str, str]]) -> None:
    """A standalone daemon and its workers are forks, and would keep `--secret K=V` for hours."""
    shown = hidden = Path("/proc/self/cmdline").read_bytes()
    for name, value in secrets:
        key, secret = os.fsencode(f"{name}="), os.fsencode(value)
        hidden = hidden.replace(key + secret + b"\0", key + b"*" * len(secret) + b"\0")
    if hidden != shown:
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), hidden, start)
