"""The one asyncio idiom that hub, daemon and worker all need."""

import asyncio
from contextlib import suppress


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether the event was set in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
