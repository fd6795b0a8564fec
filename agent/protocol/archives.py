"""Snapshots, caches and artifacts are each a tar in one zstd frame with a checksum."""

from collections.abc import Iterator

import zstandard

from agent.protocol.errors import JobError

_MAX_WINDOW_BYTES = 32 << 20
_FRAME_PREFIX_BYTES = 5  # enough to tell the size of a frame's header
_BLOCK_HEADER_BYTES = 3
_CHECKSUM_BYTES = 4
_REPEATED_BYTE = 1  # a type of block


class DamagedError(JobError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The stored archive is damaged: {cause}. Check the hub's storage.")


class Decompressor:
    """Gives out 128 KiB at a time, however well the input is compressed.

    zstandard returns all that its input stands for, and 64 KiB can stand for 2 GiB. So we follow
    the headers of the frame's blocks (RFC 8878), and give it one block at a time.
    """

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj()
        self._began = False
        self._due = 0  # bytes until the next header
        self._held = b""  # the start of that header

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        data, self._held = memoryview(self._held + chunk), b""
        try:
            while data:
                self._due = self._due or self._measure(data)
                if not self._due:
                    self._held = bytes(data)
                    return
                piece, data = data[: self._due], data[self._due :]
                self._due -= len(piece)
                if plain := self._zstd.decompress(piece):
                    yield plain
        except zstandard.ZstdError as error:
            raise DamagedError(str(error)) from None

    def finish(self) -> None:
        if not self._zstd.eof:
            raise DamagedError("it ends too soon")

    def _measure(self, data: memoryview) -> int:
        """The size of the frame header or the block that `data` starts with; 0 if unknown."""
        if len(data) < (_BLOCK_HEADER_BYTES if self._began else _FRAME_PREFIX_BYTES):
            return 0
        if not self._began:
            self._began = True
            if data[: len(zstandard.FRAME_HEADER)] != zstandard.FRAME_HEADER:
                raise DamagedError("it is not in zstd's format")
            return zstandard.frame_header_size(bytes(data[:_FRAME_PREFIX_BYTES]))
        header = int.from_bytes(data[:_BLOCK_HEADER_BYTES], "little")
        is_last, kind, size = header & 1, header >> 1 & 3, header >> 3
        content = 1 if kind == _REPEATED_BYTE else size
        return _BLOCK_HEADER_BYTES + content + is_last * _CHECKSUM_BYTES
