"""The hub's metrics and those that it keeps for hosts, over its API and on both databases."""

import base64
import gzip
import os

import pytest
from aiohttp.test_utils import TestClient, TestServer
from sqlalchemy import update

from agent.config import Settings
from agent.devices.discovery import discover
from agent.hub import hosts, tokens
from agent.hub.api.app import application
from agent.hub.hub import open_hub
from agent.hub.metrics import MAX_REQUESTS, Line, queue_metrics
from agent.hub.store import schema
from agent.hub.store.metrics_schema import host_metrics
from agent.monitoring import OTHER, render
from agent.protocol.devices import DeviceOptions
from agent.protocol.health import Telemetry
from agent.protocol.messages import HostStatus, Registration, TokenRequest
from agent.protocol.metrics import MAX_REPORT_BYTES, MAX_TEXT_BYTES, MetricsReport
from tests.support.hosts import amd_host
from tests.support.prometheus import values

TEXT = "fleet_jobs_running 3\n"
REPORT = MetricsReport.of(TEXT.encode(), {"amd-13": Telemetry(utilization=0.5)}, 15)


class Api:
    def __init__(self, hub, client):
        self.db = hub.db
        self.client = client

    async def call(self, method, path, name="prometheus", role="metrics", headers=(), **options):
        token = await self.db.write(tokens.create, TokenRequest(name=name, role=role), "test")
        headers = {"Authorization": f"Bearer {token['token']}", **dict(headers)}
        response = await self.client.request(method, f"/v1{path}", headers=headers, **options)
        await response.read()
        return response

    async def send(self, host, as_host=None, **changes):
        body = REPORT.model_dump(mode="json") | changes
        return await self.call("PUT", f"/hosts/{host}/metrics", as_host or host, "host", json=body)

    async def scrape(self, host, **options):
        response = await self.call("GET", f"/hosts/{host}/metrics", **options)
        return response.status, await response.text()

    async def telemetry(self):
        fleet = await (await self.call("GET", "/fleet")).json()
        return {view["host"]["name"]: view["devices"][0]["telemetry"] for view in fleet["hosts"]}

    async def change(self, table, **columns):
        await self.db.write(lambda tx: tx.execute(update(table).values(columns)).rowcount)


@pytest.fixture(params=["sqlite", "postgres"])
async def api(request, tmp_path):
    """Of a hub with the hosts a and b."""
    shared = {"blobs": str(tmp_path / "blobs"), "key_file": tmp_path / "key"}
    if request.param == "postgres":
        shared["database"] = request.getfixturevalue("postgres").new_database()
    inventory = discover(amd_host(tmp_path / "root"), DeviceOptions())
    about = {"version": "1", "labels": [], "max_jobs": 1, "default_image": "x", "guarded": True}
    async with open_hub(Settings(state_dir=tmp_path, hub=shared), None) as hub:
        for name in "ab":
            host = Registration(name=name, inventory=inventory, status=HostStatus(), **about)
            await hub.db.write(hosts.register, name, host)
        async with TestClient(TestServer(application(hub))) as client:
            yield Api(hub, client)


async def test_a_report_is_served_only_while_it_is_fresh(api):
    assert (await api.send("a")).status == 200
    for encoding in ("gzip", "identity"):
        assert await api.scrape("a", headers={"Accept-Encoding": encoding}) == (200, TEXT)
    assert await api.scrape("b") == (503, '{"error": "b has sent no metrics lately."}')
    assert (await api.scrape("c"))[0] == 404
    assert await api.telemetry() == {"a": {"utilization": 0.5}, "b": {}}

    await api.change(host_metrics, stale_at=host_metrics.c.stale_at - 36)
    assert (await api.scrape("a"))[0] == 503
    assert await api.telemetry() == {"a": {}, "b": {}}
    await api.send("a")
    assert await api.scrape("a") == (200, TEXT)
    await api.change(schema.hosts, online=False)
    assert await api.scrape("a") == (503, '{"error": "a is offline."}')

    await api.db.write(hosts.drain, "b", "repairs")
    await api.db.write(hosts.forget, "a")
    (target,) = await (await api.call("GET", "/metrics/targets")).json()
    assert target["labels"]["instance"] == "b"
    text = await (await api.call("GET", "/metrics")).text()
    assert values(text, "fleet_host_drained", "host") == {"b": 1}
    assert values(text, "fleet_hosts", state="offline") == {"": 1}


async def test_a_host_writes_only_its_own_and_within_limits(api):
    def packed(data):
        return {"packed": base64.urlsafe_b64encode(data).decode()}

    await api.send("a")
    assert (await api.send("a", as_host="b")).status == 403
    assert (await api.send("unregistered")).status == 404
    assert (await api.call("PUT", "/hosts/a/metrics", data=REPORT.model_dump_json())).status == 403
    for path in ("/metrics", "/metrics/targets", "/hosts/a/metrics"):
        assert (await api.call("GET", path, "a", "host")).status == 403
        assert (await api.client.get(f"/v1{path}")).status == 401
    for status, changes in (
        (413, packed(gzip.compress(os.urandom(MAX_REPORT_BYTES)))),
        (400, packed(gzip.compress(bytes(MAX_TEXT_BYTES + 1)))),
        (400, packed(REPORT.packed * 2)),
        (400, packed(b"plain")),
        (400, {"next_in_seconds": 1e9}),
        (400, {"telemetry": {"amd-13": {"utilization": float("nan")}}}),
    ):
        assert (await api.send("a", **changes)).status == status, changes.keys()
    assert await api.scrape("a") == (200, TEXT)


def test_lines_that_ask_for_the_same_are_one_queue():
    lines = [
        Line(["self-hosted", "GPU-x2", "big"], 3, since=90, unservable=False),
        Line(["big", "gpu-x2", "Linux"], 1, since=40, unservable=True),
        Line(["self-hosted"], 1, since=101, unservable=False),  # by another hub's clock
    ]
    text = render(queue_metrics(lines, now=100)).decode()
    names = ("jobs", "unservable_jobs", "oldest_wait_seconds")
    assert [values(text, f"fleet_queue_{name}", "request") for name in names] == [
        {"big,gpu-x2": 4, "self-hosted": 1},
        {"big,gpu-x2": 1, "self-hosted": 0},
        {"big,gpu-x2": 60, "self-hosted": 0},
    ]


def test_only_the_deepest_queues_are_named():
    lines = [Line([f"label-{n}"], 1, 0, False) for n in range(1000)] + [Line(["gpu"], 9, 0, False)]
    depths = values(render(queue_metrics(lines, 0)).decode(), "fleet_queue_jobs", "request")
    assert (len(depths), depths["gpu"], depths[OTHER]) == (MAX_REQUESTS + 1, 9, 901)
