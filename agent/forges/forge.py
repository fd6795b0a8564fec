"""What a connector has of its hub: the lead, its stored state, the fleet's room, and runs."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

import structlog
from sqlalchemy import update

from agent.forges.election import Election, hub_identity
from agent.forges.errors import ERRORS
from agent.forges.state import State
from agent.hub.dispatcher import Fleet, vacancies
from agent.hub.hub import Hub
from agent.hub.intake import Closure
from agent.hub.matching import Profiles, Wants, refusal
from agent.hub.plans import lock_run, parsed
from agent.hub.rows import RunOptions, Target, find_job
from agent.hub.store.database import Transaction
from agent.hub.store.schema import runs
from agent.protocol.errors import AgentError
from agent.protocol.messages import RunnerJob
from agent.protocol.origins import Origin
from agent.workflow.node import RunContext

log = structlog.get_logger()

RESTART_SECONDS = 5
RUNNER_TIMEOUT_MINUTES = 6 * 24 * 60  # a backstop: GitHub ends a job after five days


def served(forge: str, profiles: Profiles) -> Profiles:
    """One that is kept for users, or for another forge, would take jobs only to refuse them."""
    ours = re.compile(rf"repo:({forge}:)?[^:]+")
    return {
        name: profile
        for name, profile in profiles.items()
        if not profile.allow or any(map(ours.fullmatch, profile.allow))
    }


class Forge:
    def __init__(self, name: str, hub: Hub) -> None:
        self.name = name
        self.hub = hub
        self.state = State(name, hub.vault)
        self.submitter = f"forge:{name}"  # no token or user can have a name with a colon
        self._fleet = Fleet(hub.planner.profiles, online_only=True)
        self._counting = asyncio.Lock()  # a Fleet is for one thread at a time
        ERRORS.labels(name)  # so that the first error shows as an increase

    async def lead(self, connector: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `connector` whenever this hub is the elected one. If it fails, it is started again:
        trouble with a forge must not stop the hub."""

        async def keep_running() -> None:
            await self.hub.settled()
            while True:
                try:
                    await connector()
                except AgentError as error:
                    log.error("forge_failed", forge=self.name, error=str(error))
                except Exception:
                    ERRORS.labels(self.name).inc()
                    log.exception("forge_failed", forge=self.name)
                await asyncio.sleep(RESTART_SECONDS)

        identity = hub_identity(self.hub.settings.state_dir)
        await Election(self.hub.db, self.name, identity).lead(keep_running)

    async def room(self, profiles: Iterable[str], most: int = 10_000) -> dict[str, int]:
        """How many more jobs of each profile could start now, behind all that are queued.

        Each is counted as if it had the fleet to itself, so two can count the same device.
        """
        async with self._counting:
            if self._fleet.profiles is not self.hub.planner.profiles:
                self._fleet = Fleet(self.hub.planner.profiles, online_only=True)
            wants = {name: Wants((name,), None, operator_of=None) for name in profiles}
            return await self.hub.db.read(vacancies, self._fleet, wants, most)

    def start_run(
        self,
        tx: Transaction,
        origin: Origin,
        context: RunContext,
        closure: Closure,
        secrets: Mapping[str, str],
        *,
        forge_run: str | None = None,
        **options: Any,
    ) -> int:
        """Runs with the same `forge_run` are parts of one there, and share their artifacts."""
        run, _ = self.hub.intake.create(
            tx,
            lambda _: context,
            closure,
            RunOptions(origin=origin, **options),
            secrets,
            submitter=self.submitter,
            forge_run=forge_run and f"{self.name} {forge_run}",
        )
        return run

    def start_runner(self, tx: Transaction, profile: str, runner: RunnerJob, scope: str) -> Target:
        """Queue a runner job. The profile's `allow` applies once `vouch` says whose job it has."""
        job = {
            "name": profile,
            "runs-on": profile,
            "timeout-minutes": RUNNER_TIMEOUT_MINUTES,
            "steps": [{"run": "runner"}],  # the planner needs one; no worker is given it
        }
        source = json.dumps({"name": runner.scale_set, "on": "push", "jobs": {"runner": job}})
        closure = Closure({"runner": source}, {"runner": parsed(source, "runner")})
        context = RunContext(file="runner", github={"repository": scope, "event_name": ""})
        run = self.start_run(tx, Origin(self.name, None), context, closure, {}, runner=runner)
        return Target(run, 1)

    def vouch(
        self, tx: Transaction, job: Target, origin: Origin, *, workflow: str, name: str, event: str
    ) -> str | None:
        """Record the job that a runner has taken. Returns why it may not use its profile, if so."""
        options = RunOptions(**lock_run(tx, job.run).options | {"origin": origin})
        values = {"repository": origin.repository, "options": options.model_dump(mode="json")}
        values |= {"name": workflow} if workflow else {}
        tx.execute(update(runs).where(runs.c.id == job.run).values(event=event, **values))
        row = find_job(tx, job)
        self.hub.planner.rename(tx, job, name or row.name)  # which also rereads the options
        return refusal(row.node["labels"], self.hub.planner.profiles, self.submitter, origin)

    def cancel(self, tx: Transaction, target: Target, reason: str) -> None:
        self.hub.planner.stop(tx, target, reason)
