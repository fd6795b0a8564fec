"""What the hub knows of each host: what it has, how it is, and whether it is there."""

import time
from http import HTTPStatus

from sqlalchemy import insert, select, update

from agent.hub import signals
from agent.hub.rows import Attempt
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs
from agent.protocol.http import RefusedError
from agent.protocol.messages import HostStatus, Phase, Progress, Registration
from agent.protocol.states import ON_HOST, JobState


def find_host(tx: Transaction, name: str) -> Record:
    if (host := tx.execute(select(hosts).where(hosts.c.name == name)).first()) is None:
        raise RefusedError(
            HTTPStatus.NOT_FOUND, f"There is no host '{name}'; see `agent status --fleet`."
        )
    return host


def closed_because(host: Record) -> str | None:
    if not host.online:
        return f"{host.name} is offline"
    if host.drained:
        return f"{host.name} is drained: {host.drained}"
    if refusing := host.status.get("refusing"):
        return f"{host.name} takes no jobs: {refusing}"
    return None


def room_changed(tx: Transaction, name: str, **values: object) -> None:
    tx.execute(
        update(hosts).where(hosts.c.name == name).values(version=hosts.c.version + 1, **values)
    )
    tx.signal(signals.QUEUE)


def register(tx: Transaction, name: str, registration: Registration) -> None:
    now = time.time()
    values = {
        "registration": registration.model_dump(mode="json"),
        "registered_at": now,
        "sequence": -1,
        "online": True,
        "seen_at": now,
    }
    if not tx.execute(update(hosts).where(hosts.c.name == name).values(values)).rowcount:
        tx.execute(insert(hosts).values(name=name, status={}, version=0, **values))
    report(tx, name, registration.status)


def report(tx: Transaction, name: str, status: HostStatus) -> None:
    query = select(hosts.c.sequence, hosts.c.status).where(hosts.c.name == name)
    before = tx.execute(query).first() or find_host(tx, name)
    if status.sequence <= before.sequence:
        return
    earlier = HostStatus.model_validate(before.status).attempts
    for ticket, progress in status.attempts.items():
        if progress != earlier.get(ticket, Progress()):
            _show_progress(tx, Attempt.parse(ticket, name), progress)
    room_changed(tx, name, status=status.model_dump(mode="json"), sequence=status.sequence)


def _show_progress(tx: Transaction, attempt: Attempt, progress: Progress) -> None:
    c = jobs.c
    state = JobState.HALTED if progress.phase is Phase.HALTED else JobState.RUNNING
    current = c.id == attempt.job.id, c.attempt == attempt.number, c.host == attempt.host
    tx.execute(
        update(jobs)
        .where(*current, c.state.in_(ON_HOST))
        .values(state=state, reason=progress.detail or None)
    )
    tx.signal(signals.of_run(attempt.run))


def arrived(tx: Transaction, name: str, at: float) -> None:
    """A poll has come in."""
    seen = update(hosts).where(hosts.c.name == name, hosts.c.online).values(seen_at=at)
    if not tx.execute(seen).rowcount:
        find_host(tx, name)
        room_changed(tx, name, online=True, seen_at=at)


def left(tx: Transaction, name: str, arrived_at: float) -> None:
    """A poll was cut off. Unless a later one has come in, the host gets no more jobs."""
    gone = update(hosts).where(hosts.c.name == name, hosts.c.seen_at == arrived_at)
    if tx.execute(gone.values(online=False)).rowcount:
        room_changed(tx, name)


def forget_presence(tx: Transaction) -> None:
    tx.execute(update(hosts).values(online=False, version=hosts.c.version + 1))
