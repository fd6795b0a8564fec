"""The folders in state_dir that jobs can download again: git mirrors, and builds of Node."""

import secrets
from contextlib import suppress
from pathlib import Path

from agent.worker.cleanup import remove_tree

# The file that marks each kind of folder, and those in it that any use of it reads or writes.
_KINDS = {"mirrors/*/lock": "*/objects/pack/*.idx", "node/ready/*/node": "node"}
_CHECKOUT = ".checkout-"  # a job's files, which can have any name
_TRASH = "trash"


def last_uses(state_dir: Path) -> dict[Path, float]:
    """File systems usually note a read once a day, which is close enough for an order."""
    found = {}
    for sign, used in _KINDS.items():
        for file in state_dir.glob(sign):
            if file.parent.name.startswith(_CHECKOUT):
                continue
            with suppress(OSError):
                times = [path.stat() for path in (file, *file.parent.glob(used))]
                found[file.parent] = max(max(t.st_atime, t.st_mtime) for t in times)
    return found


async def remove(state_dir: Path, folder: Path) -> None:
    """It is out of sight before the first wait, so no job finds half of it."""
    trash = state_dir / _TRASH
    if trash.exists():  # a daemon was stopped halfway through it
        folder.rename(trash / secrets.token_hex(4))
    else:
        folder.rename(trash)  # a full disk has no room for a new folder
    await remove_tree(trash)
