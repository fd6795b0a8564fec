"""The routes that daemons and their workers use."""

import asyncio
import random
import time
from contextlib import suppress
from http import HTTPStatus

from agent.hub import attempts, hosts, logs, reaper, signals
from agent.hub.api.routing import Call, Routes
from agent.hub.matching import Fit, Wants, fit
from agent.hub.store.database import Transaction
from agent.protocol.callers import Role
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError
from agent.protocol.messages import Finish, HostStatus, Orders, Poll, Registration, Welcome
from agent.protocol.waiting import wait

routes = Routes()


@routes.add("PUT", "/hosts/{host}", Role.HOST)
async def register(call: Call) -> Welcome:
    name, host, profiles = call.host, await call.body(Registration), call.hub.planner.profiles

    def store(tx: Transaction) -> None:
        hosts.register(tx, name, host)
        tx.signal(signals.of_host(name))  # a poll that is held is no longer its last sign of life

    def serves(profile: str) -> bool:
        return isinstance(fit(Wants((profile,), None, name), host, profiles, suggest=False), Fit)

    await call.hub.db.write(store)
    call.hub.host_registered(name)
    return Welcome(images=[p.image for key, p in profiles.items() if p.image and serves(key)])


@routes.add("PUT", "/hosts/{host}/status", Role.HOST)
async def report(call: Call) -> None:
    await call.hub.db.write(hosts.report, call.host, await call.body(HostStatus))


@routes.add("POST", "/hosts/{host}/orders", Role.HOST)
async def orders(call: Call) -> Orders:
    """Answers as soon as the host's jobs differ from those that it says it has."""
    hub, name, poll, arrived = call.hub, call.host, await call.body(Poll), time.time()
    # Hosts that came back together would otherwise poll together for ever, and hold up jobs.
    held = reaper.poll_seconds(hub.settings.hub.host_timeout_seconds) * random.uniform(0.6, 1)
    until = arrived + held

    def look(tx: Transaction) -> Orders:
        orders = attempts.orders(tx, hub.planner, hub.vault, name, poll)
        hosts.arrived(tx, name, arrived)
        return orders

    def look_again(tx: Transaction) -> Orders | None:
        """None if the host has polled since: this link may be dead, and its list out of date."""
        if not hosts.is_last_poll(tx, name, arrived):
            return None
        return attempts.orders(tx, hub.planner, hub.vault, name, poll)

    with hub.db.signals.watch(signals.of_host(name)) as changed:
        try:
            orders: Orders | None = await hub.db.write(look)
            while orders == Orders() and await wait(changed, until - time.time()):
                changed.clear()
                orders = await hub.db.write(look_again)
        except asyncio.CancelledError:
            if not hub.is_stopping:
                with suppress(UnreachableError):
                    await hub.db.write(attempts.host_left, hub.planner, name, arrived)
            raise
    return orders or Orders()


@routes.add("POST", "/attempts/{ticket}/begin", Role.HOST)
async def begin(call: Call) -> None:
    await call.hub.db.write(attempts.begin, call.attempt)


@routes.add("POST", "/attempts/{ticket}/log", Role.HOST)
async def append_log(call: Call) -> object:
    hub, offset, data = call.hub, call.number("offset", 0), await call.request.read()
    return {"offset": await logs.append(hub.db, hub.blobs, call.attempt, offset, data)}


@routes.add("POST", "/attempts/{ticket}/finish", Role.HOST)
async def finish(call: Call) -> None:
    await call.hub.db.write(
        attempts.finish, call.hub.planner, call.attempt, await call.body(Finish)
    )


@routes.add("GET", "/attempts/{ticket}/snapshot", Role.HOST)
async def snapshot(call: Call) -> object:
    key = await call.hub.db.read(attempts.snapshot_of, call.attempt)
    try:
        return await call.stream(await call.hub.blobs.stream(key))
    except FileNotFoundError:
        raise RefusedError(HTTPStatus.NOT_FOUND, "The run's snapshot is not stored.") from None
