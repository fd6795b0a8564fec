"""The little that we do to a tar ourselves, for images whose own `tar` falls short."""

import posixpath
import tarfile
from collections.abc import AsyncIterable, AsyncIterator
from typing import IO

from agent.protocol.errors import JobError

BLOCK = tarfile.BLOCKSIZE
_OWNER, _SIZE, _MTIME, _CHECKSUM = (
    slice(108, 124),
    slice(124, 136),
    slice(136, 148),
    slice(148, 156),
)


async def joined(tars: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """One tar from several in a row, whose end marks would stop a reader after the first."""
    held, due = b"", 0  # the start of a header, and the bytes until the next one
    async for chunk in tars:
        data, kept, start, position = held + chunk, [], 0, due
        while position + BLOCK <= len(data):
            header = data[position : position + BLOCK]
            if header[0]:
                position += BLOCK + -(-_size(header) // BLOCK) * BLOCK
            else:
                kept.append(data[start:position])
                start = position = position + BLOCK
        held, due = data[position:], max(0, position - len(data))
        yield b"".join([*kept, data[start:position]])
    yield bytes(2 * BLOCK)


def _size(header: bytes) -> int:
    field = header[_SIZE]
    if field[0] == 0x80:  # 8 GiB or more
        return int.from_bytes(field[1:])
    if (digits := field.strip(b"\0 ")).strip(b"01234567"):
        raise JobError("The image's `tar` wrote something else than a tar. Install GNU tar in it.")
    return int(digits or b"0", 8)


def adopt(file: IO[bytes], uid: int, gid: int, mtime: int | None) -> set[str]:
    """Gives the members an owner, and a time if there is one. Returns the folders that it omits."""
    folders, omitted = {"", "."}, set()
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # or memory grows with each
                name = posixpath.normpath(member.name)
                if member.ischr() or member.isblk() or name.split("/")[0] in ("", ".."):
                    raise JobError(f"The archive's '{name}' is a device, or is outside its folder.")
                if posixpath.dirname(name) not in folders:
                    omitted.add(posixpath.dirname(name))
                if member.isdir():
                    folders.add(name)
                _rewrite(file, member.offset_data - BLOCK, uid, gid, mtime)
    except tarfile.TarError as error:
        raise JobError(f"The archive is not a whole tar: {error}.") from None
    file.seek(0)
    return omitted


def _rewrite(file: IO[bytes], offset: int, uid: int, gid: int, mtime: int | None) -> None:
    file.seek(offset)
    header = bytearray(file.read(BLOCK))
    # In base 256, which has room for any id.
    header[_OWNER] = b"".join(b"\x80" + number.to_bytes(7) for number in (uid, gid))
    if mtime is not None:
        header[_MTIME] = b"%011o\0" % mtime
    header[_CHECKSUM] = b" " * 8
    header[_CHECKSUM] = b"%06o\0 " % sum(header)
    file.seek(offset)
    file.write(header)
