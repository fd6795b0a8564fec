"""Removes snapshots when their run ends, and old runs, caches and artifacts with their blobs."""

import time
from collections.abc import Sequence

import structlog
from sqlalchemy import delete, select, update

from agent.config import Settings
from agent.hub import artifacts, caches, signals
from agent.hub.blobs import Blobs
from agent.hub.store.database import Database, Transaction
from agent.hub.store.schema import runs, tokens
from agent.hub.uploads import DAY
from agent.protocol.errors import UnreachableError
from agent.protocol.waiting import wait

log = structlog.get_logger()

SWEEP_SECONDS = 3600
BATCH = 100


async def watch(db: Database, blobs: Blobs, settings: Settings) -> None:
    swept = 0.0
    with db.signals.watch(signals.SNAPSHOTS) as ended:
        while True:
            ended.clear()
            try:
                await _drop_snapshots(db, blobs)
                if time.time() - swept >= SWEEP_SECONDS:
                    await sweep(db, blobs, settings, swept := time.time())
            except UnreachableError as error:
                log.warning("retention_delayed", error=str(error))
            await wait(ended, SWEEP_SECONDS)


async def sweep(db: Database, blobs: Blobs, settings: Settings, now: float) -> None:
    """Blobs go before their rows, so a crash leaves nothing that a later sweep would not find."""
    while old := await db.read(_ended_before, now - settings.storage.run_days * DAY):
        for run in old:
            await blobs.delete(await blobs.list(f"runs/{run}"))
        await db.write(lambda tx: tx.execute(delete(runs).where(runs.c.id.in_(old))))
    await caches.expire(db, blobs, settings, now)
    await artifacts.expire(db, blobs, settings, now)
    await db.write(lambda tx: tx.execute(delete(tokens).where(tokens.c.expires_at < now)))
    await blobs.remove_drafts(before=now - DAY)
    # A client can upload a snapshot and then never submit its run.
    stale = await blobs.list("snapshots", before=now - DAY)
    await blobs.delete(set(stale) - set((await db.read(_snapshots)).values()))


async def _drop_snapshots(db: Database, blobs: Blobs) -> None:
    if done := await db.read(_snapshots, ended=True):
        await blobs.delete(done.values())
        forget = update(runs).where(runs.c.id.in_(done)).values(snapshot=None)
        await db.write(lambda tx: tx.execute(forget))


def _snapshots(tx: Transaction, ended: bool = False) -> dict[int, str]:
    query = select(runs.c.id, runs.c.snapshot).where(runs.c.snapshot.is_not(None))
    rows = tx.execute(query.where(runs.c.finished_at.is_not(None)) if ended else query)
    return {run: f"snapshots/{name}" for run, name in rows}


def _ended_before(tx: Transaction, limit: float) -> Sequence[int]:
    return (
        tx.execute(select(runs.c.id).where(runs.c.finished_at < limit).limit(BATCH)).scalars().all()
    )
