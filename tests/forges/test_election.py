"""One leader at a time, on each kind of database."""

import asyncio

import pytest

from agent.forges.election import Election, hub_identity
from tests.hub.conftest import api, database, new_api  # noqa: F401

FOR_EVER = 3600


@pytest.fixture
async def stand(api):  # noqa: F811
    """Returns a candidate's task, and a queue of when its connector starts and stops."""
    tasks = []

    def stand(hub, lease):
        events = asyncio.Queue()

        async def work():
            events.put_nowait("started")
            try:
                await asyncio.Future()
            finally:
                events.put_nowait("stopped")

        tasks.append(asyncio.create_task(Election(api.hub.db, "gitea", hub, lease).lead(work)))
        return tasks[-1], events

    yield stand
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_another_hub_waits_until_the_leader_resigns(stand):
    leader, first = stand("a", lease=2)
    assert await first.get() == "started"
    _, second = stand("b", lease=2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(second.get(), 2.5)
    leader.cancel()
    assert (await first.get(), await second.get()) == ("stopped", "started")


async def test_a_silent_leader_is_replaced(stand):
    assert await stand("a", lease=FOR_EVER)[1].get() == "started"
    assert await stand("b", lease=0.3)[1].get() == "started"


async def test_a_restarted_hub_does_not_wait_and_a_deposed_one_stops(stand, tmp_path):
    _, before = stand(hub_identity(tmp_path), lease=1)
    assert await before.get() == "started"
    assert await stand(hub_identity(tmp_path), lease=FOR_EVER)[1].get() == "started"
    assert await before.get() == "stopped"
