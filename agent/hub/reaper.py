"""Notices hosts that have gone silent, and takes their jobs back."""

import asyncio
import time

import structlog
from sqlalchemy import select

from agent.hub import attempts
from agent.hub.planning import Planner
from agent.hub.store import schema
from agent.hub.store.database import Database, Transaction
from agent.protocol.errors import UnreachableError
from agent.protocol.messages import Result
from agent.protocol.states import Cause
from agent.protocol.units import duration

log = structlog.get_logger()

MAX_TICK_SECONDS = 5
OFFLINE_POLLS = 2.5  # of silence, after which a host gets no more jobs


def poll_seconds(host_timeout: float) -> float:
    """How long a poll is held: well within the timeout, and what proxies and NAT leave alone."""
    return min(20, host_timeout / 4)


async def watch(db: Database, planner: Planner, host_timeout: float) -> None:
    """A host cannot be heard while we or the database are away, so its clock starts again then."""
    tick = min(MAX_TICK_SECONDS, host_timeout / 10)
    listening_since = last_tick = time.monotonic()
    while True:
        await asyncio.sleep(tick)
        now = time.monotonic()
        if now - last_tick > 3 * tick + 1:
            listening_since = now
        last_tick = now
        try:
            await db.write(_reap, planner, host_timeout, listening_since, now)
        except UnreachableError:
            listening_since = time.monotonic()


def _reap(tx: Transaction, planner: Planner, timeout: float, since: float, asked: float) -> None:
    c, now = schema.hosts.c, time.time()
    offline_after = OFFLINE_POLLS * poll_seconds(timeout)
    quiet = tx.execute(
        select(c.name, c.seen_at, c.online).where(c.seen_at < now - offline_after)
    ).all()
    if time.monotonic() - asked > timeout / 4:
        raise UnreachableError("the database was stalled")
    for host in quiet:
        silence = min(now - host.seen_at, asked - since)
        if host.online and silence > offline_after:
            attempts.host_left(tx, planner, host.name, host.seen_at)
        if silence > timeout:
            lost = Result.failure(
                Cause.HOST_LOST, f"{host.name} was silent for {duration(timeout)}"
            )
            for job in attempts.on_host(tx, host.name):
                log.warning("job_lost", job=job.id, host=host.name)
                attempts.end(tx, planner, job, lost)
