"""The releases of Node that the agent supplies, and the folder where a host keeps them."""

import os
import shutil
import tarfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from agent.worker.downloads import Download, Shelf, architecture

RETRY_MINUTES = 60


class Release(NamedTuple):
    version: str
    sha256: Mapping[str, str]  # of its .tar.gz, by architecture, as in its SHASUMS256.txt


RELEASES = {
    20: Release(
        "v20.20.2",
        {
            "x64": "19e56f0825510207dd904f087fe52faa0a4eb6b2aab5f0ea7a33830d04888b8b",
            "arm64": "47ef73d543ecf6eb19435f6c03a0ac4809b3bf0dd6b26c7c571efc2a6572a74d",
        },
    ),
    24: Release(
        "v24.19.0",
        {
            "x64": "f625d97cd707df4ff96254916fbc5ff014f09c09effe5a1e0ca8f6d41a8789d4",
            "arm64": "d28c8a5bf0a808f0ed434a1dce8c54ae98f0371c0bd86ac58abc613f73e6643f",
        },
    ),
}


class Downloads(Shelf):
    """Each folder of `ready` holds just `node`."""

    def __init__(self, folder: Path, base_url: str) -> None:
        super().__init__(folder, "actions.node_url", RETRY_MINUTES)
        self._base_url = base_url.rstrip("/")

    async def get(self, release: Release, report: Callable[[str], None]) -> None:
        version, machine = release.version, architecture()
        name = f"node-{version}-linux-{machine}"
        url = f"{self._base_url}/{version}/{name}.tar.gz"
        unpack = partial(_extract, f"{name}/bin/node")
        await self.stock(Download("Node", version, url, release.sha256[machine], unpack), report)


def _extract(member: str, archive: IO[bytes], folder: Path) -> None:
    with tarfile.open(fileobj=archive, mode="r|gz") as tar, (folder / "node").open("wb") as target:
        source = tar.extractfile(next(entry for entry in tar if entry.name == member))
        assert source
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
    (folder / "node").chmod(0o755)
