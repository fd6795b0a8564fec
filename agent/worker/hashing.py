"""`hashFiles`: the SHA-256 of the files' SHA-256 digests, in the order that GitHub visits them."""

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from agent.protocol.errors import JobError
from agent.worker.folder import HOME, JobFolder
from agent.workflow.expressions import Value, to_text
from agent.workflow.globs import Globs

MAX_SECONDS = 120  # as on GitHub
_FOLLOW = "--follow-symbolic-links"


def hash_files(folder: JobFolder, workspace: str, *patterns: Value) -> str:
    lines = [to_text(pattern) for pattern in patterns]
    follow = lines[0].startswith("--")
    if follow and lines.pop(0).lower() != _FOLLOW:
        raise JobError(f"hashFiles has only one option, {_FOLLOW}.")
    globs = Globs("\n".join(lines), workspace, HOME, descendants=True)
    search = _Search(folder, globs, follow)
    total, found = hashlib.sha256(), False
    for root in globs.roots:
        # Only what is in the workspace counts, wherever a pattern starts.
        if (shared := posixpath.commonpath([root, workspace])) in (root, workspace):
            for path in search.files(root if shared == workspace else workspace):
                total.update(search.digest(path))
                found = True
    return total.hexdigest() if found else ""


class _Entry(NamedTuple):
    path: str
    is_folder: bool
    is_link: bool
    above: tuple[tuple[int, int], ...]  # the folders that led to it, so that a loop is noticed


class _Search:
    def __init__(self, folder: JobFolder, globs: Globs, follow: bool) -> None:
        self._folder = folder
        self._globs = globs
        self._follow = follow
        self._deadline = time.monotonic() + MAX_SECONDS

    def files(self, root: str) -> Iterator[str]:
        """Depth first, and by the bytes of their names."""
        pending = [e for e in self._entries(posixpath.dirname(root), ()) if e.path == root]
        while pending:
            self._check_time()
            path, is_folder, is_link, above = pending.pop()
            enters = (is_folder or (is_link and self._follow)) and self._globs.reach_into(path)
            if not enters and not self._globs.matches(path, is_folder=False):
                continue
            if (status := self._status(path)) is None:
                if is_link and not self._follow:
                    raise JobError(
                        f"hashFiles cannot read {path}: it is a link that is broken, or that leads "
                        "out of the job's folders. Leave it out with a `!` pattern."
                    )
            elif stat.S_ISREG(status.st_mode):
                if self._globs.matches(path, is_folder=False):
                    yield path
            elif enters and (identity := (status.st_dev, status.st_ino)) not in above:
                pending += reversed(self._entries(path, (*above, identity)))

    def digest(self, path: str) -> bytes:
        if (file := self._folder.open(path)) is None:
            raise JobError(
                f"{path} went away while hashFiles was reading. Wait for what changes it."
            )
        digest = hashlib.sha256()
        with file:
            while chunk := file.read(1 << 18):
                digest.update(chunk)
                self._check_time()
        return digest.digest()

    def _entries(self, path: str, above: tuple[tuple[int, int], ...]) -> list[_Entry]:
        if (handle := self._folder.locate(path)) is None:
            return []
        try:
            with os.scandir(f"/proc/self/fd/{handle}") as listing:
                return [
                    _Entry(
                        f"{path}/{e.name}", e.is_dir(follow_symlinks=False), e.is_symlink(), above
                    )
                    for e in sorted(listing, key=lambda entry: os.fsencode(entry.name))
                ]
        except NotADirectoryError:
            return []
        except PermissionError:
            raise JobError(f"The agent's user may not list {path}. Make it readable.") from None
        finally:
            os.close(handle)

    def _status(self, path: str) -> os.stat_result | None:
        if (handle := self._folder.locate(path)) is None:
            return None
        try:
            return os.fstat(handle)
        finally:
            os.close(handle)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise JobError(f"hashFiles took over {MAX_SECONDS} seconds. Give it fewer files.")
