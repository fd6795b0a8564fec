"""Notices hosts that have gone silent, and takes their jobs back."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import structlog
from sqlalchemy import exists, select

from agent.hub import attempts, hosts, metrics
from agent.hub.planning import Planner
from agent.hub.store import schema
from agent.hub.store.database import Database, Record, Transaction
from agent.protocol.errors import UnreachableError
from agent.protocol.messages import Result
from agent.protocol.states import ON_HOST, Cause
from agent.protocol.units import duration

log = structlog.get_logger()

MAX_TICK_SECONDS = 5
OFFLINE_POLLS = 2.5  # of silence, after which a host gets no more jobs


class Silence(NamedTuple):
    last_poll: float
    seconds: float


def poll_seconds(host_timeout: float) -> float:
    """How long a poll is held: well within the timeout, and what proxies and NAT leave alone."""
    return min(20, host_timeout / 4)


def count_silence(
    before: Mapping[str, Silence], last_polls: Mapping[str, float], seconds: float
) -> dict[str, Silence]:
    """A poll's time is only ever compared for equality, so the hubs' clocks need not agree."""
    now = {name: Silence(poll, 0) for name, poll in last_polls.items()}
    for name, was in before.items():
        if last_polls.get(name) == was.last_poll:
            now[name] = was._replace(seconds=was.seconds + seconds)
    return now


async def watch(db: Database, planner: Planner, timeout: float) -> None:
    """A host cannot be heard while we or the database are away or stalled. So only a tick that
    ends in a prompt answer from the database counts against it."""
    tick = min(MAX_TICK_SECONDS, timeout / 10)
    silences: dict[str, Silence] = {}
    while True:
        began = time.monotonic()
        await asyncio.sleep(tick)
        with suppress(UnreachableError):
            watched = await db.read(_watched)
            if (took := time.monotonic() - began) > 2 * tick:
                took = 0
            silences = count_silence(silences, {h.name: h.seen_at for h in watched}, took)
            for host in watched:
                silence = silences[host.name].seconds
                if host.online and silence > OFFLINE_POLLS * poll_seconds(timeout):
                    await db.write(attempts.host_left, planner, host.name, host.seen_at)
                if silence > timeout:
                    await db.write(_write_off, planner, host, timeout)


def _watched(tx: Transaction) -> list[Record]:
    c, jobs = schema.hosts.c, schema.jobs.c
    has_jobs = exists().where(jobs.host == c.name, jobs.state.in_(ON_HOST))
    return list(tx.execute(select(c.name, c.seen_at, c.online).where(c.online | has_jobs)))


def _write_off(tx: Transaction, planner: Planner, host: Record, timeout: float) -> None:
    if hosts.is_last_poll(tx, host.name, host.seen_at):
        lost = Result.failure(Cause.HOST_LOST, f"{host.name} was silent for {duration(timeout)}")
        for job in attempts.on_host(tx, host.name):
            log.warning("job_lost", job=job.id, host=host.name)
            metrics.LOST_JOBS.inc()
            attempts.end(tx, planner, job, lost)
