"""A job's folder on the host. The daemon and the worker both know this layout.

jobs/TICKET/         mode 0700, which keeps the host's other users out
  record.json        what the daemon needs to adopt the job after a restart
  control.sock       the worker listens here
  log                the spool
  result.json        the worker's last act
  worker.log         the worker's own standard error
  pipes/             read-only in the job
  mounts/            the job's to change, so nothing in it can be trusted
"""

import errno
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from agent.containers.launcher import PIPES
from agent.protocol.errors import JobError

WORK = "/__w"
TEMP = f"{WORK}/_temp"
TOOL_CACHE = f"{WORK}/_tool"
STEPS = "/__steps"
HOME = "/github/home"
_MOUNTS = {WORK: "work", STEPS: "steps", HOME: "home"}
_MAX_LINKS = 40
_FULL_DISK_BYTES = 1 << 20


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old content or the new, whenever the writer is killed."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.rename(path)


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "record.json"

    @property
    def control(self) -> Path:
        return self.path / "control.sock"

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def worker_log(self) -> Path:
        return self.path / "worker.log"

    @property
    def pipes(self) -> Path:
        return self.path / "pipes"

    @property
    def mounts(self) -> Path:
        return self.path / "mounts"

    def is_disk_full(self) -> bool:
        return shutil.disk_usage(self.path.parent).free < _FULL_DISK_BYTES

    def create_mounts(self) -> None:
        for name in _MOUNTS.values():
            (self.mounts / name).mkdir(parents=True)
            (self.mounts / name).chmod(0o777)

    def create_pipes(self, container: str) -> Path:
        (pipes := self.pipes / container).mkdir(parents=True)
        pipes.chmod(0o755)
        return pipes

    def binds(self, pipes: Path | None) -> list[str]:
        binds = [f"{self.mounts / name}:{inside}" for inside, name in _MOUNTS.items()]
        return [*binds, f"{pipes}:{PIPES}:ro"] if pipes else binds

    def create_step_file(self, name: str, content: bytes = b"") -> str:
        """Returns its path in the job. The parent is a mount, which the job cannot swap."""
        with open(self.mounts / _MOUNTS[STEPS] / name, "xb") as file:
            os.fchmod(file.fileno(), 0o777)
            file.write(content)
        return f"{STEPS}/{name}"

    def read(self, path: str, limit: int) -> bytes | None:
        """The content of the job's file at `path`; None if there is no regular file."""
        if (file := self.open(path)) is None:
            return None
        with file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise JobError(f"{path} holds {size:,} bytes, and the limit is {limit:,}.")
            return file.read(size)

    def has(self, path: str) -> bool:
        if (handle := self.locate(path)) is not None:
            os.close(handle)
        return handle is not None

    def open(self, path: str) -> BinaryIO | None:
        if (handle := self.locate(path)) is None:
            return None
        try:
            # Look before opening: a FIFO would block us, and a device node is the host's device.
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                return None
            return open(f"/proc/self/fd/{handle}", "rb")
        except PermissionError:
            raise JobError(f"The agent's user may not read {path}. Make it readable.") from None
        finally:
            os.close(handle)

    def locate(self, path: str) -> int | None:
        """An O_PATH descriptor for the job's `path`, or None if it is missing or not in a mount.

        We resolve links ourselves, as the job would see them: the kernel would take them as the
        host's paths.
        """
        for _ in range(_MAX_LINKS):
            inside = PurePosixPath(os.path.normpath(path))
            mount = next((mount for mount in _MOUNTS if inside.is_relative_to(mount)), None)
            if mount is None:
                return None
            match self._walk(mount, inside.relative_to(mount).parts):
                case str(target):
                    path = target
                case handle:
                    return handle
        return None

    def _walk(self, mount: str, parts: tuple[str, ...]) -> int | str | None:
        """A descriptor, or the path to try next where a link is in the way."""
        handle = os.open(self.mounts / _MOUNTS[mount], os.O_PATH)
        for index, part in enumerate(parts):
            parent = handle
            try:
                handle = os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    return None
                raise JobError(
                    f"Cannot read {'/'.join((mount, *parts))}: {error.strerror}."
                ) from None
            finally:
                os.close(parent)
            if stat.S_ISLNK(os.fstat(handle).st_mode):
                target = os.readlink("", dir_fd=handle)
                os.close(handle)
                return os.path.join(mount, *parts[:index], target, *parts[index + 1 :])
        return handle
