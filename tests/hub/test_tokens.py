"""Tokens are hashed, spent, expired and revoked."""

import asyncio

from sqlalchemy import select

from agent.hub.store.schema import tokens


async def join(api, token, name, status=200):
    return await api.call(token, "POST", "/join", {"name": name}, status=status)


async def test_only_a_hash_is_kept_and_a_revocation_is_immediate(api):
    admin = await api.token("admin")
    made = await api.call(admin, "POST", "/tokens", {"name": "ada", "role": "user"})
    assert (await api.call(made["token"], "GET", "/whoami"))["name"] == "ada"
    rows = await api.hub.db.read(lambda tx: tx.execute(select(tokens)).all())
    kept = str([[*map(tuple, rows)], await api.call(admin, "GET", "/tokens")])
    assert made["id"] in kept
    assert made["token"][-32:] not in kept

    await api.call(admin, "DELETE", f"/tokens/{made['id']}")
    await api.call(made["token"], "GET", "/whoami", status=401)
    await api.call(admin, "DELETE", "/tokens/ada", status=404)


async def test_a_token_expires_even_while_it_is_remembered(api, monkeypatch):
    user, joiner = [await api.token(role, "ada", seconds=60) for role in ("user", "join")]
    now = (await api.call(user, "GET", "/whoami"))["time"]
    monkeypatch.setattr("time.time", lambda: now + 61)
    await api.call(user, "GET", "/whoami", status=401)
    await join(api, joiner, "ada", status=401)


async def test_a_join_token_is_spent_even_by_hosts_that_race(api):
    token = await api.token("join", "", uses=2)
    headers = {"Authorization": f"Bearer {token}"}

    async def race(name):
        url = f"{api.url}/v1/join"
        async with api.session.post(url, json={"name": name}, headers=headers) as response:
            return response.status

    assert sorted(await asyncio.gather(*map(race, "abcde"))) == [200, 200, 401, 401, 401]


async def test_only_a_token_made_for_a_name_replaces_its_host(api):
    anyone = await api.token("join", "", uses=9)
    old = (await join(api, anyone, "gpu-1"))["token"]
    assert "has joined already" in (await join(api, anyone, "gpu-1", 400))["error"]
    named = await api.token("join", "gpu-1")
    assert "is for the host 'gpu-1'" in (await join(api, named, "gpu-2", 400))["error"]
    new = (await join(api, named, "gpu-1"))["token"]
    assert (await api.call(new, "GET", "/whoami"))["role"] == "host"
    await api.call(old, "GET", "/whoami", status=401)
