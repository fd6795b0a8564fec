"""What the hub knows of each host: what it has, how it is, and whether it is there."""

import time
from http import HTTPStatus

from sqlalchemy import bindparam, delete, insert, select, update

from agent.hub import signals
from agent.hub.rows import Attempt
from agent.hub.store.database import Record, Transaction
from agent.hub.store.schema import hosts, jobs, tokens
from agent.protocol.callers import Role
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.messages import HostStatus, Phase, Progress, Registration
from agent.protocol.states import ON_HOST, JobState

_THE_HOST = hosts.c.name == bindparam("host")
_LAST_STATUS = select(hosts.c.sequence, hosts.c.status).where(_THE_HOST)
_LAST_POLL = select(hosts.c.seen_at).where(_THE_HOST)
_UPDATE_IF_ONLINE = update(hosts).where(_THE_HOST, hosts.c.online)
NEW_VERSION = update(hosts).where(_THE_HOST).values(version=hosts.c.version + 1)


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
    tx.execute(NEW_VERSION, values | {"host": name})
    tx.signal(signals.QUEUE)


def lock_host(tx: Transaction, name: str) -> None:
    """Puts a host's reports in order, whichever hubs they reach."""
    tx.lock(f"host:{name}")


def register(tx: Transaction, name: str, registration: Registration) -> None:
    lock_host(tx, name)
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
    store_status(tx, name, registration.status)


def report(tx: Transaction, name: str, status: HostStatus) -> None:
    lock_host(tx, name)
    store_status(tx, name, status)


def store_status(tx: Transaction, name: str, status: HostStatus) -> None:
    """The caller has locked the host."""
    before = tx.execute(_LAST_STATUS, {"host": name}).first() or find_host(tx, name)
    if status.sequence <= before.sequence:
        return
    earlier = HostStatus.model_validate(before.status).attempts
    changed = {
        Attempt.parse(ticket, name): progress
        for ticket, progress in status.attempts.items()
        if progress != earlier.get(ticket, Progress())
    }
    for attempt in sorted(changed):
        _show_progress(tx, attempt, changed[attempt])
    room_changed(tx, name, status=status.model_dump(mode="json"), sequence=status.sequence)


def _show_progress(tx: Transaction, attempt: Attempt, progress: Progress) -> None:
    c = jobs.c
    state = JobState.HALTED if progress.phase is Phase.HALTED else JobState.RUNNING
    current = c.id == attempt.job.id, c.attempt == attempt.number, c.host == attempt.host
    tx.execute(
        update(jobs)
        .where(*current, c.state.in_(ON_HOST))
        .values(state=state, reason=progress.detail or None, halted_until=progress.until)
    )
    tx.signal(signals.of_run(attempt.run))


def arrived(tx: Transaction, name: str, at: float) -> None:
    """A poll has come in."""
    if not tx.execute(_UPDATE_IF_ONLINE, {"host": name, "seen_at": at}).rowcount:
        find_host(tx, name)
        room_changed(tx, name, online=True, seen_at=at)


def is_last_poll(tx: Transaction, name: str, arrived_at: float) -> bool:
    return tx.execute(_LAST_POLL, {"host": name}).scalar() == arrived_at


def go_offline(tx: Transaction, name: str, last_poll: float) -> None:
    """Unless a later poll has come in. One that is still held is woken, to be made again."""
    gone = update(hosts).where(hosts.c.name == name, hosts.c.seen_at == last_poll)
    tx.execute(gone.values(online=False, version=hosts.c.version + 1))
    tx.signal(signals.QUEUE, signals.of_host(name))


def drain(tx: Transaction, name: str, reason: str | None) -> None:
    tx.lock("dispatch")  # so that no job is on its way there once we have answered
    find_host(tx, name)
    room_changed(tx, name, drained=reason)


def forget(tx: Transaction, name: str) -> None:
    tx.lock("dispatch")
    busy = select(jobs.c.id).where(jobs.c.host == name, jobs.c.state.in_(ON_HOST))
    if find_host(tx, name).online or tx.execute(busy).first():
        raise UsageError(f"{name} is online or has jobs. Drain it and stop its daemon first.")
    tx.execute(delete(hosts).where(hosts.c.name == name))
    tx.execute(delete(tokens).where(tokens.c.role == Role.HOST, tokens.c.name == name))
    tx.signal(signals.QUEUE, signals.TOKENS)


def forget_presence(tx: Transaction) -> None:
    tx.execute(update(hosts).values(online=False, version=hosts.c.version + 1))
