"""Keeps a service's state folder for it while it restarts.

`agent run` would otherwise start a daemon of its own there, and lock the service out for as long
as that has work.
"""

import subprocess
from contextlib import suppress
from pathlib import Path

from agent.protocol.errors import BusyError

_FILE = "service"


def stake(state_dir: Path, unit: str) -> None:
    with suppress(OSError):  # a full disk must not keep the daemon from cleaning up
        (state_dir / _FILE).write_text(unit)


def respect(state_dir: Path) -> None:
    try:
        unit = (state_dir / _FILE).read_text()
        asked = subprocess.run(["systemctl", "is-enabled", unit], capture_output=True, check=False)
    except OSError:
        return
    if asked.returncode == 0:
        raise BusyError(
            f"{state_dir} belongs to {unit}, which is not running. See `systemctl status {unit}`."
        )
