"""Keeps two agents on one machine from leasing the same device.

A device is taken while anyone holds a `flock` on its file. A lease begins with the exclusive lock,
which proves that nobody does, and goes on with the shared one, so that the daemon and the job's
worker can each keep it alive. The kernel drops a dead process's lock, and files are never removed.
"""

import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from agent.protocol.errors import AgentError

# Agents hold the exclusive lock for microseconds. Whoever holds it this long is something else.
JOIN_SECONDS = 5.0


class Lock:
    """One holder's share in a lease. A forked child holds it too, until it exits or execs."""

    def __init__(self, files: ExitStack) -> None:
        self._files = files

    def release(self) -> None:
        """Safe to repeat. The devices stay taken while another holder has its share."""
        self._files.close()


def acquire(root: Path, ids: Iterable[str]) -> Lock | None:
    """Begins a lease on all the devices, or on none if one is taken. Never waits."""
    with ExitStack() as files:
        for device in sorted(set(ids)):
            file = _open(_path(root, device), files)
            if not (_try_lock(file, fcntl.LOCK_EX) and _try_lock(file, fcntl.LOCK_SH)):
                return None
        return Lock(files.pop_all())


def join(root: Path, ids: Iterable[str]) -> Lock:
    """Takes a share in a lease that has already begun."""
    deadline = time.monotonic() + JOIN_SECONDS
    with ExitStack() as files:
        for device in sorted(set(ids)):
            path = _path(root, device)
            file = _open(path, files)
            while not _try_lock(file, fcntl.LOCK_SH):
                if time.monotonic() > deadline:
                    raise AgentError(f"Another program has locked {path}. Find it with `lslocks`.")
                time.sleep(0.002)
        return Lock(files.pop_all())


def held_elsewhere(root: Path, ids: Iterable[str]) -> set[str]:
    """Those of the devices that are taken. Leave out your own leases: they count too.

    Looking takes each lock for an instant, in which another agent's `acquire` is refused.
    """
    return {device for device in ids if _is_held(_path(root, device))}


def _is_held(path: Path) -> bool:
    with ExitStack() as files:
        return os.path.lexists(path) and not _try_lock(_open(path, files), fcntl.LOCK_EX)


@cache
def _path(root: Path, device: str) -> Path:
    # No folder of our own, because it would belong to whichever user came first.
    return root / "run/lock" / f"fleet-agent-{device}.lock"


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open(path: Path, files: ExitStack) -> int:
    if not os.path.lexists(path):
        _create(path)
    remedy = "Remove it while no job is running."
    try:
        # Read-only and without O_CREAT: a sticky folder allows no more on another user's file.
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        cause = "it is a link" if path.is_symlink() else error.strerror
        raise AgentError(f"Cannot open the device lock {path}: {cause}. {remedy}") from error
    files.callback(os.close, file)
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise AgentError(f"The device lock {path} is not a plain file. {remedy}")
    return file


def _create(path: Path) -> None:
    folder = path.parent
    try:
        for missing, mode in ((folder.parent, 0o755), (folder, 0o1777)):  # on a simulated host
            with suppress(FileExistsError):
                missing.mkdir()
                missing.chmod(mode)
        # The file gets its name only once every user can read it, whatever our umask is.
        with tempfile.NamedTemporaryFile(dir=folder) as draft, suppress(FileExistsError):
            os.fchmod(draft.fileno(), 0o444)
            os.link(draft.name, path)
    except OSError as error:
        raise AgentError(
            f"Cannot create a device lock in {folder}: {error.strerror}. "
            "Make that folder writable for the agent's user (it usually has mode 1777)."
        ) from error
