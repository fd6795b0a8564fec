"""The asyncio idioms that hub, daemon and worker all need."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether the event was set in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Run these until one ends, then stop the others. Raises what that one raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
