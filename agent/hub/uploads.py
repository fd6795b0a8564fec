"""Takes a cache or an artifact from a worker to the blob store."""

from collections.abc import AsyncIterable, AsyncIterator, Callable

from agent.hub.blobs import Blobs, limited
from agent.protocol.errors import UnreachableError, UsageError

DAY = 86400
_PIECE_BYTES = 2 << 20  # each hand-over to the store crosses threads


async def receive(
    blobs: Blobs,
    key: str,
    chunks: AsyncIterable[bytes],
    limit: int,
    what: str,
    watch: Callable[[bytes], None] | None = None,
) -> int:
    """Returns the size. Nothing is stored unless the stream comes to its proper end."""
    size = 0

    async def pieces() -> AsyncIterator[bytes]:
        nonlocal size
        gathered, sent = [], 0
        async for chunk in limited(chunks, limit, what):
            if watch:
                watch(chunk)
            gathered.append(chunk)
            if (size := size + len(chunk)) - sent >= _PIECE_BYTES:
                yield b"".join(gathered)
                gathered, sent = [], size
        yield b"".join(gathered)

    try:
        await blobs.put(key, pieces())
    except UnreachableError as error:  # a refusal, or the worker would send it again and again
        raise UsageError(str(error)) from error
    return size
