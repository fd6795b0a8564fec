"""`actions/checkout`."""

from collections.abc import AsyncIterator

import zstandard

from agent.worker.invocation import Invocation
from agent.worker.transfer import unpack


async def checkout(step: Invocation) -> None:
    site = step.site

    async def snapshot() -> AsyncIterator[bytes]:
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        path = f"/attempts/{site.assignment.ticket}/snapshot"
        async with site.hub.request("GET", path) as response:
            async for chunk in response.content.iter_any():
                yield decompressor.decompress(chunk)

    await unpack(step.containers, snapshot(), site.workspace)
