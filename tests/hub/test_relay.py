"""A session between two hubs delivers everything in order, or ends: it never skips."""

import asyncio

import pytest

from agent.hub.relay import WINDOW, Relay
from agent.hub.vault import Vault


class Post:
    """A database as a relay sees it, which can be made to lose letters."""

    is_losing = False

    def post(self, letter):
        assert b"message" not in letter
        if not self.is_losing:
            self.peer.on_letter(letter)


@pytest.fixture
async def ends(tmp_path):
    vault, here, there = Vault(tmp_path / "key"), Post(), Post()
    here.peer, there.peer = there, here
    ours, theirs = Relay(here, vault), Relay(there, vault)
    with ours.line("s", "client") as client, theirs.line("s", "worker") as worker:
        yield client, worker, here, there


async def test_a_lost_message_ends_the_session(ends):
    client, worker, here, _ = ends
    await client.send(b"message 1")
    here.is_losing = True
    await client.send(b"message 2")
    here.is_losing = False
    await client.send(b"message 3")
    assert [message async for message in worker.messages()] == [b"message 1"]


async def test_a_sender_waits_for_a_slow_reader_and_outlasts_lost_receipts(ends):
    client, worker, _, there = ends
    for _ in range(WINDOW):
        await client.send(b"message")
    sending, messages = asyncio.create_task(client.send(b"message")), worker.messages()
    there.is_losing = True
    for _ in range(WINDOW - 1):
        await anext(messages)
    await asyncio.sleep(0)
    assert not sending.done()
    there.is_losing = False
    await anext(messages)
    await sending
    for _ in range(WINDOW - 2):
        await client.send(b"message")
