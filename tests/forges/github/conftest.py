"""A hub with its connector, the stand-in for GitHub, and a host with no runner on it."""

import asyncio
import inspect
from contextlib import AsyncExitStack

import pytest

from agent.forges.github import connector, listener, scaler
from agent.hub import views
from tests.hub.conftest import database, new_api  # noqa: F401
from tests.support.github_server import serving
from tests.support.simulated_hosts import Machine


async def eventually(condition, seconds=30):
    """The first true value of `condition()`, which may be a coroutine."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


class Fleet:
    """The test plays the host's daemon and its workers."""

    def __init__(self, api, token, machine):
        self.api = api
        self.hub = api.hub
        self.machine = machine
        self.token = token
        self.connector = None

    async def call(self, *request, **options):
        return await self.api.call(self.token, *request, **options)

    def connect(self):
        self.connector = asyncio.create_task(connector.serve(self.hub))

    async def disconnect(self):
        if task := self.connector:
            self.connector = None
            assert task.cancel(), task.exception()
            await asyncio.wait([task])

    def lose_patience(self):
        """From now on, every idle runner has waited too long."""
        github = self.hub.settings.github.model_copy(update={"idle_seconds": 0})
        self.hub.settings = self.hub.settings.model_copy(update={"github": github})

    async def orders(self, kind):
        poll = {"attempts": dict.fromkeys(self.machine.leases, 0)}

        async def given():
            return (await self.call("POST", "/hosts/h/orders", poll))[kind]

        return await eventually(given)

    async def report(self):
        await self.call("PUT", "/hosts/h/status", self.machine.status().model_dump(mode="json"))

    async def lease(self):
        """The ticket of the next runner job."""
        assignment = (await self.orders("start"))[0]
        ticket = f"{assignment['job']}-{assignment['attempt']}"
        self.machine.lease(ticket, assignment["resources"]["devices"])
        await self.report()
        return ticket

    async def register(self, ticket, status=200):
        """The runner's name."""
        answer = await self.call("POST", f"/attempts/{ticket}/runner", status=status)
        return answer["name" if status == 200 else "error"]

    async def tell(self, ticket, status=200, **job):
        return await self.call("PUT", f"/attempts/{ticket}/runner", job, status=status)

    async def finish(self, ticket, state="succeeded", **result):
        self.machine.release(ticket)
        status = self.machine.status().model_dump(mode="json")
        body = {"result": {"state": state} | result, "status": status}
        await self.call("POST", f"/attempts/{ticket}/finish", body)

    async def jobs(self):
        return await self.hub.db.read(views.recent_jobs, 1000, None)

    async def job(self, id, **expected):
        """Once it is as expected. `id` may be a ticket."""

        async def matches():
            found = [job for job in await self.jobs() if job["id"] == id.partition("-")[0]]
            return found and expected.items() <= found[0].items() and found[0]

        return await eventually(matches)


@pytest.fixture
async def github():
    async with serving() as github:
        yield github


@pytest.fixture
async def new_fleet(github, new_api, tmp_path, monkeypatch):  # noqa: F811
    for module, name in (
        (listener, "MIN_POLL_SECONDS"),
        (listener, "FIRST_RETRY_SECONDS"),
        (scaler, "LOOK_SECONDS"),
        (scaler, "REST_SECONDS"),
        (connector, "RELOAD_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.02)
    async with AsyncExitStack() as stack:

        async def start(profiles=None, cards=1, database=None, **settings):
            api = await new_api(
                database,
                profiles=profiles or {"gpu-ci": {"devices": "gpu"}},
                github=github.settings(tmp_path) | settings,
            )
            fleet = Fleet(api, await api.token("host", "h"), Machine("h", h100=cards))
            await fleet.call(
                "PUT", "/hosts/h", fleet.machine.registration().model_dump(mode="json")
            )
            fleet.connect()
            stack.push_async_callback(fleet.disconnect)
            return fleet

        yield start
