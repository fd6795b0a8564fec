"""A hub in this process, on each kind of database, and hosts that are only calls to its API."""

import asyncio
import itertools
from contextlib import AsyncExitStack

import aiohttp
import pytest

from agent.config import Settings
from agent.devices.discovery import discover
from agent.git.facts import describe
from agent.hub import tokens
from agent.hub.api.app import application
from agent.hub.hub import open_hub
from agent.protocol.messages import HostStatus, Registration, TokenRequest
from agent.serving import listening
from tests.support.fleet import free_port


class Api:
    def __init__(self, hub, session, url, folder):
        self.hub = hub
        self.session = session
        self.url = url
        self._folder = folder

    async def token(self, role, name="someone", **more):
        request = TokenRequest(name=name, role=role, **more)
        return (await self.hub.db.write(tokens.create, request, "test"))["token"]

    async def call(self, token, method, path, body=None, status=200):
        content = {"data" if isinstance(body, bytes) else "json": body}
        headers = {"Authorization": f"Bearer {token}"}
        async with self.session.request(
            method, f"{self.url}/v1{path}", headers=headers, **content
        ) as response:
            assert response.status == status, await response.text()
            is_json = response.content_type == "application/json"
            return await (response.json() if is_json else response.read())

    async def submit(self, **request):
        """The id of a new job."""
        request = {"command": {"argv": ["true"]}, **request}
        request["checkout"] = describe(self._folder)._asdict()
        return (await self.call(await self.token("user"), "POST", "/runs", request))["jobs"][0]

    async def job(self, job):
        return (await self.call(await self.token("user"), "GET", f"/jobs/{job}"))["jobs"][0]

    async def host(self, name):
        host = Host(self, name, await self.token("host", name))
        registration = Registration(
            name=name,
            version="1",
            labels=[name],
            inventory=discover(self._folder, self.hub.settings.devices),
            max_jobs=100,
            default_image="image",
            guarded=True,
            status=HostStatus(),
        )
        await host.call("PUT", f"/hosts/{name}", registration.model_dump(mode="json"))
        return host


class Host:
    def __init__(self, api, name, token):
        self.name = name
        self.token = token
        self.tickets = set()
        self._api = api
        self._sequence = itertools.count(1)

    async def call(self, *request, **options):
        return await self._api.call(self.token, *request, **options)

    async def poll(self):
        body = {"attempts": dict.fromkeys(self.tickets, 0)}
        return await self.call("POST", f"/hosts/{self.name}/orders", body)

    def status(self):
        return {"sequence": next(self._sequence), "attempts": {t: {} for t in self.tickets}}

    async def report(self):
        await self.call("PUT", f"/hosts/{self.name}/status", self.status())

    async def take(self, begin=True):
        """The ticket of the next attempt that it is given."""
        while not (started := (await self.poll())["start"]):
            pass
        self.tickets.add(ticket := f"{started[0]['job']}-{started[0]['attempt']}")
        await self.report()
        if begin:
            await self.call("POST", f"/attempts/{ticket}/begin")
        return ticket

    async def finish(self, ticket, status=200, **result):
        body = {"result": {"state": "succeeded"} | result, "status": self.status()}
        await self.call("POST", f"/attempts/{ticket}/finish", body, status=status)
        self.tickets.discard(ticket)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database(request):
    """The setting `hub.database`."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return None


@pytest.fixture
async def new_api(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(database, hub=None, **settings):
            hub = {"database": database, **(hub or {})}
            settings = Settings(state_dir=tmp_path, hub=hub, **settings)
            opened = await stack.enter_async_context(open_hub(settings, None))
            address = f"127.0.0.1:{free_port()}"
            await stack.enter_async_context(listening(application(opened), address))
            loops = asyncio.create_task(opened.run())

            @stack.push_async_callback
            async def stop():
                assert loops.cancel(), loops.exception()
                await asyncio.wait([loops])

            session = await stack.enter_async_context(aiohttp.ClientSession())
            return Api(opened, session, f"http://{address}", tmp_path)

        yield start


@pytest.fixture
async def api(new_api, database):
    return await new_api(database)
