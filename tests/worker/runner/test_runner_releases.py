import hashlib
import io
import os
import tarfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agent.config import Settings
from agent.protocol.errors import JobError
from agent.worker.runner.releases import Releases, outdated_seconds, warning

DAY = 86400


class Server:
    """Lists and serves releases as GitHub does."""

    def __init__(self, state_dir, stack):
        self.listed, self.archives, self.requests, self.said = [], {}, [], []
        self.state_dir, self.stack, self.url, self.is_up = state_dir, stack, "", True

    def publish(self, version, days_ago=0, **more):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
            member = tarfile.TarInfo("./bin/Runner.Listener")
            member.size, member.mode = len(version), 0o755
            tar.addfile(member, io.BytesIO(version.encode()))
        self.archives[self.path(version)] = archive = buffer.getvalue()
        sums = {"linux-arm64": "0" * 64, "linux-x64": hashlib.sha256(archive).hexdigest()}
        body = "".join(f"<!-- BEGIN SHA {k} -->{v}<!-- END SHA {k} -->" for k, v in sums.items())
        when = datetime.fromtimestamp(time.time() - days_ago * DAY, UTC).isoformat()
        self.listed.append({"tag_name": f"v{version}", "published_at": when, "body": body, **more})
        return sums["linux-x64"]

    def path(self, version):
        return f"/download/v{version}/actions-runner-linux-x64-{version}.tar.gz"

    async def serve(self, request):
        self.requests.append(request.path)
        if not self.is_up:
            raise web.HTTPServiceUnavailable
        if request.path == "/releases":
            return web.json_response(self.listed)
        return web.Response(body=self.archives[request.path])

    def worker(self, **runner):
        urls = {"releases_url": f"{self.url}releases", "download_url": f"{self.url}download/"}
        settings = Settings(state_dir=self.state_dir, runner=urls | runner)
        return self.stack.enter_context(closing(Releases(settings, self.said.append)))

    def an_hour_passes(self):
        os.utime(self.state_dir / "runner/releases.json", (0, 0))

    def kept(self):
        return sorted(path.name for path in self.state_dir.glob("runner/ready/*"))


@pytest.fixture
async def server(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("os.sync", lambda: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        server, application = Server(tmp_path, stack), web.Application()
        application.router.add_get("/{path:.*}", server.serve)
        async with TestServer(application, host="127.0.0.1") as listening:
            server.url = str(listening.make_url("/"))
            yield server


async def test_the_latest_is_followed_and_an_old_one_goes_once_no_job_uses_it(server):
    server.publish("2.99.0", days_ago=50)
    server.publish("2.400.0", prerelease=True)
    assert outdated_seconds(server.state_dir, time.time()) is None
    first = await server.worker().obtain()
    assert (first.folder / "bin/Runner.Listener").read_text() == "2.99.0"

    server.publish("2.100.0")
    assert await server.worker().obtain() == first
    assert server.requests == ["/releases", server.path("2.99.0")]

    server.an_hour_passes()
    assert (await server.worker().obtain()).version == "2.100.0"
    assert server.kept() == ["2.100.0", "2.99.0"]
    server.stack.close()
    await server.worker().obtain()
    assert server.kept() == ["2.100.0"]
    assert outdated_seconds(server.state_dir, time.time()) == 0


async def test_a_refusal_makes_the_next_job_look_for_a_newer_release(server):
    server.publish("2.1.0")
    await (worker := server.worker()).obtain()
    server.publish("2.2.0")
    worker.refused()
    assert (await server.worker().obtain()).version == "2.2.0"


@pytest.mark.parametrize(("days", "warns"), [(13, False), (15, True)])
async def test_a_pinned_release_ages_from_the_first_one_that_it_lacks(server, days, warns):
    for version, age in (("2.1.0", 90), ("2.1.1", days), ("2.2.0", 1)):
        server.publish(version, days_ago=age)
    installed = await server.worker(version="v2.1.0").obtain()
    assert installed.version == "2.1.0"
    assert outdated_seconds(server.state_dir, time.time()) // DAY == days
    assert bool(warning(installed, time.time())) == warns


async def test_jobs_stay_on_the_last_good_release_while_updates_fail(server):
    server.publish("2.1.0")
    await server.worker().obtain()
    server.publish("2.2.0", days_ago=3)
    server.archives[server.path("2.2.0")] = b"something else"
    for server.is_up in (True, False):
        server.an_hour_passes()
        assert (await server.worker().obtain()).version == "2.1.0"
        assert "wrong checksum" in server.said[-1]
    assert outdated_seconds(server.state_dir, time.time()) // DAY == 3


async def test_nothing_is_downloaded_without_a_checksum(server):
    sha256 = server.publish("2.1.0")
    server.listed = {"message": "not a list"}
    with pytest.raises(JobError, match=r"not answer with a list.*runner\.sha256") as raised:
        await server.worker(version="2.1.0").obtain()
    assert (raised.value.cause, server.requests) == ("runner", ["/releases"])
    await server.worker(version="2.1.0", sha256={"2.1.0": sha256.upper()}).obtain()
    assert server.kept() == ["2.1.0"]


async def test_a_local_folder_needs_no_network(server, tmp_path):
    with pytest.raises(JobError, match="holds no release"):
        await server.worker(folder=tmp_path).obtain()
    for name in ("bin", "externals"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/Runner.Listener.deps.json").write_text('{"Runner.Listener/2.3.4": {}}')
    assert await server.worker(folder=tmp_path).obtain() == (tmp_path, "2.3.4", None)
    assert not server.requests
