"""Calls that may never return, as any call into the driver of a sick device may not."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Reader(Generic[T]):
    """Runs one function on a thread that nobody has to wait for, not even at exit.

    An answer always comes from a run that began after the request. Those who ask during a run
    share the next one, so a function that hangs costs one thread, however often it is asked.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._next: Future[T] | None = None
        self._busy_since: float | None = None
        self._batch: asyncio.Task[T | None] | None = None

    def request(self) -> Future[T]:
        with self._lock:
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # one who gives up cannot cancel it
            if self._busy_since is None:
                self._busy_since = time.monotonic()
                threading.Thread(target=self._serve, name="device-reader", daemon=True).start()
            return self._next

    def read(self, seconds: float) -> Awaitable[T | None]:
        """None if it takes too long, and at once if an earlier run is already overdue."""
        # All who ask in one turn of the event loop share one request.
        self._batch = self._batch or asyncio.create_task(self._answer(seconds))
        return asyncio.shield(self._batch)

    async def _answer(self, seconds: float) -> T | None:
        self._batch = None
        if (since := self._busy_since) and time.monotonic() - since >= seconds:
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self.request())
        return None

    def _serve(self) -> None:
        while future := self._claim():
            try:
                future.set_result(self._function())
            except Exception as error:
                future.set_exception(error)

    def _claim(self) -> Future[T] | None:
        with self._lock:
            future, self._next = self._next, None
            self._busy_since = time.monotonic() if future else None
            return future
