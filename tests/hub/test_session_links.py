"""A session's links outlast an end that stops reading, as `agent attach -- cat big | less` does."""

import asyncio

import aiohttp
import pytest

from agent import uplink
from agent.config import Settings

CHUNK, CHUNKS = bytes(1 << 16), 1000  # more than the sockets on the way can hold


@pytest.mark.parametrize("stalled", ["client", "worker"])
async def test_an_end_may_stop_reading_past_every_limit(new_api, tmp_path, monkeypatch, stalled):
    monkeypatch.setattr(uplink, "UNANSWERED_SECONDS", 1)
    monkeypatch.setattr(uplink, "PING_SECONDS", 0.1)
    api = await new_api(None)
    host, job = await api.host("a"), await api.submit()
    ticket = await host.take()
    (file := tmp_path / "token").write_text(host.token)
    user = {"Authorization": f"Bearer {await api.token('user')}"}
    async with (
        api.session.ws_connect(f"{api.url}/v1/jobs/{job}/session", headers=user) as client,
        uplink.connect(Settings(hub={"url": api.url, "token_file": file})) as hub,
    ):
        await client.send_bytes(b"{}")
        ((_, session),) = (await host.poll())["sessions"]
        async with hub.websocket(f"/attempts/{ticket}/sessions/{session['id']}") as worker:
            reader, writer = (client, worker) if stalled == "client" else (worker, client)

            async def write():
                for _ in range(CHUNKS):
                    await writer.send_bytes(CHUNK)

            done, (writing,) = await asyncio.wait([asyncio.create_task(write())], timeout=2.5)
            assert not done
            for _ in range(CHUNKS):
                message = await reader.receive()
                assert (message.type, len(message.data)) == (aiohttp.WSMsgType.BINARY, len(CHUNK))
            await writing
