"""This user may do what a daemon has to."""

import os
import shutil
import stat
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from agent.config import Settings
from agent.host.doctor.findings import Finding, error, ok, warning
from agent.protocol.places import TOKEN


async def check(settings: Settings) -> AsyncIterator[Finding]:
    for folder, use, remedy in (
        (settings.state_dir, "its state", "or set state_dir to a folder of this user's"),
        (settings.host.root / "run/lock", "device locks", "or give that folder mode 1777"),
    ):
        if _may_fill(folder):
            yield ok(f"{folder} is writable.")
        else:
            yield error(
                f"This user cannot write to {folder}, where the agent keeps {use}.",
                f"Run this as the daemon's user, {remedy}.",
            )

    token = settings.hub.token_file or settings.state_dir / TOKEN
    with suppress(OSError):
        if token.stat().st_mode & stat.S_IROTH:
            yield warning(f"Every user can read {token}.", f"Run `chmod o-r {token}`.")

    for program in ("git", "tar"):
        if not shutil.which(program):
            yield error(f"{program} is not on the PATH, and checkouts need it.", "Install it.")


def _may_fill(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
