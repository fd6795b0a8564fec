"""Which submodules a repository has, from what git says of its index and its `.gitmodules`."""

import os
import re
from typing import NamedTuple

# A snapshot's `.git` says here what is in the snapshot, since one serves every checkout of a run.
MANIFEST = "fleet-snapshot.json"


class Submodule(NamedTuple):
    path: str
    commit: str
    url: str  # empty if `.gitmodules` has none for it
    is_updated: bool  # not `update = none`


def parse_submodules(index: bytes, config: bytes) -> list[Submodule]:
    """Reads the output of `ls-files -z --stage` and of `config -z --list`."""
    settings = dict(entry.partition("\n")[::2] for entry in os.fsdecode(config).split("\0"))
    sections = {
        path.rstrip("/"): key.removesuffix(".path")
        for key, path in settings.items()
        if key.endswith(".path")
    }
    return [
        Submodule(
            path,
            commit,
            url=settings.get(f"{sections.get(path)}.url", ""),
            is_updated=settings.get(f"{sections.get(path)}.update") != "none",
        )
        for commit, path in re.findall("(?:^|\0)160000 ([0-9a-f]+) 0\t([^\0]+)", os.fsdecode(index))
    ]
