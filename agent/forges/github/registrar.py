"""Answers a runner job's worker. `agent/protocol/runner.py` has the exchange."""

import secrets
import time
from functools import partial
from http import HTTPStatus

from agent.forges.errors import ForgeAwayError, ForgeError, retrying
from agent.forges.forge import Forge
from agent.forges.github.client import Client
from agent.forges.github.ledger import Ledger, runner_name
from agent.forges.github.scaling import Runner, Taken
from agent.forges.github.transport import GitHubError
from agent.hub import attempts
from agent.hub.rows import Attempt, current_attempt
from agent.hub.store.database import Record, Transaction
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError
from agent.protocol.runner import RunnerConfig, TakenJob

# The name is taken, or the set is gone. The next try has another name, and soon a new set.
_PASSING = ("AgentExistsException", "RunnerScaleSetNotFoundException")


class Registrar:
    def __init__(self, forge: Forge, ledger: Ledger, client: Client) -> None:
        self._forge = forge
        self._db = forge.hub.db
        self._ledger = ledger
        self._client = client

    async def register(self, attempt: Attempt) -> RunnerConfig:
        """Tried once, since the worker tries again."""
        try:
            return await retrying(self._forge.name, partial(self._register, attempt), attempts=1)
        except ForgeError as error:
            is_passing = isinstance(error, GitHubError) and any(k in error.kind for k in _PASSING)
            if is_passing or isinstance(error, ForgeAwayError):
                raise UnreachableError(str(error)) from None
            raise

    async def admit(self, attempt: Attempt, job: TakenJob) -> None:
        if refusal := await self._db.write(self._note, attempt, job):
            raise RefusedError(HTTPStatus.FORBIDDEN, refusal)

    async def _register(self, attempt: Attempt) -> RunnerConfig:
        earlier = await self._db.write(self._ask, attempt)
        if earlier.name and not await self._client.remove(earlier.set, earlier.name, earlier.id):
            raise RefusedError(HTTPStatus.CONFLICT, "Its runner has a job already.")
        # The name is stored first, so that the runner can be removed even if the answer is lost.
        scale_set, name = await self._db.write(self._name, attempt, earlier.name)
        registered = await self._client.register(scale_set, name)
        try:
            await self._db.write(self._confirm, attempt, name, registered.runner.id)
        except (RefusedError, UnreachableError):
            await self._client.remove(scale_set, name, registered.runner.id)
            raise
        return RunnerConfig(name=name, encoded=registered.encoded_jit_config)

    def _find(self, tx: Transaction, attempt: Attempt) -> tuple[Record, Runner]:
        self._ledger.lock(tx)
        job = current_attempt(tx, attempt, lock=False)
        if not (runner := self._ledger.runner(tx, job.id)):
            raise RefusedError(HTTPStatus.NOT_FOUND, f"Job {job.id} is not a runner.")
        return job, runner

    def _wanted(self, tx: Transaction, attempt: Attempt) -> tuple[Record, Runner]:
        job, runner = self._find(tx, attempt)
        if job.cancels or runner.taken:
            raise RefusedError(HTTPStatus.CONFLICT, f"Job {job.id} needs no further runner.")
        return job, runner

    def _still_named(self, runner: Runner, name: str | None) -> None:
        if runner.name != name:
            raise UnreachableError("Another request for this runner came in between.")

    def _ask(self, tx: Transaction, attempt: Attempt) -> Runner:
        _, runner = self._wanted(tx, attempt)
        attempts.begin(tx, attempt)  # from here on it may get a job, and so is never repeated
        runner.asked_at = runner.asked_at or time.time()
        self._ledger.put(tx, runner)
        return runner

    def _name(self, tx: Transaction, attempt: Attempt, earlier: str | None) -> tuple[int, str]:
        job, runner = self._wanted(tx, attempt)
        self._still_named(runner, earlier)
        scale_set = self._ledger.set(tx, runner.profile)
        assert scale_set
        runner.set, runner.id = scale_set.id, None
        runner.name = runner_name(job.host, job.id, secrets.token_hex(4))
        self._ledger.put(tx, runner)
        return runner.set, runner.name

    def _confirm(self, tx: Transaction, attempt: Attempt, name: str, id: int) -> None:
        _, runner = self._wanted(tx, attempt)
        self._still_named(runner, name)
        runner.id, runner.asked_at = id, time.time()
        self._ledger.put(tx, runner)

    def _note(self, tx: Transaction, attempt: Attempt, said: TakenJob) -> str | None:
        _, runner = self._find(tx, attempt)
        # Only the first word counts, which comes before any of the job's code has run.
        if not runner.reported:
            known = runner.taken or Taken()
            taken = Taken(
                repository=known.repository or said.repository,
                workflow=said.workflow or known.workflow,
                name=known.name or said.name,
                event=known.event or said.event,
                from_fork=said.from_fork,
            )
            self._ledger.take(tx, runner, taken)
            runner.reported = True
            self._ledger.put(tx, runner)
        return runner.refusal
