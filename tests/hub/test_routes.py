"""Who may call each route, and that the manual says the same."""

import json
import re
from pathlib import Path

from agent.hub.api.app import ROUTES, application

# An admin may call them all.
ALLOWED = {
    "GET /v1/whoami": "guest user host metrics",
    "GET /v1/status": "guest user host metrics",
    "GET /v1/fleet": "guest user metrics",
    "POST /v1/snapshots": "user",
    "POST /v1/runs": "user",
    "GET /v1/jobs": "user",
    "GET /v1/jobs/{id}": "user",
    "POST /v1/jobs/{id}/log": "user",
    "POST /v1/jobs/{id}/cancel": "user",
    "GET /v1/jobs/{id}/session": "user",
    "POST /v1/jobs/{id}/control": "user",
    "GET /v1/jobs/{id}/sessions": "user",
    "GET /v1/runs/{id}/artifacts": "user",
    "GET /v1/runs/{id}/artifacts/{number}": "user",
    "POST /v1/tokens": "",
    "GET /v1/tokens": "",
    "DELETE /v1/tokens/{which}": "",
    "DELETE /v1/hosts/{host}": "",
    "GET /v1/metrics": "metrics",
    "GET /v1/metrics/targets": "metrics",
    "GET /v1/hosts/{host}/metrics": "metrics",
    "PUT /v1/hosts/{host}/metrics": "host",
    "POST /v1/join": "join",
    "POST /v1/drain": "host",
    "PUT /v1/hosts/{host}": "host",
    "PUT /v1/hosts/{host}/status": "host",
    "POST /v1/hosts/{host}/orders": "host",
    "POST /v1/attempts/{ticket}/begin": "host",
    "POST /v1/attempts/{ticket}/log": "host",
    "POST /v1/attempts/{ticket}/finish": "host",
    "GET /v1/attempts/{ticket}/snapshot": "host",
    "POST /v1/attempts/{ticket}/runner": "host",
    "PUT /v1/attempts/{ticket}/runner": "host",
    "GET /v1/attempts/{ticket}/sessions/{session}": "host",
    "POST /v1/attempts/{ticket}/caches/find": "host",
    "POST /v1/attempts/{ticket}/caches": "host",
    "GET /v1/attempts/{ticket}/caches/{number}": "host",
    "DELETE /v1/attempts/{ticket}/caches/{number}": "host",
    "POST /v1/attempts/{ticket}/artifacts": "host",
    "DELETE /v1/attempts/{ticket}/artifacts/{number}": "host",
    "GET /v1/attempts/{ticket}/runs/{id}/artifacts": "host",
    "GET /v1/attempts/{ticket}/runs/{id}/artifacts/{number}": "host",
}
OPEN = {"GET /healthz", "GET /readyz"}
ROLES = ("guest", "user", "host", "metrics", "join", "admin")
PLACES = {"id": "1", "number": "1", "which": "x", "host": "ours", "ticket": "1.1-1", "session": "s"}


def served(api):
    routes = application(api.hub).router.routes()
    return {f"{r.method} {r.resource.canonical}" for r in routes if r.method != "HEAD"}


async def status_of(api, route, token, **options):
    method, path = route.format(**PLACES).split()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with api.session.request(method, api.url + path, headers=headers, **options) as response:
        return response.status


async def test_every_route_with_every_role_and_with_none(api):
    assert served(api) == ALLOWED.keys() | OPEN
    tokens = {role: await api.token(role, "ours") for role in ROLES}
    for route in OPEN:
        assert await status_of(api, route, None) == 200
    for route, allowed in ALLOWED.items():
        for token in (None, "fleet_admin_made-up"):
            assert await status_of(api, route, token) == 401, route
        for role, token in tokens.items():
            expected = (200, 400, 404) if role in (*allowed.split(), "admin") else (403,)
            assert await status_of(api, route, token) in expected, (route, role)


async def test_a_host_is_refused_on_every_route_of_another_host_or_its_attempt(api):
    owner = await api.host("ours")
    await api.submit()
    assert await owner.take() == PLACES["ticket"]
    stranger = await api.host("stranger")
    # Valid for every route at once, so that nothing but the caller can be wrong.
    about = {"key": "k", "version": "v", "name": "n", "kind": "whole", "upload": "u", "files": 1}
    body = about | {"keys": ["k"], "result": {"state": "failed"}, "status": {}, "host": "ours"}
    for route in (route for route, roles in ALLOWED.items() if roles == "host"):
        data = b"" if route.endswith("/log") else json.dumps(body)
        options = {"params": {"about": json.dumps(about)}, "data": data}
        assert await status_of(api, route, stranger.token, **options) == 403, route
    await stranger.call("GET", "/status?host=ours", status=403)
    halted = {"sequence": 9, "attempts": {PLACES["ticket"]: {"phase": "halted"}}}
    await stranger.call("PUT", "/hosts/stranger/status", halted)
    assert (await api.job("1.1"))["state"] == "running"


def test_the_manual_lists_each_route_with_its_roles():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    rows = re.findall(r"^\| `([A-Z]+ /v1\S+)` \| ([^|]+) \|", manual, re.MULTILINE)
    assert {route: {*roles.split(", "), "admin"} for route, roles in rows} == {
        f"{route.method} {re.sub(r':[^/]+', '}', route.path)}": route.roles for route in ROUTES
    }
