"""Jobs' logs: chunks of whole frames, numbered by byte offset across all of a job's attempts."""

import secrets
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

from sqlalchemy import insert, select

from agent.hub import signals
from agent.hub.blobs import Blobs
from agent.hub.rows import Attempt, current_attempt, update_job
from agent.hub.store.database import Database, Record, Transaction
from agent.hub.store.schema import log_chunks
from agent.protocol import frames
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError

# A small chunk is a row. A large one would bloat the database, and is a blob that a row points to.
INLINE_BYTES = 32 << 10
CHUNKS_PER_READ = 256

_INSERT_CHUNK = insert(log_chunks)


async def append(db: Database, blobs: Blobs, attempt: Attempt, offset: int, data: bytes) -> int:
    """Store `data` if it is what comes next. Returns the attempt's offset to go on from."""
    if frames.whole_length(data) != len(data):
        raise UsageError("A log chunk must be whole frames.")
    blob = None
    if len(data) > INLINE_BYTES:
        # A chunk that is refused, or that we have already, must not leave a blob behind.
        if offset != (stored := _stored(await db.read(current_attempt, attempt, lock=False))):
            return stored
        blob = f"runs/{attempt.run}/logs/{secrets.token_hex(8)}"
        await blobs.put(blob, data)
    return await db.write(_append, attempt, offset, data, blob)


def _stored(job: Record) -> int:
    return int(job.log_size - job.log_start)


def _append(tx: Transaction, attempt: Attempt, offset: int, data: bytes, blob: str | None) -> int:
    job = current_attempt(tx, attempt)
    if offset != (stored := _stored(job)) or not data:
        return stored
    _add_chunk(tx, job, data, blob)
    return stored + len(data)


def add_note(tx: Transaction, job: Record, text: str) -> None:
    """A line of the hub's own, between two attempts."""
    _add_chunk(tx, job, frames.encode(frames.Kind.WARNING, text.encode()), None)


def _add_chunk(tx: Transaction, job: Record, data: bytes, blob: str | None) -> None:
    stop = job.log_size + len(data)
    chunk = {"job": job.id, "stop": stop, "size": len(data), "blob": blob}
    tx.execute(_INSERT_CHUNK, chunk | {"data": None if blob else data})
    update_job(tx, job.id, log_size=stop)
    tx.signal(signals.of_run(job.run))


async def read(db: Database, blobs: Blobs, job: str, start: int, stop: int) -> AsyncIterator[bytes]:
    """The log between two offsets, at which frames begin."""
    while start < stop and (chunks := await db.read(_chunks, job, start, stop)):
        for chunk in chunks:
            try:
                data = await blobs.get(chunk.blob) if chunk.blob else chunk.data
            except FileNotFoundError:
                raise RefusedError(
                    HTTPStatus.NOT_FOUND, f"Part of job {job}'s log is missing from hub.blobs."
                ) from None
            yield data[max(0, start - (chunk.stop - chunk.size)) :]
            start = chunk.stop


def _chunks(tx: Transaction, job: str, start: int, stop: int) -> Sequence[Record]:
    c = log_chunks.c
    wanted = select(log_chunks).where(c.job == job, c.stop > start, c.stop <= stop)
    return tx.execute(wanted.order_by(c.stop).limit(CHUNKS_PER_READ)).all()
