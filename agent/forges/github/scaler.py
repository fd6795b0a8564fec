"""Carries out what `scaling` decides: queues runner jobs, retires them, and sets the offers."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog
from sqlalchemy import update

from agent.forges.errors import ForgeError, retrying
from agent.forges.forge import Forge
from agent.forges.github import metrics, scaling
from agent.forges.github.client import Client
from agent.forges.github.ledger import Ledger
from agent.forges.github.scaling import Offer, Runner, Seen, Set
from agent.hub import signals
from agent.hub.rows import Target
from agent.hub.store.database import Transaction
from agent.hub.store.schema import jobs
from agent.protocol.messages import RunnerJob
from agent.protocol.waiting import first_of, wait

log = structlog.get_logger()

LOOK_SECONDS = 2  # deadlines pass without a signal
REST_SECONDS = 0.1
MAX_ROOM = 100  # that is offered at once: counting it takes time, and the next poll offers more
RETRY_SECONDS = 30  # of a removal that GitHub refused

Removal = tuple[Runner, str | None]  # with the reason, unless the runner's job has ended


@dataclass
class _Outcome:
    offers: dict[str, Offer] = field(default_factory=dict)
    assigned: dict[str, int] = field(default_factory=dict)
    removals: list[Removal] = field(default_factory=list)


class Scaler:
    def __init__(self, forge: Forge, ledger: Ledger, client: Client) -> None:
        self.listening: set[str] = set()  # the profiles whose statistics are current
        self._forge = forge
        self._db = forge.hub.db
        self._ledger = ledger
        self._client = client
        self._latest = _Outcome()
        self._adjusted = asyncio.Condition()

    def offer(self, profile: str) -> Offer:
        return self._latest.offers.get(profile, Offer())

    async def offer_changed(self, profile: str, known: Offer) -> None:
        async with self._adjusted:
            await self._adjusted.wait_for(lambda: self.offer(profile) != known)

    async def run(self) -> None:
        try:
            await first_of(self._keep_adjusting(), self._keep_removing())
        finally:
            _show(_Outcome())

    async def adjust(self) -> None:
        async with self._adjusted:
            # A set's new runner takes a device from the others, so they are then counted again.
            while True:
                room = await self._forge.room(self.listening, MAX_ROOM)
                if outcome := await self._db.write(self._adjust, room):
                    break
            self._latest = outcome
            _show(outcome)
            self._adjusted.notify_all()

    async def _keep_adjusting(self) -> None:
        with self._db.signals.watch(signals.QUEUE, signals.WAITS) as changed:
            while True:
                changed.clear()
                began = time.monotonic()
                await self.adjust()
                # A busy fleet signals all the time, and this must not take over the hub.
                await asyncio.sleep(max(REST_SECONDS, 4 * (time.monotonic() - began)))
                await wait(changed, LOOK_SECONDS)

    def _adjust(self, tx: Transaction, room: Mapping[str, int]) -> _Outcome | None:
        """None if it has changed the queue, which makes `room` out of date."""
        self._ledger.lock(tx)
        outcome, now, changed = _Outcome(), time.time(), False
        runners, idle = self._ledger.seen(tx), self._forge.hub.settings.github.idle_seconds
        for profile, scale_set in self._ledger.sets(tx).items():
            outcome.removals += self._see_out(tx, profile, scale_set, runners[profile], now)
            decision = scaling.decide(scale_set, runners[profile], room.get(profile, 0), idle, now)
            for runner, reason in decision.retire:
                if runner.name:
                    outcome.removals.append((runner, reason))
                else:
                    self._retire(tx, runner, reason)
                    changed = True
            if profile in room:
                outcome.offers[profile] = decision.offer
                outcome.assigned[profile] = scale_set.assigned
                for assigned_at in decision.start:
                    self._start(tx, profile, waited=now - assigned_at)
                    changed = True
        outcome.removals = [each for each in outcome.removals if each[0].retry_at <= now]
        return None if changed else outcome

    def _start(self, tx: Transaction, profile: str, waited: float) -> None:
        scope = self._client.scope.name
        job = self._forge.start_runner(tx, profile, RunnerJob(scale_set=profile), scope)
        tx.execute(update(jobs).where(job.rows).values(rank=jobs.c.rank - waited))
        self._ledger.put(tx, Runner(job=job.id, profile=profile))

    def _retire(self, tx: Transaction, runner: Runner, reason: str) -> None:
        runner.retired = reason
        self._ledger.put(tx, runner)
        self._forge.cancel(tx, Target.parse(runner.job), reason)
        log.info("runner_retired", job=runner.job, reason=reason)

    def _see_out(
        self, tx: Transaction, profile: str, scale_set: Set, runners: Sequence[Seen], now: float
    ) -> list[Removal]:
        """Deal with the runners whose jobs have ended here."""
        removals: list[Removal] = []
        for seen in (seen for seen in runners if seen.state.is_final):
            if (runner := seen.runner).ended_at is None:
                runner.ended_at = now
                scale_set.pause = scaling.pause_after(scale_set.pause, seen, now)
                self._ledger.put(tx, runner)
                self._ledger.put_set(tx, profile, scale_set)
                if (seconds := scale_set.pause.until - now) > 0:
                    log.warning(
                        "scale_set_paused", profile=profile, job=runner.job, seconds=seconds
                    )
            if result := scaling.correction(seen):
                self._ledger.correct(tx, runner, result)
            if scaling.is_done(runner, now):
                self._ledger.forget(tx, runner)
            elif runner.name:
                removals.append((runner, None))
        return removals

    async def _keep_removing(self) -> None:
        """Apart from the rest, so that a slow answer delays no job."""
        while True:
            async with self._adjusted:
                await self._adjusted.wait_for(lambda: self._latest.removals)
                runner, reason = self._latest.removals.pop(0)
            remove = partial(self._client.remove, runner.set, runner.name or "", runner.id)
            try:
                is_gone = await retrying(self._forge.name, remove, attempts=2)
            except ForgeError as error:
                log.warning("runner_not_removed", runner=runner.name, error=str(error))
                is_gone = False
            await self._db.write(self._note_removal, runner, reason, is_gone)

    def _note_removal(
        self, tx: Transaction, was: Runner, reason: str | None, is_gone: bool
    ) -> None:
        self._ledger.lock(tx)
        runner = self._ledger.runner(tx, was.job)
        if not runner or (runner.name, runner.id) != (was.name, was.id):
            return  # it has been registered since
        if not is_gone:
            runner.retry_at = time.time() + RETRY_SECONDS
            # Runners that cannot be registered cannot be removed either, and must not keep a lease.
            reason = reason if runner.id is None else None
        else:
            runner.name = None
        if reason and not runner.retired and runner.taken == was.taken:
            self._retire(tx, runner, reason)
        else:
            self._ledger.put(tx, runner)


def _show(outcome: _Outcome) -> None:
    metrics.show(metrics.ASSIGNED, outcome.assigned)
    metrics.show(metrics.CAPACITY, {p: offer.capacity for p, offer in outcome.offers.items()})
