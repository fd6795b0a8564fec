"""Unpacks an artifact on the user's machine. A job made it, so nothing in it is trusted.

It goes into a folder of our own making, and only as plain files, so no path can lead out.
"""

import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from agent.protocol.archives import Decompressor
from agent.protocol.errors import AgentError, UsageError

_BUFFER_BYTES = 1 << 18
_MAX_HEADER_BYTES = 1 << 16  # of a long name, which tarfile reads whole


def new_folder(parent: Path, name: str) -> Path:
    if os.path.lexists(target := parent / _relative(name)):
        raise UsageError(f"{target} already exists. Remove it, or download to another folder.")
    return target


def extract(parts: Iterable[Iterable[bytes]], target: Path) -> None:
    """The folder appears whole or not at all. A later part's files replace an earlier one's."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".artifact-", dir=target.parent) as scratch:
            (draft := Path(scratch, "files")).mkdir()
            for part in parts:
                _extract_part(io.BufferedReader(_Decompressed(part), _BUFFER_BYTES), draft)
            draft.rename(target)
    except (OSError, ValueError, RecursionError, tarfile.TarError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise AgentError(f"Cannot unpack into {target}: {cause}.") from None


def _extract_part(stream: io.BufferedReader, folder: Path) -> None:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or memory grows with each
            if member.isdir():
                continue
            if not (member.isreg() or member.islnk()):
                raise tarfile.TarError(f"'{member.name}' is not a plain file")
            (path := folder / _relative(member.name)).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if member.islnk():
                path.hardlink_to(folder / _relative(member.linkname))
                continue
            if member.size > _BUFFER_BYTES and member.size > shutil.disk_usage(folder).free:
                raise tarfile.TarError(f"there is no room for the {member.size:,} bytes of a file")
            mode = 0o777 if member.mode & 0o100 else 0o666
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
    while stream.read(_BUFFER_BYTES):  # the checksum is at the very end
        pass


def _relative(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise AgentError(f"The artifact is refused: '{name}' would be outside its folder.")
    return path


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Member":
        member = super().frombuf(buf, encoding, errors)
        if member.size < 0 or (member.size > _MAX_HEADER_BYTES and not member.isreg()):
            raise tarfile.TarError(f"the header '{member.name}' has {member.size:,} bytes")
        return member


class _Decompressed(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._pieces = self._decompress(chunks)
        self._rest = memoryview(b"")

    @staticmethod
    def _decompress(chunks: Iterable[bytes]) -> Iterator[bytes]:
        decompressor = Decompressor()
        for chunk in chunks:
            yield from decompressor.feed(chunk)
        decompressor.finish()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
