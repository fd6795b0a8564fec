"""Holds one scale set's session: offers capacity, and stores what GitHub says."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import structlog

from agent.forges.errors import ForgeError, retrying
from agent.forges.forge import Forge
from agent.forges.github import metrics, wire
from agent.forges.github.client import Client, Session
from agent.forges.github.ledger import Ledger
from agent.forges.github.scaler import Scaler
from agent.forges.github.scaling import Offer, Set, label_difference
from agent.forges.github.transport import GitHubError
from agent.hub.store.database import Transaction
from agent.protocol.errors import AgentError
from agent.protocol.waiting import first_of

T = TypeVar("T")
log = structlog.get_logger()

MIN_POLL_SECONDS = 0.5  # between polls that bring nothing
FIRST_RETRY_SECONDS = 1
MAX_RETRY_SECONDS = 60
CLOSE_SECONDS = 2


class Listener:
    def __init__(
        self, forge: Forge, ledger: Ledger, client: Client, scaler: Scaler, labels: Sequence[str]
    ) -> None:
        self._forge = forge
        self._db = forge.hub.db
        self._ledger = ledger
        self._client = client
        self._scaler = scaler
        self._labels = labels
        self._profile = labels[0]
        metrics.MISMATCHES.labels(self._profile)

    async def run(self) -> None:
        """For ever. A set or a session that has gone is made again."""
        pause: float = FIRST_RETRY_SECONDS
        while True:
            began = time.monotonic()
            try:
                await self._serve(await self._call(self._adopt))
            except AgentError as error:
                log.error("scale_set_failed", profile=self._profile, error=str(error))
            if time.monotonic() - began > MAX_RETRY_SECONDS:
                pause = FIRST_RETRY_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _adopt(self) -> int:
        """A set is never deleted, since jobs that wait for it would be lost with it."""
        client, group = self._client, await self._client.group()
        found = await client.find_set(group, self._profile)
        found = found or await client.create_set(group, self._profile, self._labels)
        if difference := label_difference(found, self._labels):
            log.warning("scale_set_labels_differ", problem=difference)
        return found.id

    async def _serve(self, id: int) -> None:
        session = await self._call(partial(self._open, id))
        try:
            await self._db.write(self._begin, id, session.opened.session_id)
            statistics = session.opened.statistics or wire.Statistics()
            if statistics.total_available_jobs:
                missed = await self._call(partial(self._client.acquirable, id))
                await self._change(lambda scale_set: [*map(scale_set.offer, missed)])
            await self._db.write(self._ledger.hear, self._profile, statistics, [])
            self._scaler.listening.add(self._profile)
            log.info("scale_set_listening", profile=self._profile, id=id)
            await self._scaler.adjust()
            while True:
                await self._acquire(session)
                if message := await self._poll(session):
                    await self._handle(message)
                    await self._call(partial(session.acknowledge, message.message_id))
        finally:
            self._scaler.listening.discard(self._profile)
            with suppress(AgentError, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._client.close_session(id, session.opened.session_id)

    async def _open(self, id: int) -> Session:
        opening = partial(self._client.open_session, id, f"fleet-agent on {socket.gethostname()}")
        try:
            return await opening()
        except GitHubError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            conflict = error
        stored = await self._db.read(self._ledger.set, self._profile)
        if stored and stored.session:  # a leader that crashed has left it open
            with suppress(GitHubError):
                await self._client.close_session(id, stored.session)
                return await opening()
        raise ForgeError(f"{conflict} If another fleet listens to this scale set, stop it.")

    def _begin(self, tx: Transaction, id: int, session: str) -> None:
        self._ledger.lock(tx)
        stored = self._ledger.set(tx, self._profile)
        scale_set = stored if stored and stored.id == id else Set(id=id)
        scale_set.session = session
        self._ledger.put_set(tx, self._profile, scale_set)

    async def _poll(self, session: Session) -> wire.Envelope | None:
        """Only a poll carries the capacity, so one that is out of date is dropped."""
        offer, message = self._scaler.offer(self._profile), None
        soonest = time.monotonic() + MIN_POLL_SECONDS

        async def ask() -> None:
            nonlocal message
            message = await self._call(partial(session.poll, offer.capacity))
            if not message:
                await asyncio.sleep(soonest - time.monotonic())

        async def outdated(offer: Offer) -> None:
            await asyncio.sleep(MIN_POLL_SECONDS)
            await self._scaler.offer_changed(self._profile, offer)

        await first_of(ask(), outdated(offer))
        return message

    async def _handle(self, message: wire.Envelope) -> None:
        agrees, results = await self._db.write(
            self._ledger.hear, self._profile, message.statistics, message.items()
        )
        for completed in results:
            metrics.count_job(self._profile, completed)
        if not agrees:
            metrics.MISMATCHES.labels(self._profile).inc()
            log.error("scale_set_statistics_disagree", profile=self._profile)
        await self._scaler.adjust()

    async def _acquire(self, session: Session) -> None:
        """Only as many as can start: the rest stay free for another fleet to take."""
        if not (most := self._scaler.offer(self._profile).acquire):
            return
        stored = await self._db.read(self._ledger.set, self._profile)
        if not (chosen := dict([*stored.available.items()][:most]) if stored else {}):
            return
        won = await self._call(partial(session.acquire, [*chosen.values()]))

        def note(scale_set: Set) -> None:
            scale_set.assigned += won  # until the next statistics say so
            scale_set.available = {k: v for k, v in scale_set.available.items() if k not in chosen}

        await self._change(note)
        await self._scaler.adjust()

    async def _change(self, change: Callable[[Set], object]) -> None:
        def store(tx: Transaction) -> None:
            self._ledger.lock(tx)
            if scale_set := self._ledger.set(tx, self._profile):
                change(scale_set)
                self._ledger.put_set(tx, self._profile, scale_set)

        await self._db.write(store)

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        return await retrying(self._forge.name, call)
