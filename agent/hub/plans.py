"""Runs' plans, as rows of `jobs` and in memory.

To read a whole plan for each of its jobs would take quadratic time, so the latest are kept. Each
change draws a new `revision` for the run, which shows up a plan that another hub has moved past,
or whose transaction was rolled back.
"""

import hashlib
import secrets
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import bindparam, insert, select, update

from agent.hub import signals
from agent.hub.hosts import room_changed
from agent.hub.matching import Profiles, Wants, profiles_in
from agent.hub.metrics import UNSTARTED_JOBS
from agent.hub.rows import RunOptions, Target, update_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs, runs
from agent.protocol.states import ON_HOST, JobState
from agent.workflow.node import Node, RunContext
from agent.workflow.parse import parse_workflow
from agent.workflow.plan import Plan

parsed = lru_cache(maxsize=128)(parse_workflow)

# A point of priority is worth this much waiting, so a job of any priority ages to the front.
AGEING_SECONDS = 60
KEPT_PLANS = 128
FIRST_REVISION = ""

_NODE = TypeAdapter(Node)
# These are columns, which the dispatcher and the hosts' reports change as well.
_IN_COLUMNS = {"state", "reason", "cause", "cancels", "cancel_reason"}
_UNSET = dict.fromkeys(("demand", "wants", "rank", "queued_at", "halted_until", "finished_at"))

_UNSTARTED = None, JobState.BLOCKED, JobState.QUEUED
_THE_RUN = runs.c.id == bindparam("run")
_RUN = select(runs).where(_THE_RUN)
_RUN_IN_BRIEF = select(*runs.c["id", "submitter", "options", "revision", "secrets"]).where(_THE_RUN)
_UPDATE_RUN = update(runs).where(_THE_RUN)
_REVISE = _UPDATE_RUN.where(runs.c.revision == bindparam("known"))
_NODES = (
    select(*jobs.c["number", "node", "host", *_IN_COLUMNS])
    .where(jobs.c.run == bindparam("run"))
    .order_by(jobs.c.number)
)
_LOCKED_NODES = _NODES.with_for_update()
_INSERT_JOB = insert(jobs)


class Stored(NamedTuple):
    """A node as in its row."""

    state: JobState
    host: str | None


@dataclass(kw_only=True)
class Run:
    id: int
    repository: str
    submitter: str
    sources: dict[str, str]
    options: RunOptions
    snapshot: str | None
    plan: Plan
    stored: dict[int, Stored] = field(default_factory=dict)
    revisions: list[str] = field(default_factory=lambda: [FIRST_REVISION])  # that it has had here

    def group_key(self, node: Node) -> str:
        """Anyone can claim a repository's name, which must not let them cancel a forge's runs."""
        forge = self.options.origin.forge if self.options.origin else ""
        key = f"{forge}:{self.repository.lower()} {node.group}"
        return hashlib.sha256(key.encode()).hexdigest()

    def was_dispatchable(self, node: Node) -> bool:
        """Whether the dispatcher or a host can have changed its row since we stored it."""
        stored = self.stored.get(node.number)
        return not node.is_call and stored is not None and stored.state is not JobState.BLOCKED


class Plans:
    def __init__(self) -> None:
        self._kept: dict[int, Run] = {}  # the least recently used first

    def to_read(self, tx: Transaction, id: int) -> tuple[Run, bytes | None]:
        """With its sealed secrets. The plan may be ahead of the database, which changes nothing
        that a job is given once it is queued."""
        row = tx.execute(_RUN_IN_BRIEF, {"run": id}).one()
        run = self._kept.get(id)
        if run is None or row.revision not in run.revisions:
            self._keep(run := _load(tx, id, locked=False))
        return run, row.secrets

    def to_change(self, tx: Transaction, id: int) -> Run:
        """With all its jobs as they are now, and locked."""
        lock_run(tx, id)
        tx.execute(_UPDATE_RUN, {"run": id, "revision": _new_revision()})
        return _load(tx, id, locked=True)

    def recall(self, tx: Transaction, id: int) -> Run:
        """To change, but it may take a job that has since started for one that is queued."""
        if run := self._kept.get(id):
            tx.lock(lock_name(id, run.options.has_groups))
            known, new = run.revisions[-1], _new_revision()
            if tx.execute(_REVISE, {"run": id, "known": known, "revision": new}).rowcount:
                run.revisions.append(new)
                return run
        return self.to_change(tx, id)

    def store(self, tx: Transaction, run: Run, profiles: Profiles) -> None:
        _store_nodes(tx, run, profiles)
        if not (root := run.plan.nodes[0]).state.is_final:
            self._keep(run)
        elif root in run.plan.changed:
            self._kept.pop(run.id, None)
            tx.execute(_UPDATE_RUN, {"run": run.id, "secrets": None, "finished_at": time.time()})
            if run.snapshot:
                tx.signal(signals.SNAPSHOTS)
        run.plan.changed.clear()
        tx.signal(signals.of_run(run.id))

    def _keep(self, run: Run) -> None:
        self._kept.pop(run.id, None)
        self._kept[run.id] = run
        if len(self._kept) > KEPT_PLANS:
            del self._kept[next(iter(self._kept))]


def lock_name(run: int, has_groups: bool) -> str:
    """Runs that can reach each other share one lock."""
    return "groups" if has_groups else f"run:{run}"


def lock_run(tx: Transaction, run: int) -> Record:
    """Take this before any of the run's rows."""
    if (row := tx.execute(_RUN_IN_BRIEF, {"run": run}).first()) is None:
        raise Target(run).missing()
    tx.lock(lock_name(run, row.options["has_groups"]))
    return row


def _new_revision() -> str:
    return secrets.token_hex(8)


def _load(tx: Transaction, id: int, locked: bool) -> Run:
    row = tx.execute(_RUN, {"run": id}).one()
    stored = tx.execute(_LOCKED_NODES if locked else _NODES, {"run": id}).all()
    nodes = [
        _NODE.validate_python(job.node | {name: getattr(job, name) for name in _IN_COLUMNS})
        for job in stored
    ]
    workflows = {name: parsed(source, name) for name, source in row.sources.items()}
    return Run(
        id=id,
        repository=row.repository,
        submitter=row.submitter,
        sources=row.sources,
        options=RunOptions(**row.options),
        snapshot=row.snapshot,
        plan=Plan(RunContext(**row.context), workflows, nodes),
        stored={job.number: Stored(JobState(job.state), job.host) for job in stored},
        revisions=[row.revision],
    )


def _store_nodes(tx: Transaction, run: Run, profiles: Profiles) -> None:
    now, new = time.time(), []
    parents = {node.parent for node in run.plan.nodes.values()}
    for node in sorted(run.plan.changed, key=lambda node: node.number):
        id = Target(run.id, node.number).id
        before, host = run.stored.get(node.number, (None, None))
        values = _columns(run, node, before, now, profiles)
        values["listed"] = bool(node.key) and node.number not in parents
        if before is None:
            new.append(_UNSET | values | {"id": id, "run": run.id, "number": node.number})
        else:
            update_job(tx, id, **values)
        if node.state is JobState.QUEUED or before is JobState.QUEUED:
            tx.signal(signals.QUEUE)
        if node.cause and values["listed"] and before in _UNSTARTED:
            UNSTARTED_JOBS.labels(node.cause).inc()
        if host and before in ON_HOST:
            if node.state.is_final:
                room_changed(tx, host)
            else:
                tx.signal(signals.of_host(host))
        run.stored[node.number] = Stored(node.state, host)
    if new:
        tx.execute(_INSERT_JOB, new)


def _columns(
    run: Run, node: Node, before: JobState | None, now: float, profiles: Profiles
) -> dict[str, Any]:
    in_group = node.holds_group or node.awaits_group
    values: dict[str, Any] = {
        **{name: getattr(node, name) for name in ("name", "holds_group", *_IN_COLUMNS)},
        "node": _NODE.dump_python(node, mode="json", exclude=_IN_COLUMNS),
        "concurrency_group": run.group_key(node) if in_group else None,
    }
    if node.state.is_final:
        return values | {"demand": None, "halted_until": None, "finished_at": now}
    if node.awaits_group:
        return values | {"queued_at": now}
    if node.state is JobState.QUEUED and before is not JobState.QUEUED:
        wants = Wants(tuple(node.labels), node.image, run.options.operator_of)
        own = profiles_in(node.labels, profiles).values()
        rank = now - AGEING_SECONDS * (run.options.priority + sum(p.priority for p in own))
        return values | {"demand": wants.demand, "wants": wants, "rank": rank, "queued_at": now}
    return values
