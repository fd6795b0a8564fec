"""The routes that daemons and their workers use."""

import asyncio
import time
from contextlib import suppress

from agent.hub import attempts, hosts, logs, reaper, signals
from agent.hub.api.routing import Call, Routes
from agent.hub.store.database import Transaction
from agent.protocol.callers import Role
from agent.protocol.errors import UnreachableError
from agent.protocol.messages import Finish, HostStatus, Orders, Poll, Registration
from agent.protocol.waiting import wait

routes = Routes()


@routes.add("PUT", "/hosts/{host}", Role.HOST)
async def register(call: Call) -> None:
    await call.hub.db.write(hosts.register, call.host, await call.body(Registration))
    call.hub.host_registered(call.host)


@routes.add("PUT", "/hosts/{host}/status", Role.HOST)
async def report(call: Call) -> None:
    await call.hub.db.write(hosts.report, call.host, await call.body(HostStatus))


@routes.add("POST", "/hosts/{host}/orders", Role.HOST)
async def orders(call: Call) -> Orders:
    """Answers as soon as the host's jobs differ from those that it says it has."""
    hub, name, poll, arrived = call.hub, call.host, await call.body(Poll), time.time()
    until = arrived + reaper.poll_seconds(hub.settings.hub.host_timeout_seconds)

    def look(tx: Transaction, first: bool) -> Orders:
        if first:
            hosts.arrived(tx, name, arrived)
        return attempts.orders(tx, hub.planner, hub.vault, name, poll)

    with hub.db.signals.watch(signals.of_host(name)) as changed:
        try:
            orders = await hub.db.write(look, first=True)
            while orders == Orders() and await wait(changed, until - time.time()):
                changed.clear()
                orders = await hub.db.write(look, first=False)
        except asyncio.CancelledError:
            if not hub.is_stopping:
                with suppress(UnreachableError):
                    await hub.db.write(attempts.host_left, hub.planner, name, arrived)
            raise
    return orders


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
    return await call.stream(await call.hub.blobs.stream(key))
