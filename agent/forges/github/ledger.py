"""The stored scale sets and runners, which the leader and every hub's routes both change."""

import time
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select, update

from agent.forges.forge import Forge
from agent.forges.github.scaling import Runner, Seen, Set, Taken
from agent.forges.github.wire import Item, Statistics
from agent.hub import signals
from agent.hub.hosts import closed_because
from agent.hub.plans import lock_run
from agent.hub.rows import Target
from agent.hub.store.database import Transaction
from agent.hub.store.schema import hosts, jobs, waits
from agent.protocol.messages import Result
from agent.protocol.origins import Origin
from agent.protocol.states import Cause, JobState


class Ledger:
    def __init__(self, forge: Forge) -> None:
        self._forge = forge
        self._state = forge.state

    def lock(self, tx: Transaction) -> None:
        """Take this before any change, and before any other lock."""
        tx.lock("github")

    def set(self, tx: Transaction, profile: str) -> Set | None:
        return self._state.get(tx, f"set/{profile}", Set)

    def sets(self, tx: Transaction) -> dict[str, Set]:
        return self._state.under(tx, "set/", Set)

    def put_set(self, tx: Transaction, profile: str, scale_set: Set) -> None:
        self._state.put(tx, f"set/{profile}", scale_set)

    def runner(self, tx: Transaction, job: str) -> Runner | None:
        return self._state.get(tx, f"runner/{job}", Runner)

    def put(self, tx: Transaction, runner: Runner) -> None:
        self._state.put(tx, f"runner/{runner.job}", runner)

    def forget(self, tx: Transaction, runner: Runner) -> None:
        self._state.remove(tx, f"runner/{runner.job}")

    def seen(self, tx: Transaction) -> dict[str, list[Seen]]:
        """By profile, oldest first."""
        runners, found = self._state.under(tx, "runner/", Runner), defaultdict(list)
        query = (
            select(*jobs.c["id", "state", "cause", "cancels"], waits.c.reason)
            .add_columns(*hosts.c["name", "online", "drained", "status"])
            .outerjoin(waits, waits.c.demand == jobs.c.demand)
            .outerjoin(hosts, hosts.c.name == jobs.c.host)
            .where(jobs.c.id.in_(runners))
        )
        for row in tx.execute(query.order_by(jobs.c.run)):
            runner, cause = runners.pop(row.id), row.cause and Cause(row.cause)
            closed = bool(row.name and closed_because(row))
            found[runner.profile].append(
                Seen(runner, JobState(row.state), cause, row.cancels > 0, bool(row.reason), closed)
            )
        for expired in runners.values():
            self.forget(tx, expired)
        return found

    def hear(
        self, tx: Transaction, profile: str, statistics: Statistics | None, items: Sequence[Item]
    ) -> tuple[bool, list[Item]]:
        """Safe to repeat. Returns whether the statistics agree, and the results that are news."""
        self.lock(tx)
        scale_set, results = self.set(tx, profile), []
        assert scale_set
        agrees = scale_set.hear(statistics, items, time.time())
        self.put_set(tx, profile, scale_set)
        for item in items:
            runner = self.runner(tx, job_of(item.runner_name))
            if not runner or item.message_type not in ("JobStarted", "JobCompleted"):
                continue
            before = runner.taken or Taken()
            taken = Taken(
                repository=item.repository or before.repository,
                workflow=before.workflow or item.workflow_file,
                name=item.job_display_name or before.name,
                event=item.event_name or before.event,
                from_fork=before.from_fork,
            )
            self.take(tx, runner, taken)
            if item.message_type == "JobCompleted" and runner.result is None:
                runner.result = item.result
                results.append(item)
            self.put(tx, runner)
        return agrees, results

    def take(self, tx: Transaction, runner: Runner, taken: Taken) -> None:
        """Show whose job the runner has, and stop one that may not use the profile."""
        before, runner.taken = runner.taken, taken
        if taken == before or not taken.repository:
            return
        forge, job = self._forge, Target.parse(runner.job)
        origin = Origin(forge.name, taken.repository, taken.from_fork)
        refusal = forge.vouch(
            tx, job, origin, workflow=taken.workflow, name=taken.name, event=taken.event
        )
        if refusal and not runner.refusal:
            runner.refusal = refusal
            if runner.reported:  # or else its worker has yet to ask, and will tell GitHub why
                forge.cancel(tx, job, refusal)

    def correct(self, tx: Transaction, runner: Runner, result: Result) -> None:
        """Of a job that has ended. Nothing depends on it, so its plan need not hear of this."""
        run = Target.parse(runner.job).run
        lock_run(tx, run)
        values = result.model_dump(include={"state", "cause", "reason"})
        tx.execute(update(jobs).where(jobs.c.run == run).values(values))
        tx.signal(signals.of_run(run))


def runner_name(host: str, job: str, unique: str) -> str:
    """At most 64 characters. People can find the host and the job by it, and so can `job_of`."""
    return f"{host[:40]}-{job}-{unique}"


def job_of(name: str) -> str:
    return name.rpartition("-")[0].rpartition("-")[2]
