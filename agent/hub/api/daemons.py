"""The routes that daemons and their workers use."""

import asyncio
import time
from contextlib import suppress

from agent.hub import attempts, hosts, logs, signals
from agent.hub.api.routing import Call, Routes
from agent.hub.callers import Role
from agent.protocol.errors import UnreachableError
from agent.protocol.messages import Finish, HostStatus, Orders, Poll, Registration
from agent.protocol.waiting import wait

routes = Routes()

POLL_SECONDS = 20  # within what proxies and NAT leave alone


@routes.add("PUT", "/hosts/{host}", Role.HOST)
async def register(call: Call) -> None:
    await call.hub.db.write(hosts.register, call.host, await call.body(Registration))
    call.hub.host_registered()


@routes.add("PUT", "/hosts/{host}/status", Role.HOST)
async def report(call: Call) -> None:
    await call.hub.db.write(hosts.report, call.host, await call.body(HostStatus))


@routes.add("POST", "/hosts/{host}/orders", Role.HOST)
async def orders(call: Call) -> Orders:
    """Answers as soon as the host's jobs differ from those that it says it has."""
    hub, name, poll, arrived = call.hub, call.host, await call.body(Poll), time.time()
    with hub.db.signals.watch(signals.of_host(name)) as changed:
        try:
            await hub.db.write(hosts.arrived, name, arrived)
            while True:
                changed.clear()
                orders = await hub.db.write(attempts.orders, hub.planner, hub.vault, name, poll)
                if orders != Orders() or not await wait(
                    changed, arrived + POLL_SECONDS - time.time()
                ):
                    return orders
        except asyncio.CancelledError:
            with suppress(UnreachableError):
                await hub.db.write(hosts.left, name, arrived)
            raise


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
