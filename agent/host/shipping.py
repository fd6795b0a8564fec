"""Sends a job's spool to the hub, each byte exactly once."""

import asyncio
import io
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent.protocol import frames
from agent.protocol.http import RefusedError
from agent.protocol.waiting import wait
from agent.uplink import Uplink, persistently

BATCH_BYTES = 4 << 20  # above the largest frame
# A chatty job's lines are sent together, not each in a request and a row of its own.
GATHER_SECONDS = 0.05


class Shipper:
    """The hub's offset is the only cursor, so a restart loses and repeats nothing."""

    def __init__(self, hub: Uplink, ticket: str, spool: Path) -> None:
        self._hub = hub
        self._path = f"/attempts/{ticket}/log"
        self._spool = spool
        self._offset = 0
        self._grown = asyncio.Event()
        self._sending = asyncio.Lock()
        self._sealed = asyncio.Event()

    @property
    def backlog(self) -> int:
        with suppress(FileNotFoundError):
            return max(0, self._spool.stat().st_size - self._offset)
        return 0

    def grew(self) -> None:
        self._grown.set()

    def seal(self) -> None:
        """No more will be written: `run` sends what is left, and returns."""
        self._sealed.set()
        self._grown.set()

    async def run(self) -> None:
        while not self._sealed.is_set():
            await self._grown.wait()
            await wait(self._sealed, GATHER_SECONDS)
            self._grown.clear()
            await self.flush()
        await self.flush()

    async def flush(self) -> None:
        """Send what the spool holds now."""
        async with self._sending:
            # The hub has written the attempt off, or the disk was too full for it to begin.
            with suppress(RefusedError, FileNotFoundError):
                size = self._spool.stat().st_size
                while self._offset < size and (batch := self._next_batch()):
                    self._offset = await persistently(partial(self._send, batch))

    def _next_batch(self) -> bytes:
        with self._spool.open("rb") as spool:
            spool.seek(self._offset)
            data = spool.read(BATCH_BYTES)
        return data[: frames.whole_length(data)]

    async def _send(self, batch: bytes) -> int:
        answer = await self._hub.call(
            "POST", self._path, params={"offset": self._offset}, data=io.BytesIO(batch)
        )
        return int(answer["offset"])
