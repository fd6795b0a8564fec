import asyncio
import hashlib
import io
import os
import tarfile
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agent.protocol.errors import JobError
from agent.worker.actions.javascript import supplied_major
from agent.worker.actions.releases import Downloads, Release


@pytest.fixture
async def dist(tmp_path, monkeypatch):
    """A server with one release, laid out as Node's is."""
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name in ("LICENSE", "bin/node", "bin/npm"):
            (member := tarfile.TarInfo(f"node-v1.2.3-linux-arm64/{name}")).size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    state = SimpleNamespace(body=buffer.getvalue(), status=200, requests=0)
    release = Release("v1.2.3", {"arm64": hashlib.sha256(state.body).hexdigest()})

    async def serve(request):
        state.requests += 1
        return web.Response(body=state.body, status=state.status)

    application = web.Application()
    application.router.add_get("/dist/v1.2.3/node-v1.2.3-linux-arm64.tar.gz", serve)
    async with TestServer(application, host="127.0.0.1") as server:
        downloads = Downloads(tmp_path, str(server.make_url("/dist/")))
        downloads.create_folder()
        state.get = lambda: downloads.get(release, print)
        yield state


async def test_workers_that_ask_at_once_share_one_download(dist, tmp_path):
    await asyncio.gather(*(dist.get() for _ in range(4)))
    await dist.get()
    (node,) = tmp_path.glob("ready/*/*")
    assert (node.read_text(), node.stat().st_mode & 0o777) == ("bin/node", 0o755)
    assert dist.requests == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [({"body": b"other"}, "wrong checksum"), ({"status": 503}, "HTTP 503")]
)
async def test_a_bad_download_is_not_kept_nor_tried_again_at_once(dist, tmp_path, fault, cause):
    healthy = {key: vars(dist)[key] for key in fault}
    vars(dist).update(fault)
    for _ in range(2):
        with pytest.raises(JobError, match=cause):
            await dist.get()
    assert (dist.requests, list(tmp_path.glob("ready/*"))) == (1, [])

    vars(dist).update(healthy)
    os.utime(next(tmp_path.glob("failed-*")), (0, 0))
    await dist.get()
    assert (tmp_path / "ready/v1.2.3/node").exists()


@pytest.mark.parametrize(("wanted", "given"), [(12, 20), (16, 16), (20, 20), (22, 24), (26, 26)])
def test_a_retired_version_gets_the_next_unless_it_is_configured(wanted, given):
    assert supplied_major(wanted, {"16"}) == given
