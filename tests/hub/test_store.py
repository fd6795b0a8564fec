"""The migrations, and what PostgreSQL adds: shared settings, restarts, and many writers."""

import asyncio
import json

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from agent.hub.store import forge_schema
from agent.hub.store.migrate import migrate
from agent.hub.store.schema import metadata
from agent.protocol.errors import AgentError, UsageError
from tests.support.postgres import running_postgres


async def test_the_migrations_yield_the_declared_schema(api):
    def differences(tx):
        options = {"compare_server_default": True}
        return compare_metadata(MigrationContext.configure(tx.connection, opts=options), metadata)

    assert {"jobs", "caches", forge_schema.forge_state.name} <= metadata.tables.keys()
    assert await api.hub.db.read(differences) == []


async def test_a_database_from_a_later_version_is_left_alone(api):
    later = text("UPDATE alembic_version SET version_num = '9999'")
    await api.hub.db.write(lambda tx: tx.execute(later))
    with pytest.raises(UsageError, match="from a later Fleet Agent"):
        await api.hub.db.write(migrate)


@pytest.mark.postgres
@pytest.mark.parametrize("setting", ["key_file", "blobs"])
async def test_hubs_must_share_their_key_and_blobs(new_api, postgres, tmp_path, setting):
    await new_api(database := postgres.new_database())
    with pytest.raises(UsageError, match=f"hub.{setting} is not the one"):
        await new_api(database, {setting: str(tmp_path / "another")})
    await new_api(database)


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/fleet_", "/absent_", "Cannot use hub.database: .* does not exist"),
        ("fleet@", "stranger:hunter2@", "Cannot use hub.database: .* does not exist"),
        ("fleet@", "fleet:hunter2/x@", "percent-encoded"),
        ("fleet@", "lodger@", "must own its database"),
    ],
)
async def test_a_wrong_database_is_named_without_its_password(new_api, postgres, old, new, message):
    database = postgres.new_database()
    if "lodger" in new:
        postgres.sql(database, "CREATE USER lodger; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(AgentError, match=message) as raised:
        await new_api(database.replace(old, new))
    assert "hunter2" not in str(raised.value)


@pytest.mark.postgres
async def test_the_first_request_after_a_restart_of_the_database_is_served(new_api):
    with running_postgres() as server:
        api = await new_api(server.new_database())
        token = await api.token("user")
        server.crash()
        said = await api.call(token, "GET", "/jobs", status=503)
        assert "cannot reach its database" in said["error"]
        server.start()
        assert await api.call(token, "GET", "/jobs") == []
        server.crash()
        server.start()
        assert await api.call(token, "GET", "/jobs") == []


@pytest.mark.postgres
async def test_busy_hosts_on_two_hubs_get_each_job_once_without_deadlock(new_api, postgres):
    database, log_before = postgres.new_database(), postgres.log()
    hubs = [await new_api(database) for _ in range(2)]
    hosts = [await hubs[n % 2].host(f"host{n}") for n in range(4)]
    job = {"runs-on": "linux", "strategy": {"matrix": {"n": [*range(8)]}}, "steps": [{"run": ":"}]}
    files = {"w": json.dumps({"on": "push", "jobs": {"test": job}})}
    ended = asyncio.Queue()

    async def run(host, ticket):
        await host.report()
        await host.call("POST", f"/attempts/{ticket}/begin")
        await host.finish(ticket)
        ended.put_nowait(ticket)

    async def serve(host):
        while True:
            for start in (await host.poll())["start"]:
                host.tickets.add(ticket := f"{start['job']}-{start['attempt']}")
                tasks.create_task(run(host, ticket))

    async with asyncio.TaskGroup() as tasks:
        loops = [tasks.create_task(serve(host)) for host in hosts]
        for n in range(10):
            await hubs[n % 2].submit(command=None, file="w", files=files)
        tickets = [await ended.get() for _ in range(80)]
        for loop in loops:
            loop.cancel()
    assert set(tickets) == {f"{run + 1}.{n + 1}-1" for run in range(10) for n in range(8)}
    assert "deadlock" not in postgres.log().removeprefix(log_before)
