"""Keeps runs' plans in the database, and arbitrates what one plan cannot: concurrency groups."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import bindparam, insert, select, update

from agent.hub import signals
from agent.hub.hosts import room_changed
from agent.hub.matching import Profiles, Wants, profiles_in, refusal
from agent.hub.rows import RunOptions, Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs, runs
from agent.hub.vault import Vault
from agent.protocol.callers import Caller, Role
from agent.protocol.http import RefusedError
from agent.protocol.messages import Assignment, Resources, Result
from agent.protocol.states import ON_HOST, Cause, JobState
from agent.workflow.model import Workflow
from agent.workflow.node import Node, RunContext
from agent.workflow.parse import parse_workflow
from agent.workflow.plan import Plan

parsed = lru_cache(maxsize=128)(parse_workflow)

# A point of priority is worth this much waiting, so a job of any priority ages to the front.
AGEING_SECONDS = 60

_NODE = TypeAdapter(Node)
# These are columns, which the dispatcher and the hosts' reports change as well.
_IN_COLUMNS = {"state", "reason", "cause", "cancels", "cancel_reason"}
_NODES = (
    select(*jobs.c["number", "node", "host", *_IN_COLUMNS])
    .where(jobs.c.run == bindparam("run"))
    .order_by(jobs.c.number)
)


@dataclass
class OpenRun:
    """A run whose plan is being worked on in this transaction."""

    row: Record
    plan: Plan
    stored: dict[int, tuple[JobState, str | None]]  # each node's state and host, as in its row


class Planner:
    def __init__(self, profiles: Profiles) -> None:
        self.profiles = profiles

    def start(self, tx: Transaction, run: int, plan: Plan) -> None:
        row = lock_run(tx, run)
        self._settle(tx, OpenRun(row, plan, {}))

    def finish(self, tx: Transaction, job: Target, result: Result) -> None:
        with self._changing(tx, job.run) as plan:
            if not plan.nodes[job.number].state.is_final:
                details = result.model_dump(mode="json", exclude={"state", "cause", "reason"})
                values = {"result": details, "touched": bool(result.touched_by)}
                tx.execute(update(jobs).where(jobs.c.id == job.id), values)
                plan.finish(job.number, result.state, result.reason, result.cause, result.outputs)

    def cancel(self, tx: Transaction, target: Target, caller: Caller) -> str:
        """Returns the state that it is now in."""
        find_job(tx, target)
        check_owner(lock_run(tx, target.run), caller, "cancel")
        with self._changing(tx, target.run) as plan:
            plan.cancel(target.number, f"cancelled by {caller.name}")
        return plan.nodes[target.number].state

    def assignment(self, tx: Transaction, job: Record, vault: Vault) -> Assignment:
        run = _open(tx, job.run, to_change=False)
        node, options = run.plan.nodes[job.number], RunOptions(**run.row.options)
        resources = Resources(**job.resources)
        profile = self.profiles.get(resources.profile or "")
        return Assignment(
            job=job.id,
            attempt=job.attempt,
            run=str(job.run),
            name=node.name,
            file=node.file,
            source=run.row.sources[node.file],
            key=node.key,
            contexts=run.plan.contexts(job.number),
            secrets=run.plan.secrets(job.number, vault.open(run.row.secrets)),
            resources=resources,
            queued_seconds=job.started_at - job.queued_at,
            log_start=job.log_start,
            from_operator=options.operator_of == job.host,
            snapshot=run.row.snapshot,
            timeout_minutes=node.timeout_minutes,
            halt=[*options.halt, *(profile.halt if profile else ())],
            **options.model_dump(include={"debug", "is_command"}),
        )

    @contextmanager
    def _changing(self, tx: Transaction, run_id: int) -> Iterator[Plan]:
        run = _open(tx, run_id)
        yield run.plan
        self._settle(tx, run)

    def _settle(self, tx: Transaction, first: OpenRun) -> None:
        """Advance a run, and every other that a concurrency group passes the change on to."""
        opened = {first.row.id: first}
        unsettled, groups = [first], set[str]()

        def plan_of(row: Record) -> Plan:
            if row.run not in opened:
                opened[row.run] = _open(tx, row.run)
            unsettled.append(opened[row.run])
            return opened[row.run].plan

        while unsettled or groups:
            if unsettled:
                groups |= self._advance(tx, unsettled.pop())
                continue
            members = _members(tx, groups.pop())
            holder = next((row for row in members if row.holds_group), None)
            waiting = [row for row in members if not row.holds_group]
            if waiting and not holder:
                plan_of(waiting[0]).admit(waiting[0].number)
            elif waiting and holder:
                # As on GitHub, one may wait, and a newer one takes its place.
                *superseded, newest = waiting
                if newest.node["cancel_in_progress"] and not holder.cancels:
                    superseded.append(holder)
                reason = f"superseded by run {newest.run} in its concurrency group"
                for row in superseded:
                    plan_of(row).cancel(row.number, reason)

    def _advance(self, tx: Transaction, run: OpenRun) -> set[str]:
        """Advance and store. Returns the groups whose members may have changed."""
        plan = run.plan
        plan.advance()
        while refused := [(n, why) for n in plan.changed if (why := self._refusal(run, n))]:
            for node, why in refused:
                plan.finish(node.number, JobState.FAILED, why, Cause.NO_HOST)
            plan.advance()
        groups = {_group_key(run, node) for node in plan.changed if node.group}
        _store(tx, run, self.profiles)
        return groups

    def _refusal(self, run: OpenRun, node: Node) -> str | None:
        if node.state is not JobState.QUEUED:
            return None
        return refusal(node.labels, self.profiles, run.row.submitter)


def lock_run(tx: Transaction, run: int) -> Record:
    """Take this before any of the run's rows. Runs that can reach each other share one lock."""
    if (row := tx.execute(select(runs).where(runs.c.id == run)).first()) is None:
        raise Target(run).missing()
    tx.lock("groups" if row.options["has_groups"] else f"run:{run}")
    return row


def check_owner(run: Record, caller: Caller, verb: str) -> None:
    if caller.role is not Role.ADMIN and caller.name != run.submitter:
        raise RefusedError(
            HTTPStatus.FORBIDDEN,
            f"Run {run.id} is {run.submitter}'s. Only they or an admin may {verb} it.",
        )


def has_groups(workflows: Mapping[str, Workflow]) -> bool:
    return any(
        workflow.concurrency or any(job.concurrency for job in workflow.jobs.values())
        for workflow in workflows.values()
    )


def _open(tx: Transaction, run: int, to_change: bool = True) -> OpenRun:
    row = lock_run(tx, run) if to_change else tx.execute(select(runs).where(runs.c.id == run)).one()
    stored = tx.execute(_NODES.with_for_update() if to_change else _NODES, {"run": run}).all()
    nodes = [
        _NODE.validate_python(job.node | {name: getattr(job, name) for name in _IN_COLUMNS})
        for job in stored
    ]
    workflows = {name: parsed(source, name) for name, source in row.sources.items()}
    plan = Plan(RunContext(**row.context), workflows, nodes)
    return OpenRun(row, plan, {job.number: (JobState(job.state), job.host) for job in stored})


def _group_key(run: OpenRun, node: Node) -> str:
    return hashlib.sha256(f"{run.row.repository.lower()} {node.group}".encode()).hexdigest()


def _members(tx: Transaction, group: str) -> list[Record]:
    query = select(*jobs.c["run", "number", "node", "holds_group", "cancels"])
    query = query.where(jobs.c.concurrency_group == group)
    return list(tx.execute(query.order_by(jobs.c.queued_at, jobs.c.run, jobs.c.number)))


def _store(tx: Transaction, run: OpenRun, profiles: Profiles) -> None:
    now, id, new = time.time(), run.row.id, []
    parents = {node.parent for node in run.plan.nodes.values()}
    for node in sorted(run.plan.changed, key=lambda node: node.number):
        before, host = run.stored.get(node.number, (None, None))
        values = _columns(run, node, before, now, profiles)
        values["listed"] = bool(node.key) and node.number not in parents
        if before is None:
            new.append(_UNSET | values | {"id": f"{id}.{node.number}", "run": id})
        else:
            tx.execute(update(jobs).where(jobs.c.id == f"{id}.{node.number}"), values)
        if node.state is JobState.QUEUED or before is JobState.QUEUED:
            tx.signal(signals.QUEUE)
        if host and before in ON_HOST:
            if node.state.is_final:
                room_changed(tx, host)
            else:
                tx.signal(signals.of_host(host))
        run.stored[node.number] = node.state, host
    if new:
        tx.execute(insert(jobs), new)
    if (root := run.plan.nodes[0]) in run.plan.changed and root.state.is_final:
        tx.execute(update(runs).where(runs.c.id == id).values(secrets=None, finished_at=now))
        if run.row.snapshot:
            tx.signal(signals.SNAPSHOTS)
    run.plan.changed.clear()
    tx.signal(signals.of_run(id))


_UNSET = dict.fromkeys(("demand", "wants", "rank", "queued_at", "halted_until", "finished_at"))


def _columns(
    run: OpenRun, node: Node, before: JobState | None, now: float, profiles: Profiles
) -> dict[str, Any]:
    in_group = node.holds_group or node.awaits_group
    values: dict[str, Any] = {
        **{name: getattr(node, name) for name in ("number", "name", "holds_group", *_IN_COLUMNS)},
        "node": _NODE.dump_python(node, mode="json", exclude=_IN_COLUMNS),
        "concurrency_group": _group_key(run, node) if in_group else None,
    }
    if node.state.is_final:
        return values | {"demand": None, "halted_until": None, "finished_at": now}
    if node.awaits_group:
        return values | {"queued_at": now}
    if node.state is JobState.QUEUED and before is not JobState.QUEUED:
        options = RunOptions(**run.row.options)
        wants = Wants(tuple(node.labels), node.image, options.operator_of)
        own = profiles_in(node.labels, profiles).values()
        rank = now - AGEING_SECONDS * (options.priority + sum(profile.priority for profile in own))
        return values | {"demand": wants.demand, "wants": wants, "rank": rank, "queued_at": now}
    return values
