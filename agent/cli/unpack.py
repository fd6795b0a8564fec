"""Unpacks what a job has packed. A job is untrusted, and this runs as the person who asked."""

import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from agent.protocol.errors import AgentError


def unpack(archive: IO[bytes], name: str, target: Path) -> None:
    """The tar's `name`, and all below it, becomes `target`. Nothing is written anywhere else."""
    root = target.parent.resolve() / target.name  # an earlier copy may have left a link there
    name = "" if name == "." else name

    def place(member: str) -> Path:
        path = PurePosixPath(member)
        if ".." in path.parts or not path.is_relative_to(name):
            raise AgentError(f"The job sent {member!r}, which was not asked for.")
        inside = root / path.relative_to(name)
        if inside != root and not inside.parent.resolve().is_relative_to(root):
            raise AgentError(f"The job sent {member!r}, which a link leads out of {target}.")
        return inside

    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                path = place(member.name)
                if member.isdir():
                    if path.is_symlink():
                        path.unlink()
                    path.mkdir(exist_ok=True)
                elif member.issym():
                    path.unlink(missing_ok=True)
                    path.symlink_to(member.linkname)
                elif content := tar.extractfile(member):
                    path.unlink(missing_ok=True)
                    path.touch(mode=member.mode & 0o777 | 0o600, exist_ok=False)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file, 1 << 20)
    except (OSError, KeyError, tarfile.TarError) as error:
        raise AgentError(f"Cannot unpack into {target}: {error}") from None
