"""Snapshots, caches, artifacts and the bulk of logs, in a folder or in S3."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

from obstore.store import LocalStore, ObjectStore

from agent.protocol.errors import UsageError

PART_BYTES = 8 << 20


class Blobs:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    @classmethod
    def in_folder(cls, folder: Path) -> "Blobs":
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(LocalStore(folder, automatic_cleanup=True))

    async def put(self, key: str, data: bytes | AsyncIterable[bytes]) -> None:
        """The blob appears whole or not at all."""
        await self._store.put_async(key, data, chunk_size=PART_BYTES, max_concurrency=2)

    async def get(self, key: str) -> bytes:
        return bytes(await (await self._store.get_async(key)).bytes_async())

    async def stream(self, key: str) -> AsyncIterator[bytes]:
        """Raises FileNotFoundError here, not at the first chunk."""
        chunks = (await self._store.get_async(key)).stream(min_chunk_size=1 << 20)
        return (bytes(chunk) async for chunk in chunks)

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                await self._store.delete_async(key)


async def limited(chunks: AsyncIterable[bytes], limit: int, what: str) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > limit:
            raise UsageError(f"{what} may hold {limit:,} bytes, and this one holds more.")
        yield chunk
