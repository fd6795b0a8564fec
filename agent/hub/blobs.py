"""Snapshots, caches, artifacts and the bulk of logs, in a folder or in S3."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from agent.protocol.errors import UnreachableError, UsageError

if TYPE_CHECKING:
    from obstore.store import ClientConfig

PART_BYTES = 8 << 20


class Blobs:
    """A missing blob is a FileNotFoundError, and a store that fails is an UnreachableError."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    @classmethod
    def at(cls, location: str) -> Self:
        """A folder, or s3://BUCKET/PREFIX with the usual AWS_ variables."""
        try:
            if "://" not in location:
                return cls.in_folder(Path(location).expanduser())
            options: ClientConfig = {
                "timeout": timedelta(hours=6),  # for a whole download, which can be gigabytes
                # Giving any option makes the library overlook this variable.
                "allow_http": os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("true", "1"),
            }
            return cls(from_url(location, client_options=options))
        except (OSError, ValueError, BaseError) as error:
            raise UsageError(f"Cannot use {location} as hub.blobs: {_gist(error)}") from None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(LocalStore(folder, automatic_cleanup=True))

    async def put(self, key: str, data: bytes | AsyncIterable[bytes]) -> None:
        """The blob appears whole or not at all."""
        with _translated():
            await self._store.put_async(key, data, chunk_size=PART_BYTES, max_concurrency=2)

    async def get(self, key: str) -> bytes:
        with _translated():
            return bytes(await (await self._store.get_async(key)).bytes_async())

    async def stream(self, key: str) -> AsyncIterator[bytes]:
        """Raises FileNotFoundError here, not at the first chunk."""
        if isinstance(self._store, LocalStore):  # its own stream changes threads for each 8 KiB
            return _read(Path(self._store.prefix or "/", key).open("rb"))

        async def chunks() -> AsyncIterator[bytes]:
            with _translated():
                async for chunk in blob.stream(min_chunk_size=1 << 20):
                    yield bytes(chunk)

        with _translated():
            blob = await self._store.get_async(key)
        return chunks()

    async def list(self, prefix: str, before: float = float("inf")) -> list[str]:
        with _translated():
            found = await self._store.list(prefix).collect_async()
        return [blob["path"] for blob in found if blob["last_modified"].timestamp() < before]

    async def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError), _translated():
                await self._store.delete_async(key)

    async def remove_drafts(self, before: float) -> None:
        """A hub that dies in mid-upload leaves KEY#1 in a folder, and listings do not show it."""

        def remove(folder: Path) -> None:
            for draft in folder.rglob("*#[0-9]"):
                with suppress(FileNotFoundError):
                    if draft.stat().st_mtime < before:
                        draft.unlink()

        if isinstance(self._store, LocalStore) and self._store.prefix:
            with suppress(FileNotFoundError):  # a folder that another hub has just emptied
                await asyncio.to_thread(remove, self._store.prefix)


async def _read(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, 1 << 20):
            yield chunk


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise UnreachableError(f"The hub cannot use its blob store: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0]


async def limited(chunks: AsyncIterable[bytes], limit: int, what: str) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > limit:
            raise UsageError(f"{what} may hold {limit:,} bytes, and this one holds more.")
        yield chunk
