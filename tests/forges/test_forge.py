"""Room, runs and rights, on a hub whose hosts are only calls to its API."""

import pytest
from sqlalchemy import select

from agent.config import Profile
from agent.forges.forge import Forge, served
from agent.hub import hosts
from agent.hub.intake import Closure
from agent.hub.matching import refusal
from agent.hub.plans import parsed
from agent.hub.store.forge_schema import forge_state
from agent.protocol.messages import RunnerJob
from agent.protocol.origins import Origin
from agent.workflow.node import RunContext
from tests.hub.conftest import database, new_api  # noqa: F401

PROFILES = {
    "any": {"reruns": 3},
    "one": {"devices": "gpu"},
    "private": {"allow": ["repo:Acme/*", "repo:github:solo/app", "user:acme/app"]},
    "granted": {"allow": ["repo:acme/app"], "grants": {"host_pid": True}},
}
SOURCE = "on: push\njobs: {a: {runs-on: any, steps: [run: x]}}"


@pytest.fixture
async def api(new_api, database):  # noqa: F811
    return await new_api(database, profiles=PROFILES)


@pytest.fixture
def forge(api):
    return Forge("gitea", api.hub)


async def start(forge, ref="refs/heads/main", repository="acme/app", from_fork=False):
    github = {"repository": repository, "event_name": "push", "ref": ref, "base_ref": ""}
    github |= {"server_url": "", "event": {"repository": {"default_branch": "main"}}}
    closure = Closure({"w": SOURCE}, {"w": parsed(SOURCE, "w")})
    origin, context = Origin("gitea", repository, from_fork), RunContext(file="w", github=github)
    return await forge.hub.db.write(forge.start_run, origin, context, closure, {})


@pytest.mark.parametrize(
    ("profile", "origin", "refused"),
    [
        ("private", Origin("gitea", "acme/APP"), None),
        ("private", Origin("gitea", "acme/app", from_fork=True), None),
        ("private", Origin("github", "solo/app"), None),
        ("private", Origin("gitea", "solo/app"), "is not for solo/app"),
        ("private", Origin("gitea", "acme2/app"), "is not for acme2/app"),
        ("private", None, "is not for ann"),
        ("granted", Origin("gitea", "acme/app"), None),
        ("granted", Origin("gitea", "acme/app", from_fork=True), "never serves a fork"),
    ],
)
def test_a_profile_is_for_the_repositories_it_allows(profile, origin, refused):
    why = refusal([profile], {profile: Profile(**PROFILES[profile])}, "ann", origin)
    assert refused in why if refused else why is None


def test_a_forge_is_offered_only_profiles_that_its_jobs_may_use():
    allowed = ["user:ann", "repo:acme/app", "repo:github:acme/*", "repo:gitea:acme/*"]
    profiles = {"open": Profile()} | {entry: Profile(allow=[entry]) for entry in allowed}
    for forge in ("gitea", "github"):
        assert [*served(forge, profiles)] == ["open", "repo:acme/app", f"repo:{forge}:acme/*"]


async def test_room_is_what_is_left_behind_the_queue(api, forge):
    assert await forge.room(["any"]) == {"any": 0}
    await api.host("h")
    await start(forge)
    assert await forge.room(["any", "one"]) == {"any": 99, "one": 0}
    assert await forge.room(["any"], most=1) == {"any": 1}
    await api.hub.db.write(hosts.drain, "h", "repairs")
    assert await forge.room(["any"]) == {"any": 0}


async def test_a_runner_is_judged_once_it_has_a_job(api, forge):
    host, runner = await api.host("h"), RunnerJob(scale_set="set")
    job = await api.hub.db.write(forge.start_runner, "private", runner, "acme")
    while not (started := (await host.poll())["start"]):
        pass
    assert (started[0]["runner"], started[0]["from_operator"]) == ({"scale_set": "set"}, False)

    taken = {"workflow": "CI", "name": "build", "event": "push"}
    assert "not for x/y" in await api.hub.db.write(
        forge.vouch, job, Origin("gitea", "x/y"), **taken
    )
    assert await api.hub.db.write(forge.vouch, job, Origin("gitea", "acme/y"), **taken) is None
    shown = await api.job(job.id)
    assert [shown[key] for key in ("repository", "workflow", "name")] == ["acme/y", "CI", "build"]
    assert shown["state"] == "running"


async def test_a_job_that_has_begun_is_not_repeated(api, forge):
    host, run = await api.host("h"), await start(forge)
    await host.finish(await host.take(), state="failed", cause="device_fault")
    assert (await api.job(f"{run}.1"))["state"] == "failed"


async def test_a_token_has_rights_only_where_the_forge_vouches(api, forge):
    token, run = await api.token("user", "bob", repositories=["acme/*"]), await start(forge)
    other = await start(forge, repository="other/app")
    claimed = await api.submit()
    await api.call(await api.token("user"), "POST", f"/jobs/{run}/cancel", status=403)
    await api.call(token, "POST", f"/jobs/{other}/cancel", status=403)
    local = await api.token("user", "bob", repositories=["local/*"])
    assert (await api.job(claimed))["repository"].startswith("local/")
    await api.call(local, "POST", f"/jobs/{claimed}/cancel", status=403)
    assert await api.call(token, "POST", f"/jobs/{run}/cancel") == {"state": "cancelled"}


async def test_caches_are_by_repository_and_ref(api, forge):
    host = await api.host("h")

    async def run(save, **origin):
        await start(forge, **origin)
        path = f"/attempts/{await host.take()}/caches"
        found = await host.call("POST", f"{path}/find", {"version": "1", "keys": ["k"]})
        await host.call("POST", f'{path}?about={{"version":"1","key":"{save}"}}', b"data")
        return found.get("key")

    assert await run("k-main") is None
    assert await run("k-fork", from_fork=True) == "k-main"
    assert await run("k-topic", ref="refs/heads/topic") == "k-main"
    assert await run("k-other", repository="other/app") is None
    assert await run("k-again") == "k-main"


async def test_state_is_kept_encrypted_and_apart(api, forge):
    db, value = api.hub.db, RunnerJob(scale_set="hunter2")
    for key in ("a_/1", "a_/1", "ab/2"):
        await db.write(forge.state.put, key, value)
    assert await db.read(forge.state.under, "a_/", RunnerJob) == {"1": value}
    assert await db.read(Forge("github", api.hub).state.get, "ab/2", RunnerJob) is None
    await db.write(forge.state.remove, "a_/1")
    [row] = await db.read(lambda tx: tx.execute(select(forge_state)).all())
    assert b"hunter2" not in row.value
    assert await db.read(forge.state.get, "ab/2", RunnerJob) == value
