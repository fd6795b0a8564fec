"""Turns a client's request into a run: finds all that it calls, checks it, and plans it."""

import asyncio
import json
import secrets
import shlex
import time
from collections.abc import AsyncIterable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog
from sqlalchemy import bindparam, insert, update

from agent.config import Settings
from agent.git.mirror import Mirrors
from agent.git.snapshot import MAX_BYTES as MAX_SNAPSHOT_BYTES
from agent.hub.blobs import Blobs, limited
from agent.hub.dry_run import dry_run
from agent.hub.planning import Planner, has_groups
from agent.hub.plans import FIRST_REVISION, Run, parsed
from agent.hub.rows import RunOptions
from agent.hub.snapshots import snapshot_wanted
from agent.hub.store.database import Database, Transaction
from agent.hub.store.schema import runs
from agent.hub.vault import Vault
from agent.protocol.callers import Caller
from agent.protocol.errors import JobError, UsageError
from agent.protocol.messages import Command, RunRequest
from agent.workflow.calls import MAX_CALLED_WORKFLOWS, remote_workflow, resolve_call
from agent.workflow.events import github_context
from agent.workflow.expressions import Scope
from agent.workflow.inputs import (
    check_secrets,
    choose_event,
    dispatch_inputs,
    given_inputs,
    run_inputs,
)
from agent.workflow.model import Call, RemoteAction, Workflow
from agent.workflow.node import RunContext
from agent.workflow.plan import Plan
from agent.workflow.reader import decode

log = structlog.get_logger()

Json = dict[str, Any]

_INSERT_RUN = insert(runs).returning(runs.c.id)
_UPDATE_RUN = update(runs).where(runs.c.id == bindparam("run"))


@dataclass
class Closure:
    """A workflow and all that it calls, by reference."""

    sources: dict[str, str] = field(default_factory=dict)
    workflows: dict[str, Workflow] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # the client's files -> who calls them


class Intake:
    def __init__(
        self, settings: Settings, db: Database, blobs: Blobs, vault: Vault, planner: Planner
    ) -> None:
        self._own_host = settings.host.name
        self._db = db
        self._blobs = blobs
        self._vault = vault
        self._planner = planner
        self._mirrors = Mirrors(settings.state_dir / "mirrors", settings.actions.base_url)

    async def store_snapshot(self, chunks: AsyncIterable[bytes]) -> str:
        name = secrets.token_hex(16)
        await self._blobs.put(
            f"snapshots/{name}", limited(chunks, MAX_SNAPSHOT_BYTES, "A snapshot")
        )
        return name

    async def submit(self, request: RunRequest, caller: Caller) -> Json:
        """The run; or, under `missing`, what the client must add before it asks again."""
        if request.command:
            source = _command_workflow(request.command)
            request = request.model_copy(update={"file": "exec", "files": {"exec": source}})
        closure = await self._load(request)
        if closure.missing:
            return {"missing": {"files": closure.missing, "snapshot": None}}

        workflows = closure.workflows
        context = _context(request, workflows[request.file], caller, run=0)
        answer = {
            "name": workflows[request.file].name or request.file,
            "event": context.github["event_name"],
            "warnings": [str(w) for workflow in workflows.values() for w in workflow.warnings],
        }
        if request.dry_run:
            profiles = self._planner.profiles
            return answer | {"preview": await self._db.read(dry_run, context, workflows, profiles)}
        repository = context.github["repository"]
        if not request.snapshot and (wanted := snapshot_wanted(workflows.values(), repository)):
            await asyncio.to_thread(Plan.start, context, workflows)  # fail before the upload
            return {"missing": {"files": {}, "snapshot": wanted}}
        return answer | await self._db.write(self._accept, request, closure, caller)

    async def _load(self, request: RunRequest) -> Closure:
        closure, pending = Closure(), [(request.file, "the request")]
        while pending:
            reference, caller = pending.pop()
            if reference in closure.sources:
                continue
            if len(closure.sources) > MAX_CALLED_WORKFLOWS:
                raise UsageError(f"{caller}: a run may call {MAX_CALLED_WORKFLOWS} workflows.")
            if reference in request.files:
                source = request.files[reference]
            elif remote := remote_workflow(reference):
                source = await self._fetch(remote, caller, request.secrets.get("GITHUB_TOKEN"))
            else:
                closure.missing[reference] = caller
                continue
            workflow = await asyncio.to_thread(parsed, source, reference)
            closure.sources[reference], closure.workflows[reference] = source, workflow
            calls = (job for job in workflow.jobs.values() if isinstance(job, Call))
            pending += [(resolve_call(reference, call), str(call.uses_place)) for call in calls]
        return closure

    async def _fetch(self, remote: RemoteAction, caller: str, token: str | None) -> str:
        try:
            commit = await self._mirrors.resolve(remote.repository, remote.ref, token)
            content = await self._mirrors.read(remote.repository, commit, remote.path, token)
            return decode(content, str(remote))
        except JobError as error:
            raise UsageError(f"{caller}: cannot fetch {remote}. {error}") from None

    def _accept(
        self, tx: Transaction, request: RunRequest, closure: Closure, caller: Caller
    ) -> Json:
        options = RunOptions(
            priority=request.priority,
            reruns=request.reruns,
            halt=request.halt,
            debug=request.debug,
            is_command=request.command is not None,
            operator_of=self._own_host if caller.is_operator else None,
        )
        run, plan = self.create(
            tx,
            partial(_context, request, closure.workflows[request.file], caller),
            closure,
            options,
            request.secrets,
            submitter=caller.name,
            snapshot=request.snapshot,
        )
        jobs = [f"{run}.{number}" for number in plan.nodes if number]
        return {"run": str(run), "name": plan.nodes[0].name, "jobs": jobs}

    def create(
        self,
        tx: Transaction,
        context_of: Callable[[int], RunContext],
        closure: Closure,
        options: RunOptions,
        secrets: Mapping[str, str],
        *,
        submitter: str,
        snapshot: str | None = None,
        forge_run: str | None = None,
    ) -> tuple[int, Plan]:
        """Store and start a run. Its context can depend on its id."""
        options = options.model_copy(update={"has_groups": has_groups(closure.workflows)})
        row = {
            **dict.fromkeys(("name", "event", "repository"), ""),
            "context": {},
            "sources": closure.sources,
            "options": options.model_dump(mode="json"),
            "secrets": self._vault.seal(secrets),
            "submitter": submitter,
            "snapshot": snapshot,
            "forge_run": forge_run,
            "revision": FIRST_REVISION,
            "created_at": time.time(),
        }
        run = tx.execute(_INSERT_RUN, row).scalar_one()
        context = context_of(run)
        plan = Plan.start(context, closure.workflows)
        planned = {
            "name": plan.nodes[0].name,
            "event": context.github["event_name"],
            "repository": context.github["repository"],
            "context": vars(context),
        }
        tx.execute(_UPDATE_RUN, planned | {"run": run})
        new = Run(
            id=run,
            repository=context.github["repository"],
            submitter=submitter,
            sources=closure.sources,
            options=options,
            snapshot=snapshot,
            plan=plan,
        )
        self._planner.start(tx, new)
        log.info("run_submitted", run=run, name=planned["name"], submitter=submitter)
        return run, plan


def _context(request: RunRequest, workflow: Workflow, caller: Caller, run: int) -> RunContext:
    event = choose_event(workflow, request.event)
    check_secrets(event, request.secrets)
    github = github_context(
        request.checkout,
        event=event.name,
        payload=request.payload,
        workflow_name=workflow.name or request.file,
        workflow_file=request.file,
        run_id=run,
        run_number=run,
        actor=caller.name,
    )
    texts = given_inputs(event, github["event"], request.inputs)
    inputs = run_inputs(workflow, event, texts, Scope({"github": github, "vars": {**request.vars}}))
    if event.name == "workflow_dispatch":
        github["event"]["inputs"] = dispatch_inputs(inputs)
    return RunContext(
        file=request.file,
        github=github,
        vars=request.vars,
        inputs=inputs,
        jobs=request.jobs,
        matrix=request.matrix,
    )


def _command_workflow(command: Command) -> str:
    def literal(text: str) -> str:
        return text.replace("${{", "${{ '${{' }}")

    line = shlex.join(command.argv)
    job = {
        "name": literal(line if len(line) <= 60 else f"{line[:59]}…"),
        "runs-on": [literal(label) for label in command.labels] or "self-hosted",
        "container": literal(command.image or ""),
        "steps": [
            {"name": literal(command.argv[0]), "run": literal(f"exec {line}"), "shell": "sh"}
        ],
    }
    return json.dumps({"name": "exec", "on": "push", "jobs": {"exec": job}}, ensure_ascii=False)
