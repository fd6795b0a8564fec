"""What becomes of an attempt whose host fails it, forgets it or falls silent."""

import asyncio

from agent.hub.reaper import Silence, count_silence
from agent.protocol.frames import Kind, decode, encode

LOST = {"state": "failed", "cause": "host_lost", "reason": "the host rebooted"}


async def log_of(api, job):
    frames = decode(await api.call(await api.token("user"), "POST", f"/jobs/{job}/log", {}))
    return [frame.data.decode() for frame in frames if frame.kind < Kind.JOB]


async def write(host, ticket, text, offset=0, status=200):
    path = f"/attempts/{ticket}/log?offset={offset}"
    return await host.call("POST", path, encode(Kind.OUTPUT, text.encode()), status=status)


async def test_a_begun_job_is_rerun_only_as_often_as_its_run_or_profile_allows(new_api, database):
    api = await new_api(database, profiles={"hardy": {"reruns": 2}})
    host = await api.host("host")
    hardy = {"command": {"argv": ["true"], "labels": ["hardy"]}}
    for request, attempts in (({}, 1), ({"reruns": 1}, 2), (hardy, 3)):
        job, expected = await api.submit(**request), []
        for number in range(1, attempts + 1):
            await write(host, ticket := await host.take(), f"try {number}")
            await host.finish(ticket, **LOST)
            again = f"Attempt {number} failed: the host rebooted. The job is queued again."
            expected += [f"try {number}", again]
        ended = await api.job(job)
        assert (ended["state"], ended["cause"]) == ("failed", "host_lost")
        assert await log_of(api, job) == expected[:-1]


async def test_a_job_that_never_begins_is_tried_five_times(api):
    host, job = await api.host("host"), await api.submit()
    for _ in range(5):
        await host.finish(await host.take(begin=False), **LOST)
    assert (await api.job(job))["state"] == "failed"


async def test_a_silent_hosts_late_writes_are_refused_and_it_is_told_to_stop(new_api, database):
    api = await new_api(database, {"host_timeout_seconds": 2})
    silent, job = await api.host("silent"), await api.submit()
    old = await silent.take(begin=False)
    other = await api.host("other")
    assert await other.take() == f"{job}-2"
    await other.finish(f"{job}-2")

    await silent.call("POST", f"/attempts/{old}/begin", status=403)
    await write(silent, old, "late" * 20_000, status=403)
    assert (await silent.poll())["cancel"][old]["count"] == 2
    await silent.finish(old, status=403, **LOST)
    await other.finish(f"{job}-2", status=409, state="failed")
    assert (await api.job(job))["state"] == "succeeded"
    assert await log_of(api, job) == [
        "Attempt 1 failed: silent was silent for 2.0s. The job is queued again."
    ]
    assert await api.hub.blobs.list("runs") == []


async def test_a_chunk_that_is_sent_twice_is_stored_once(api):
    host, job = await api.host("host"), await api.submit()
    ticket = await host.take()
    for text in ("small", "large" * 20_000):
        start = (await write(host, ticket, "", offset=10**9))["offset"]
        assert await write(host, ticket, text, start) == await write(host, ticket, text, start)
    assert await log_of(api, job) == ["small", "large" * 20_000]
    assert len(await api.hub.blobs.list("runs")) == 1


async def test_a_poll_from_before_a_job_began_does_not_lose_it(api):
    host, job = await api.host("host"), await api.submit()
    ticket = await host.take()
    stale = asyncio.create_task(host.call("POST", "/hosts/host/orders", {"attempts": {}}))
    await api.submit()
    assert [start["job"] for start in (await stale)["start"]] == ["2.1"]
    assert (await api.job(job))["state"] == "running"

    host.tickets.remove(ticket)  # now it really is lost
    await host.report()
    await host.poll()
    assert (await api.job(job))["reason"] == "host has lost track of it"


async def test_reports_that_overtake_each_other_leave_the_latest(api):
    host = await api.host("host")
    for last in range(8, 80, 8):
        reports = [{"sequence": last - n, "refusing": str(last - n)} for n in range(8)]
        await asyncio.gather(*(host.call("PUT", "/hosts/host/status", r) for r in reports))
        assert (await host.call("GET", "/status"))["host"]["reason"].endswith(f": {last}")


def test_silence_adds_up_until_a_poll_whatever_its_clock_says():
    before = {"quiet": Silence(50, 3), "behind": Silence(50, 3), "forgotten": Silence(50, 3)}
    assert count_silence(before, {"quiet": 50, "behind": 7, "new": 1}, 2) == {
        "quiet": Silence(50, 5),
        "behind": Silence(7, 0),
        "new": Silence(1, 0),
    }
