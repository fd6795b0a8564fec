"""The routes for caches and artifacts. An upload says what it is in its query's `about`."""

from agent.hub import artifacts, caches
from agent.hub.api.routing import Call, M, Routes
from agent.protocol.callers import Role
from agent.protocol.storage import CacheQuery, NewArtifact, NewCache
from agent.serving import validated

routes = Routes()

_NUMBER = "{number:[0-9]{1,9}}"


def _number(call: Call) -> int:
    return int(call.request.match_info["number"])


def _about(call: Call, model: type[M]) -> M:
    return validated(model, call.request.query.get("about", "").encode())


@routes.add("POST", "/attempts/{ticket}/caches/find", Role.HOST)
async def find_cache(call: Call) -> object:
    return await call.hub.db.write(caches.find, call.attempt, await call.body(CacheQuery))


@routes.add("POST", "/attempts/{ticket}/caches", Role.HOST)
async def save_cache(call: Call) -> object:
    hub, new, chunks = call.hub, _about(call, NewCache), call.request.content.iter_any()
    return await caches.save(hub.db, hub.blobs, hub.settings, call.attempt, new, chunks)


@routes.add("GET", "/attempts/{ticket}/caches/" + _NUMBER, Role.HOST)
async def restore_cache(call: Call) -> object:
    hub = call.hub
    return await call.stream(await caches.content(hub.db, hub.blobs, call.attempt, _number(call)))


@routes.add("DELETE", "/attempts/{ticket}/caches/" + _NUMBER, Role.HOST)
async def discard_cache(call: Call) -> None:
    await caches.discard(call.hub.db, call.hub.blobs, call.attempt, _number(call))


@routes.add("POST", "/attempts/{ticket}/artifacts", Role.HOST)
async def save_artifact(call: Call) -> object:
    hub, new, chunks = call.hub, _about(call, NewArtifact), call.request.content.iter_any()
    return await artifacts.save(hub.db, hub.blobs, hub.settings, call.attempt, new, chunks)


@routes.add("DELETE", "/attempts/{ticket}/artifacts/" + _NUMBER, Role.HOST)
async def remove_artifact(call: Call) -> None:
    await artifacts.remove(call.hub.db, call.hub.blobs, call.attempt, _number(call))


@routes.add("GET", "/attempts/{ticket}/runs/{id}/artifacts", Role.HOST)
async def artifacts_for_job(call: Call) -> object:
    await call.hub.db.read(artifacts.check_readable, call.attempt, call.target.run)
    return await list_artifacts(call)


@routes.add("GET", "/attempts/{ticket}/runs/{id}/artifacts/" + _NUMBER, Role.HOST)
async def artifact_for_job(call: Call) -> object:
    await call.hub.db.read(artifacts.check_readable, call.attempt, call.target.run)
    return await download_artifact(call)


@routes.add("GET", "/runs/{id}/artifacts", Role.USER)
async def list_artifacts(call: Call) -> object:
    listed = await call.hub.db.read(artifacts.listing, call.target.run)
    return [artifact.model_dump() for artifact in listed]


@routes.add("GET", "/runs/{id}/artifacts/" + _NUMBER, Role.USER)
async def download_artifact(call: Call) -> object:
    hub, run = call.hub, call.target.run
    return await call.stream(await artifacts.content(hub.db, hub.blobs, run, _number(call)))
