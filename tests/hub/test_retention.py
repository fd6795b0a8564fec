"""What is old goes, with its blobs. What is young or still running stays."""

import asyncio
import json
import time
from urllib.parse import quote

from agent.hub.retention import DAY, sweep
from agent.protocol.frames import Kind, encode

ABOUT = {"key": "k", "version": "v", "name": "n", "kind": "whole", "upload": "u", "files": 1}


async def test_each_thing_expires_at_its_own_age(new_api, database, tmp_path):
    api = await new_api(database, storage={"cache_days": 7, "artifact_days": 30, "run_days": 90})
    hub, host, user = api.hub, await api.host("host"), await api.token("user")
    await api.submit()
    ticket = await host.take()
    await host.call("POST", f"/attempts/{ticket}/log", encode(Kind.OUTPUT, bytes(100_000)))
    for kind in ("caches", "artifacts"):
        await host.call("POST", f"/attempts/{ticket}/{kind}?about={quote(json.dumps(ABOUT))}", b"x")
    await host.finish(ticket)
    _, used = [await api.call(user, "POST", "/snapshots", b"tar") for _ in range(2)]
    unfinished = await api.submit(command={"argv": ["true"], "labels": ["nowhere"]}, **used)
    (draft := tmp_path / "blobs/caches/9#1").touch()

    async def left_after(days):
        await sweep(hub.db, hub.blobs, hub.settings, time.time() + days * DAY)
        keys = [key for top in ("runs", "caches", "snapshots") for key in await hub.blobs.list(top)]
        return sorted(key.split("/")[-2] for key in keys)

    assert await left_after(0.9) == ["artifacts", "caches", "logs", "snapshots", "snapshots"]
    assert draft.exists()
    assert await left_after(6.9) == ["artifacts", "caches", "logs", "snapshots"]
    assert not draft.exists()
    assert await left_after(29.9) == ["artifacts", "logs", "snapshots"]
    assert await left_after(89.9) == ["logs", "snapshots"]
    assert await left_after(90.1) == ["snapshots"]
    assert [job["id"] for job in await api.call(user, "GET", "/jobs")] == [unfinished]

    await api.call(user, "POST", f"/jobs/{unfinished}/cancel")
    while await hub.blobs.list("snapshots"):  # which goes at once, with no sweep
        await asyncio.sleep(0.01)
    await left_after(90.1)
    assert await api.submit() == "3.1"  # an id is not given out twice
