"""Compressed transfers between a job and the hub. If the hub goes away, they start again."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import zstandard

from agent.protocol.archives import Decompressor
from agent.protocol.messages import Message
from agent.uplink import persistently
from agent.worker import transfer
from agent.worker.invocation import Invocation

_LEVEL = 3
_MAX_THREADS = 4
_BYTES_PER_THREAD = 2 << 20  # zstd's own choice takes three times the memory


def route(step: Invocation, path: str) -> str:
    return f"/attempts/{step.site.assignment.ticket}/{path}"


async def ask(step: Invocation, method: str, path: str, message: Message | None = None) -> Any:
    return await persistently(lambda: step.site.hub.call(method, route(step, path), message))


async def place(
    step: Invocation, tar: AsyncGenerator[bytes, None], folder: str, *, fresh: bool = True
) -> None:
    async with aclosing(tar):
        await transfer.unpack(step.containers, tar, folder, fresh=fresh)


async def download(step: Invocation, path: str, folder: str, *, fresh: bool = True) -> None:
    async def attempt() -> None:
        async with step.site.hub.request("GET", route(step, path)) as response:
            await place(step, _decompressed(response.content.iter_any()), folder, fresh=fresh)

    await persistently(attempt)


async def _decompressed(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    decompressor = Decompressor()
    async for chunk in chunks:
        for piece in decompressor.feed(chunk):
            yield piece
    decompressor.finish()


async def upload(
    step: Invocation,
    path: str,
    about: Message,
    folder: str,
    paths: Sequence[str],
    *,
    faithful: bool,
) -> Any:
    """The hub's answer. The request is ended only once `tar` has succeeded, and else broken off."""

    async def attempt() -> Any:
        zstd = _compressor().compressobj()
        queue: asyncio.Queue[bytes | None] = asyncio.Queue(2)

        async def compress(chunk: bytes) -> None:
            if compressed := await asyncio.to_thread(zstd.compress, chunk):
                await queue.put(compressed)

        async def body() -> AsyncIterator[bytes]:
            while (chunk := await queue.get()) is not None:
                yield chunk

        # Not PUT: aiohttp repeats that on a stale connection, with what is left of the body.
        query = {"about": about.model_dump_json()}
        request = step.site.hub.call("POST", route(step, path), params=query, data=body())
        try:
            async with asyncio.TaskGroup() as tasks:
                answer = tasks.create_task(request)
                await transfer.pack(step.containers, folder, paths, compress, faithful=faithful)
                await queue.put(await asyncio.to_thread(zstd.flush))
                await queue.put(None)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return answer.result()

    return await persistently(attempt)


def _compressor() -> zstandard.ZstdCompressor:
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, threads=threads, job_size=_BYTES_PER_THREAD, write_checksum=True
    )
    return zstandard.ZstdCompressor(compression_params=parameters)
