"""Sends a task's log from the row that the server has acknowledged."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import structlog

from agent.forges.errors import ForgeError, retrying
from agent.forges.gitea.claims import Claim, Note
from agent.forges.gitea.client import NAME, Client
from agent.forges.gitea.messages import Step
from agent.forges.gitea.transcript import Row, Transcript
from agent.hub import logs
from agent.hub.hub import Hub
from agent.protocol import frames
from agent.protocol.http import RefusedError

log = structlog.get_logger()

# The server rewrites its index of rows for each batch, and proxies often refuse over 1 MiB.
BATCH_CHARACTERS = 300_000
_ROW_OVERHEAD = 20
MAX_PAUSE_SECONDS = 2


class RowsLostError(Exception):
    """The server has fewer rows than it had acknowledged."""


class LogSender:
    def __init__(
        self, hub: Hub, client: Client, claim: Claim, show: Callable[[list[Step]], None]
    ) -> None:
        """`show` is given the steps whenever the server has exactly the rows that they cover."""
        self.transcript = Transcript(claim.steps)
        self.offsets: dict[str, int] = defaultdict(int)  # how much of each job's log it has had
        self._hub = hub
        self._append = partial(client.append_log, claim.runner, claim.task.id)
        self._journal = claim.journal
        self._show = show
        self._acknowledged = 0
        self._batch: list[Row] = []
        self._size = 0
        self._refused = False

    async def resume(self, sizes: dict[str, int]) -> None:
        """Go through the journal again. `sizes` are those of the jobs' logs."""
        self._acknowledged = await self._send(0, [])
        for entry in self._journal:
            if isinstance(entry, Note):
                await self.say(entry)
            else:
                await self.copy(entry.job, sizes[entry.job] if entry.stop is None else entry.stop)

    async def copy(self, job: str, stop: int) -> None:
        try:
            async for chunk in logs.read(
                self._hub.db, self._hub.blobs, job, self.offsets[job], stop
            ):
                for frame in frames.decode(chunk):
                    await self._take(self.transcript.add(frame))
        except RefusedError as lost:
            await self.say(Note(kind=frames.Kind.WARNING, text=str(lost)))
        self.offsets[job] = stop
        await self._flush()

    async def say(self, note: Note) -> None:
        frame = frames.Frame(note.kind, note.at, note.text.encode(errors="replace"))
        await self._take(self.transcript.add(frame))
        await self._flush(seal=note.is_last)

    async def _take(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if self.transcript.rows > self._acknowledged:
                self._batch.append(row)
                self._size += len(row["content"]) + _ROW_OVERHEAD
                if self._size > BATCH_CHARACTERS:
                    await self._flush()

    async def _flush(self, seal: bool = False) -> None:
        if self._batch:
            batch, self._batch, self._size = self._batch, [], 0
            self._acknowledged = await self._send(self.transcript.rows - len(batch), batch, seal)
            if self._acknowledged < self.transcript.rows:
                raise RowsLostError
        if self._acknowledged <= self.transcript.rows:
            self._show(self.transcript.steps())

    async def _send(self, index: int, rows: list[Row], seal: bool = False) -> int:
        """A log that the server has closed is no reason to keep the result from it."""
        if not self._refused:
            try:
                call = partial(self._append, index, rows, seal=seal)
                return await retrying(NAME, call, max_pause=MAX_PAUSE_SECONDS)
            except ForgeError as error:
                log.warning("gitea_log_refused", error=str(error))
                self._refused = True
        return index + len(rows)
