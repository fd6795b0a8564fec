"""A container's memory, from its cgroup. The engine tells of no peak, nor a step's OOM kill."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Self

_ROOT = Path("/sys/fs/cgroup")


class MemoryGauge:
    """Reads nothing where the cgroup is hidden from us."""

    def __init__(self, peak: Path | None = None, events: Path | None = None) -> None:
        self._peak = peak
        self._events = events

    @classmethod
    def of(cls, pid: int) -> Self:
        groups = _read(Path(f"/proc/{pid}/cgroup"))
        if v1 := re.search(r"^\d+:memory:/(.+)", groups, re.MULTILINE):
            folder = _ROOT / "memory" / v1[1]
            return cls(folder / "memory.max_usage_in_bytes", folder / "memory.oom_control")
        if v2 := re.search(r"^0::/(.+)", groups, re.MULTILINE):
            return cls(_ROOT / v2[1] / "memory.peak", _ROOT / v2[1] / "memory.events")
        return cls()

    def peak_bytes(self) -> int | None:
        return int(text) if (text := _read(self._peak)) else None

    def oom_kills(self) -> int:
        match = re.search(r"^oom_kill (\d+)", _read(self._events), re.MULTILINE)
        return int(match[1]) if match else 0


def _read(file: Path | None) -> str:
    with suppress(OSError):
        return file.read_text() if file else ""
    return ""
