"""The routes that the `agent` command uses."""

from agent.hub import following, views
from agent.hub.api.routing import Call, Routes
from agent.hub.rows import Target
from agent.protocol.callers import Role
from agent.protocol.messages import Follow, RunRequest

routes = Routes()

MAX_JOBS_LISTED = 100_000


@routes.add("GET", "/status", Role.GUEST, Role.USER, Role.HOST, Role.METRICS)
async def status(call: Call) -> object:
    hub = call.hub
    await hub.settled()
    name = call.host_named(call.request.query.get("host"))
    view = await (hub.db.read(views.host_status, name) if name else hub.db.read(views.fleet_status))
    return await hub.metrics.with_telemetry(view)


@routes.add("GET", "/fleet", Role.GUEST, Role.USER, Role.METRICS)
async def fleet(call: Call) -> object:
    await call.hub.settled()
    return await call.hub.metrics.with_telemetry(await call.hub.db.read(views.fleet_status))


@routes.add("GET", "/jobs", Role.USER)
async def jobs(call: Call) -> object:
    run = call.request.query.get("run")
    limit = min(call.number("limit", 1000), MAX_JOBS_LISTED)
    return await call.hub.db.read(views.recent_jobs, limit, Target.parse(run) if run else None)


@routes.add("POST", "/snapshots", Role.USER)
async def upload_snapshot(call: Call) -> object:
    return {"snapshot": await call.hub.intake.store_snapshot(call.request.content.iter_any())}


@routes.add("POST", "/runs", Role.USER)
async def submit(call: Call) -> object:
    await call.hub.settled()
    return await call.hub.intake.submit(await call.body(RunRequest), call.caller)


@routes.add("GET", "/jobs/{id}", Role.USER)
async def outcome(call: Call) -> object:
    return await call.hub.db.read(views.outcome, call.target)


@routes.add("POST", "/jobs/{id}/log", Role.USER)
async def log(call: Call) -> object:
    hub, wanted = call.hub, await call.body(Follow)
    return await call.stream(
        following.stream(hub.db, hub.blobs, call.target, wanted.offsets, wanted.follow)
    )


@routes.add("POST", "/jobs/{id}/cancel", Role.USER)
async def cancel(call: Call) -> object:
    return {"state": await call.hub.db.write(call.hub.planner.cancel, call.target, call.caller)}
