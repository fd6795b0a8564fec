"""Slow work that a job does side by side, and that several of its parts may ask for."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from agent.protocol.errors import AgentError

T = TypeVar("T")


class Once(Generic[T]):
    """Keeps each result, and each failure. Work that was cancelled is done again."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, T | AgentError] = {}
        self._locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        async with self._locks[key]:
            if key not in self._outcomes:
                try:
                    self._outcomes[key] = await work()
                except AgentError as error:
                    self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], AgentError):
            raise outcome
        return outcome


async def together(*works: Coroutine[Any, Any, object]) -> None:
    """The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for work in works:
                tasks.create_task(work)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
