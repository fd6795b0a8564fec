"""Tells runs' plans what happens, and arbitrates what one plan cannot: concurrency groups."""

from collections.abc import Mapping
from http import HTTPStatus

from sqlalchemy import bindparam, select, update

from agent.hub.matching import Profiles, refusal
from agent.hub.plans import Plans, Run, Stored, lock_name, lock_run
from agent.hub.rows import RunOptions, Target, find_job
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import jobs
from agent.hub.vault import Vault
from agent.protocol.callers import Caller, Role
from agent.protocol.http import RefusedError
from agent.protocol.messages import Assignment, Resources, Result
from agent.protocol.states import Cause, JobState
from agent.workflow.model import Workflow
from agent.workflow.node import Node
from agent.workflow.plan import Plan

_RECORD_RESULT = (
    update(jobs).where(jobs.c.id == bindparam("job")).returning(jobs.c.state, jobs.c.host)
)
_MEMBERS = (
    select(*jobs.c["run", "number", "node", "holds_group", "cancels"])
    .where(jobs.c.concurrency_group == bindparam("group"))
    .order_by(jobs.c.queued_at, jobs.c.run, jobs.c.number)
)


class Planner:
    def __init__(self, profiles: Profiles) -> None:
        self.profiles = profiles
        self._plans = Plans()

    def start(self, tx: Transaction, run: Run) -> None:
        if run.options.has_groups:  # otherwise no one can reach it before the commit
            tx.lock(lock_name(run.id, has_groups=True))
        self._advance(run)
        self._settle(tx, run)

    def finish(self, tx: Transaction, job: Target, result: Result) -> None:
        def told(run: Run) -> Run:
            run.plan.finish(job.number, result.state, result.reason, result.cause, result.outputs)
            self._advance(run)
            return run

        run = self._plans.recall(tx, job.run)
        if (node := run.plan.nodes[job.number]).state.is_final:
            return
        details = result.model_dump(mode="json", exclude={"state", "cause", "reason"})
        values = {"job": job.id, "result": details, "touched": bool(result.touched_by)}
        state, host = tx.execute(_RECORD_RESULT, values).one()
        run.stored[job.number] = Stored(JobState(state), host)
        if any(map(run.was_dispatchable, told(run).plan.changed - {node})):
            # `fail-fast` cancels other jobs, and now it matters which of them have started.
            run = told(self._plans.to_change(tx, job.run))
        self._settle(tx, run)

    def cancel(self, tx: Transaction, target: Target, caller: Caller) -> str:
        """Returns the state that it is now in."""
        find_job(tx, target)
        check_owner(lock_run(tx, target.run), caller, "cancel")
        return self.stop(tx, target, f"cancelled by {caller.name}")

    def stop(self, tx: Transaction, target: Target, reason: str) -> str:
        run = self._plans.to_change(tx, target.run)
        run.plan.cancel(target.number, reason)
        self._advance(run)
        self._settle(tx, run)
        return run.plan.nodes[target.number].state

    def rename(self, tx: Transaction, job: Target, name: str) -> None:
        run = self._plans.to_change(tx, job.run)
        run.plan.nodes[job.number].name = name
        run.plan.changed.add(run.plan.nodes[job.number])
        self._settle(tx, run)

    def assignment(self, tx: Transaction, job: Record, vault: Vault) -> Assignment:
        run, sealed = self._plans.to_read(tx, job.run)
        node, options = run.plan.nodes[job.number], run.options
        resources = Resources(**job.resources)
        profile = self.profiles.get(resources.profile or "")
        return Assignment(
            job=job.id,
            attempt=job.attempt,
            run=str(job.run),
            name=node.name,
            file=node.file,
            source="" if options.runner else run.sources[node.file],
            runner=options.runner,
            origin=options.origin,
            max_grace_seconds=options.max_grace_seconds,
            key=node.key,
            contexts=run.plan.contexts(job.number),
            secrets=run.plan.secrets(job.number, vault.open(sealed)),
            resources=resources,
            queued_seconds=job.started_at - job.queued_at,
            log_start=job.log_start,
            from_operator=options.operator_of == job.host,
            snapshot=run.snapshot,
            timeout_minutes=node.timeout_minutes,
            halt=[*options.halt, *(profile.halt if profile else ())],
            debug=options.debug,
            is_command=options.is_command,
        )

    def _advance(self, run: Run) -> None:
        def refused(node: Node) -> str | None:
            if node.state is not JobState.QUEUED:
                return None
            return refusal(node.labels, self.profiles, run.submitter, run.options.origin)

        run.plan.advance()
        while doomed := [(node, why) for node in run.plan.changed if (why := refused(node))]:
            for node, why in doomed:
                run.plan.finish(node.number, JobState.FAILED, why, Cause.NO_HOST)
            run.plan.advance()

    def _settle(self, tx: Transaction, first: Run) -> None:
        """Store a run, and every other that a concurrency group passes the change on to."""
        opened: dict[int, Run] = {}
        unsettled, groups = list[Run](), self._store(tx, first)

        def plan_of(row: Record) -> Plan:
            if row.run not in opened:
                opened[row.run] = self._plans.to_change(tx, row.run)
            unsettled.append(opened[row.run])
            return opened[row.run].plan

        while unsettled or groups:
            if unsettled:
                self._advance(run := unsettled.pop())
                groups |= self._store(tx, run)
                continue
            members = tx.execute(_MEMBERS, {"group": groups.pop()}).all()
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

    def _store(self, tx: Transaction, run: Run) -> set[str]:
        """Returns the groups whose members may have changed."""
        groups = {run.group_key(node) for node in run.plan.changed if node.group}
        self._plans.store(tx, run, self.profiles)
        return groups


def check_owner(run: Record, caller: Caller, verb: str) -> None:
    if caller.role is Role.ADMIN:
        return
    if origin := RunOptions(**run.options).origin:
        if not origin.is_among(caller.repositories):
            raise RefusedError(
                HTTPStatus.FORBIDDEN,
                f"Run {run.id} is from a forge. To {verb} it, ask an admin for a token from "
                f"`agent token create NAME --repo {origin.repository or 'OWNER/NAME'}`.",
            )
    elif caller.name != run.submitter:
        raise RefusedError(
            HTTPStatus.FORBIDDEN,
            f"Run {run.id} is {run.submitter}'s. Only they or an admin may {verb} it.",
        )


def has_groups(workflows: Mapping[str, Workflow]) -> bool:
    return any(
        workflow.concurrency or any(job.concurrency for job in workflow.jobs.values())
        for workflow in workflows.values()
    )
