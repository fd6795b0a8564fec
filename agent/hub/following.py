"""Streams a run or a job to a client: its jobs' states and logs, then its result."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping

from agent.hub import logs, signals, views
from agent.hub.blobs import Blobs
from agent.hub.rows import Target
from agent.hub.store.database import Database
from agent.protocol.frames import Kind, encode
from agent.protocol.waiting import wait

KEEP_ALIVE_SECONDS = 15
TURN_BYTES = 8 << 20  # so that one job's flood does not hold up the others' logs
# Each look reads all of a run's jobs, so a large run is looked at less often.
PAUSE_SECONDS_PER_JOB = 0.0005


async def stream(
    db: Database, blobs: Blobs, target: Target, offsets: Mapping[str, int], follow: bool
) -> AsyncIterator[bytes]:
    """`offsets` is how much of each job's log the client has, from before a reconnection."""
    sent, shown = dict(offsets), dict[str, views.Json]()
    with db.signals.watch(signals.of_run(target.run), signals.WAITS) as changed:
        while True:
            changed.clear()
            ended, jobs = await db.read(views.progress, target)
            if news := [job for job in jobs if job["id"] not in shown]:
                yield b"".join(_json(Kind.JOB, job) for job in news)
            for job in jobs:
                start, stop = sent.get(job["id"], 0), job["log_size"]
                if start < stop or shown.get(job["id"], job) != job:
                    yield _json(Kind.JOB, job)
                shown[job["id"]] = job
                async for chunk in logs.read(db, blobs, job["id"], start, stop):
                    yield chunk
                    sent[job["id"]] = sent.get(job["id"], 0) + len(chunk)
                    if follow and not ended and sent[job["id"]] - start > TURN_BYTES:
                        changed.set()
                        break
            if ended or not follow:
                yield _json(Kind.END, await db.read(views.outcome, target))
                return
            if not await wait(changed, KEEP_ALIVE_SECONDS):
                yield encode(Kind.KEEP_ALIVE)
            await asyncio.sleep(PAUSE_SECONDS_PER_JOB * (len(jobs) - 1))


def _json(kind: Kind, value: views.Json) -> bytes:
    return encode(kind, json.dumps(value).encode())
