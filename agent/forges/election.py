"""Runs a connector on one hub at a time.

The leader counts up a beat in its row. Another hub takes over once it has watched the beat stand
still for a whole lease, so the hubs' clocks need not agree. A leader that cannot beat stops well
before that.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog
from sqlalchemy import delete, insert, select, update

from agent.hub.store.database import Database, Record, Transaction
from agent.hub.store.forge_schema import forge_leaders as leaders
from agent.protocol.errors import UnreachableError
from agent.protocol.waiting import first_of

log = structlog.get_logger()

LEASE_SECONDS = 15


def hub_identity(state_dir: Path) -> str:
    """Only one process has a state folder, so a leader with our identity is our own past self."""
    file = state_dir / "hub.id"
    if not (file.exists() and file.read_text()):
        file.write_text(secrets.token_hex(8))
    return file.read_text()


class Election:
    def __init__(self, db: Database, forge: str, hub: str, lease: float = LEASE_SECONDS) -> None:
        self._db = db
        self._forge = forge
        self._hub = hub
        self._lease = lease

    async def lead(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """For ever. `work` is started at each election, and cancelled when the lead is lost."""
        while True:
            term = await self._win()
            log.info("forge_led", forge=self._forge)
            try:
                await first_of(work(), self._hold(term))
            finally:
                with suppress(UnreachableError, TimeoutError):
                    async with asyncio.timeout(self._lease / 10):
                        await self._db.write(self._resign, term)
            log.warning("forge_lead_lost", forge=self._forge)

    async def _win(self) -> str:
        term = secrets.token_hex(8)
        seen, since = None, time.monotonic()
        while True:
            is_stale = time.monotonic() - since > self._lease
            try:
                leader = await self._db.write(self._claim, term, seen if is_stale else None)
            except UnreachableError:
                seen, since = None, time.monotonic()  # nor could the leader beat
            else:
                if leader is None:
                    return term
                if leader != seen:
                    seen, since = leader, time.monotonic()
            await asyncio.sleep(self._lease / 15)

    async def _hold(self, term: str) -> None:
        """Returns when the lead may no longer be ours."""
        clock, patience = asyncio.get_running_loop().time, self._lease * 2 / 3
        with suppress(TimeoutError):
            async with asyncio.timeout(patience) as deadline:
                while True:
                    await asyncio.sleep(self._lease / 5)
                    asked = clock()
                    with suppress(UnreachableError):
                        if not await self._db.write(self._beat, term):
                            return
                        deadline.reschedule(asked + patience)

    def _claim(self, tx: Transaction, term: str, stale: Record | None) -> Record | None:
        """The leader, if it is still another."""
        tx.lock(f"leader:{self._forge}")
        query = select(leaders).filter_by(forge=self._forge).with_for_update()
        leader = tx.execute(query).first()
        if leader and leader.hub != self._hub and leader != stale:
            return leader
        tx.execute(delete(leaders).filter_by(forge=self._forge))
        tx.execute(insert(leaders).values(forge=self._forge, hub=self._hub, term=term, beat=0))
        return None

    def _beat(self, tx: Transaction, term: str) -> bool:
        ours = update(leaders).filter_by(forge=self._forge, term=term)
        return bool(tx.execute(ours.values(beat=leaders.c.beat + 1)).rowcount)

    def _resign(self, tx: Transaction, term: str) -> None:
        tx.execute(delete(leaders).filter_by(forge=self._forge, term=term))
