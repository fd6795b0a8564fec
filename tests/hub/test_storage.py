"""Caches and artifacts on the hub, with both databases."""

import asyncio
import time

import pytest
from sqlalchemy import delete, insert, select, update

from agent.config import Settings
from agent.hub import artifacts, caches
from agent.hub.blobs import Blobs
from agent.hub.rows import Attempt, Target
from agent.hub.store import storage_schema
from agent.hub.store.migrate import migrate
from agent.hub.store.postgres import Postgres
from agent.hub.store.schema import jobs, runs
from agent.hub.store.sqlite import Sqlite
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.storage import CacheQuery, NewArtifact, NewCache
from agent.workflow.events import github_context
from tests.support.git import files_in
from tests.support.postgres import postgres  # noqa: F401

DAY = 86400


async def chunks(*pieces):
    """A piece that is not bytes is awaited."""
    for piece in pieces:
        yield piece if isinstance(piece, bytes) else await piece


class Store:
    def __init__(self, db, folder):
        self.db = db
        self.folder = folder
        self.blobs = Blobs.in_folder(folder)
        self.settings = Settings(storage={"cache_size": 100, "artifact_days": 30})

    async def sql(self, statement):
        return await self.db.write(
            lambda tx: tx.execute(statement.returning(statement.table)).all()
        )

    async def job(self, branch="main", event="push", submitter="ann", repository="acme/app"):
        """The first attempt at the one job of a new run."""
        checkout = {"repository": repository, "ref": f"refs/heads/{branch}"}
        github = github_context(checkout, event, None, "CI", "ci.yml", 0, 0, submitter)
        if event == "pull_request":
            github["base_ref"] = "release"
        row = {"name": "", "event": event, "repository": repository, "submitter": submitter}
        row |= {"context": {"github": github}, "sources": {}, "options": {}, "created_at": 0}
        (run,) = await self.sql(insert(runs).values(row))
        for number in (0, 1):
            row = {"id": f"{run.id}.{number}", "run": run.id, "number": number, "name": ""}
            row |= {"listed": True, "node": {}, "holds_group": False}
            await self.sql(insert(jobs).values(row | {"state": "running", "attempt": 1}))
        return Attempt(Target(run.id, 1), 1, None)

    async def change(self, attempt, /, **values):
        await self.sql(update(jobs).where(jobs.c.id == attempt.job.id).values(values))

    def cache(self, attempt, key, *pieces):
        new, body = NewCache(version="v", key=key), chunks(*pieces or [b"x"])
        return caches.save(self.db, self.blobs, self.settings, attempt, new, body)

    async def find(self, attempt, *keys):
        entry = await self.db.write(caches.find, attempt, CacheQuery(version="v", keys=keys))
        return entry and entry.key

    def upload(self, attempt, upload, *pieces, **about):
        new = NewArtifact(**{"upload": upload, "name": "a", "kind": "whole", "files": 1} | about)
        body = chunks(*pieces or [upload.encode()])
        return artifacts.save(self.db, self.blobs, self.settings, attempt, new, body)

    def stored(self):
        return sorted((self.folder / name).read_text() for name in files_in(self.folder))


class Gate:
    """A piece of an upload that arrives when the test lets it."""

    def __init__(self):
        self.reached, self.piece = asyncio.Event(), asyncio.Future()

    def __await__(self):
        self.reached.set()
        return self.piece.__await__()

    async def hold(self, saving):
        task = asyncio.create_task(saving)
        await self.reached.wait()
        return task


@pytest.fixture(params=["sqlite", "postgres"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        db = Sqlite(tmp_path / "hub.db")
    else:
        db = Postgres(request.getfixturevalue("postgres").new_database())
    await db.write(migrate)
    yield Store(db, tmp_path / "blobs")
    await db.close()


async def test_keys_match_exactly_and_then_by_their_start(store):
    job = await store.job()
    for key in ("k", "k-1", "k-2", "ü%"):
        await store.cache(job, key)
    found = [await store.find(job, *keys) for keys in (["k"], ["z", "k-", "k"], ["ü"])]
    assert found == ["k", "k-2", "ü%"]
    assert await store.find(job, "K", "k_", "%") is None


async def test_a_run_reads_its_ref_then_its_base_then_the_default_branch(store):
    main, release = await store.job(), await store.job("release")
    pull = await store.job("main", "pull_request")
    for job, name in ((main, "main"), (release, "release"), (pull, "pull")):
        entry = await store.cache(job, f"k-{name}")
        assert await store.find(pull, "k") == f"k-{name}"
    assert await store.find(main, "k") == await store.find(await store.job("x"), "k") == "k-main"
    assert await store.find(await store.job(submitter="bob"), "k") is None
    assert await store.find(await store.job(repository="acme/other"), "k") is None
    for reach in (caches.content, caches.discard):
        with pytest.raises(RefusedError, match="no longer stored"):
            await reach(store.db, store.blobs, main, entry.id)


async def test_one_of_several_savers_wins_and_the_entry_never_changes(store):
    savers = [await store.job() for _ in range(5)]
    saves = (store.cache(job, "k", b"%d" % n) for n, job in enumerate(savers))
    results = await asyncio.gather(*saves, return_exceptions=True)
    (winner,) = (n for n, result in enumerate(results) if not isinstance(result, RefusedError))
    with pytest.raises(RefusedError, match="has saved"):
        await store.cache(savers[winner], "k")
    assert store.stored() == [str(winner)]


async def test_an_unfinished_save_is_not_seen_and_gives_way(store):
    first, second, gate = await store.job(), await store.job(), Gate()
    saving = await gate.hold(store.cache(first, "k", b"first", gate))
    assert await store.find(second, "k") is None
    with pytest.raises(RefusedError, match="is saving"):
        await store.cache(second, "k")
    await store.change(first, state="failed")
    await store.cache(second, "k", b"second")
    gate.piece.set_result(b"")
    with pytest.raises(RefusedError, match="is over"):
        await saving
    assert store.stored() == ["second"]


async def test_a_broken_off_or_oversized_save_leaves_nothing(store):
    job, gate = await store.job(), Gate()
    saving = await gate.hold(store.cache(job, "k", b"half", gate))
    saving.cancel()
    await asyncio.wait([saving])
    with pytest.raises(UsageError, match="may hold 100 bytes"):
        await store.cache(job, "big", bytes(101))
    assert store.stored() == []
    assert not await store.db.read(lambda tx: tx.execute(select(storage_schema.caches)).all())


async def test_the_least_recently_used_caches_go_first_and_all_in_time(store):
    job = await store.job()
    for key in "abc":
        await store.cache(job, key, key.encode() * 40)
        await store.find(job, "a")
    assert store.stored() == ["a" * 40, "c" * 40]
    await caches.expire(store.db, store.blobs, store.settings, time.time() + 6 * DAY)
    assert await store.find(job, "b", "c") == "c"
    await caches.expire(store.db, store.blobs, store.settings, time.time() + 8 * DAY)
    assert (store.stored(), await store.find(job, "a", "c")) == ([], None)


async def test_an_artifacts_name_is_taken_by_the_first_to_finish(store):
    job, gate = await store.job(), Gate()
    slow = await gate.hold(store.upload(job, "slow", gate))
    await store.upload(job, "quick")
    gate.piece.set_result(b"slow")
    for upload in (slow, store.upload(job, "part", kind="part")):
        with pytest.raises(RefusedError, match="overwrite"):
            await upload
    assert store.stored() == ["quick"]


async def test_a_repeated_upload_or_attempt_replaces_the_earlier_one(store):
    job = await store.job()
    for upload in ("one", "two", "two"):
        artifact = await store.upload(job, upload, kind="part")
    assert (len(artifact.parts), store.stored()) == (2, ["one", "two"])
    await store.change(job, attempt=2)
    with pytest.raises(RefusedError, match="is over"):
        await store.upload(job, "late", kind="part")
    await store.upload(job._replace(number=2), "again")
    assert store.stored() == ["again"]


async def test_artifacts_expire_and_go_with_their_run(store):
    job = await store.job()
    for name, days in (("short", 1), ("long", 400)):
        artifact = await store.upload(job, name, name=name, retention_days=days)
    assert artifact.expires_at - artifact.created_at == pytest.approx(30 * DAY)
    await artifacts.expire(store.db, store.blobs, store.settings, time.time() + 2 * DAY)
    assert await store.db.read(artifacts.listing, job.run) == [artifact]
    assert store.stored() == ["long"]
    await store.sql(delete(runs))
    assert not await store.db.read(lambda tx: tx.execute(select(storage_schema.artifacts)).all())


async def test_a_job_cannot_read_another_submitters_artifacts(store):
    ann, bob = await store.job(), await store.job(submitter="bob")
    artifact = await store.upload(ann, "secret")
    await store.db.read(artifacts.check_readable, await store.job("topic"), ann.run)
    with pytest.raises(RefusedError, match="no run"):
        await store.db.read(artifacts.check_readable, bob, ann.run)
    with pytest.raises(RefusedError, match="expired"):
        await artifacts.content(store.db, store.blobs, bob.run, artifact.id)
    await artifacts.remove(store.db, store.blobs, bob, artifact.id)
    assert store.stored() == ["secret"]
