"""What the kernel has said about each PCI slot."""

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent.devices.vendors import BACKENDS
from agent.protocol.health import Signal

KEPT_LINES = 50

_RECORD = re.compile(r"[0-9]+,([0-9]{1,20}),([0-9]{1,20}),[^;]*;(.*)")
_SLOT = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\b")  # an Xid names no function


@dataclass
class _History:
    lines: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=KEPT_LINES))
    # The latest of each kind, so that a job's flood of page faults pushes nothing out.
    signals: dict[Signal, int] = field(default_factory=dict)


class KernelLog:
    """One thread may `catch_up` while another asks. Without the right to read, it stays empty."""

    def __init__(self, root: Path) -> None:
        self.sequence = -1  # of the last line read
        self._path = root / "dev/kmsg"
        self._file: int | None = None
        self._partial = b""
        self._slots: dict[str, _History] = {}

    def catch_up(self) -> None:
        for line in self._new_lines():
            if not (record := _RECORD.match(line)):
                continue
            self.sequence, message = int(record[1]), record[3]
            if slot := _SLOT.search(message):
                history = self._slots.setdefault(slot[0], _History())
                history.lines.append((self.sequence, f"[{int(record[2]) / 1e6:12.6f}] {message}"))
                for backend in BACKENDS.values():
                    if signal := backend.interpret(message):
                        history.signals[signal] = self.sequence

    def lines(self, address: str, after: int = -1) -> tuple[str, ...]:
        """The last lines about a device, as `dmesg` would show them."""
        return tuple(line for at, line in self._history(address).lines.copy() if at > after)

    def signals(self, address: str) -> tuple[Signal, ...]:
        """All since the boot, oldest first."""
        latest = self._history(address).signals.copy()
        return tuple(replace(s, sequence=latest[s]) for s in sorted(latest, key=latest.__getitem__))

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _history(self, address: str) -> _History:
        return self._slots.get(address.rpartition(".")[0]) or _History()

    def _new_lines(self) -> Iterator[str]:
        while True:
            try:
                if self._file is None:
                    self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                chunk = os.read(self._file, 1 << 14)
            except BrokenPipeError:
                continue  # the kernel overwrote lines that we had not read, and moved us on
            except OSError:
                return
            if not chunk:
                return
            whole, _, self._partial = (self._partial + chunk).rpartition(b"\n")
            yield from whole.decode(errors="replace").split("\n")
