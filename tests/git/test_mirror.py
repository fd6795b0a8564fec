import asyncio
import os
import shutil
from base64 import b64encode
from contextlib import aclosing
from itertools import count
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agent.git import mirror
from agent.git.mirror import CheckoutOptions, Mirrors, Revision
from agent.protocol.errors import JobError
from tests.support.git import commit, files_in, git, unpack, write

TOKEN = "good-token"
CREDENTIALS = b64encode(f"x-access-token:{TOKEN}".encode()).decode()


@pytest.fixture
def app(tmp_path):
    folder = tmp_path / "server/acme/app"
    commit(folder, {"README": "1", "src/a.c": "", "docs/a.md": ""}, "First")
    git(folder, "tag", "-a", "v1", "-m", "One")
    commit(folder, {"README": "2"}, "Second")
    git(folder, "branch", "dev")
    git(folder, "update-ref", "refs/pull/7/merge", "HEAD")
    commit(folder, {"README": "3", ".gitattributes": "docs export-ignore\n"}, "Third")
    return folder


@pytest.fixture
def mirrors(tmp_path, app):
    return Mirrors(tmp_path / "mirrors", (tmp_path / "server").as_uri())


@pytest.fixture
async def server(tmp_path, app):
    """git's own HTTP backend on loopback. Its state says whether it is private, or stalls."""
    state = SimpleNamespace(private=True, sent=0, stalls=False)
    state.stalled, state.hung_up = asyncio.Event(), asyncio.Event()

    async def serve(request):
        if state.private and request.headers.get("Authorization") != f"Basic {CREDENTIALS}":
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        if state.stalls:
            state.stalled.set()
            try:
                await asyncio.Future()
            finally:
                state.hung_up.set()
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(tmp_path / "server"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.content_type,
        }
        body = await request.read()
        pipe = asyncio.subprocess.PIPE
        backend = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=env, stdin=pipe, stdout=pipe
        )
        head, _, body = (await backend.communicate(body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        state.sent += len(body)
        return web.Response(
            status=int(headers.pop("Status", "200")[:3]), headers=headers, body=body
        )

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", serve)
    async with TestServer(application, host="127.0.0.1") as running:
        url = str(running.make_url(""))
        state.mirrors = lambda **options: Mirrors(tmp_path / "mirrors", url, **options)
        yield state


@pytest.fixture
def check_out(tmp_path, mirrors):
    numbers = count()

    async def workspace(ref="", mirrors=mirrors, token=None, **options):
        revision = await mirrors.locate("acme/app", ref, token)
        tar = mirrors.checkout("acme/app", revision, token, CheckoutOptions(**options))
        folder = unpack(await joined(tar), tmp_path / f"job{next(numbers)}")
        git(folder, "fsck", "--full")
        assert git(folder, "status", "--short") == ""
        return folder

    return workspace


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


def history(folder):
    return git(folder, "log", "--format=%s").split()


def add_submodule(folder, path, url, sha):
    git(folder, "config", "-f", ".gitmodules", f"submodule.{path}.path", path)
    git(folder, "config", "-f", ".gitmodules", f"submodule.{path}.url", url)
    git(folder, "update-index", "--add", "--cacheinfo", f"160000,{sha},{path}")
    git(folder, "add", ".gitmodules")
    return commit(folder, {})


@pytest.mark.parametrize(
    ("ref", "full"),
    [
        ("", "refs/heads/main"),
        ("dev", "refs/heads/dev"),
        ("v1", "refs/tags/v1"),
        ("refs/pull/7/merge", "refs/pull/7/merge"),
    ],
)
async def test_locates_names_without_downloading(mirrors, app, tmp_path, ref, full):
    sha = git(app, "rev-parse", f"{full}^{{commit}}")
    assert await mirrors.locate("acme/app", ref, None) == Revision(sha, full)
    assert not (tmp_path / "mirrors").exists()


async def test_an_action_prefers_a_tag_and_a_checkout_a_branch(mirrors, app):
    tagged, tag_object, head = git(app, "rev-parse", "v1^{}", "v1", "main").split()
    git(app, "branch", "v1")
    assert await mirrors.resolve("acme/app", "v1", None) == tagged
    assert await mirrors.resolve("acme/app", tag_object.upper(), None) == tagged
    assert (await mirrors.locate("acme/app", "v1", None)).commit == head


@pytest.mark.parametrize(
    ("repository", "ref", "message"),
    [
        ("acme/app", "mian", "no ref 'mian'. Did you mean 'main'"),
        ("acme/app", "1234abc", "full SHA"),
        ("acme/app", "1" * 40, "does not have that commit"),
        ("acme/none", "main", "does not exist, or the job's token"),
    ],
)
async def test_says_what_is_missing(mirrors, repository, ref, message):
    with pytest.raises(JobError, match=message):
        await mirrors.resolve(repository, ref, None)


async def test_reads_a_file_and_follows_a_moving_branch(mirrors, app):
    old = await mirrors.resolve("acme/app", "main", None)
    assert await mirrors.read("acme/app", old, "./README", None) == b"3"
    commit(app, {"README": "4"})
    new = await mirrors.resolve("acme/app", "main", None)
    assert await mirrors.read("acme/app", new, "README", None) == b"4"
    with pytest.raises(JobError, match="no file 'src'"):
        await mirrors.read("acme/app", new, "src", None)


async def test_a_public_commit_needs_no_server_once_held(mirrors, app, tmp_path):
    sha = await mirrors.resolve("acme/app", git(app, "rev-parse", "HEAD"), None)
    shutil.rmtree(app)
    later = Mirrors(tmp_path / "mirrors", (tmp_path / "server").as_uri())
    tree = unpack(await joined(later.archive("acme/app", sha, None)), tmp_path / "action")
    assert files_in(tree) == {"README", "src/a.c", ".gitattributes"}


async def test_checks_out_a_branch(check_out, app):
    workspace = await check_out()
    assert files_in(workspace) == files_in(app)
    assert history(workspace) == ["Third"]
    assert git(workspace, "branch", "--show-current") == "main"
    assert git(workspace, "remote", "get-url", "origin") == app.as_uri()
    assert git(workspace, "tag") == ""


async def test_each_checkout_gets_its_own_depth_whatever_came_before(check_out):
    everything = ["Third", "Second", "First"]
    for ref, depth, expected in [
        *(("main", 2, everything[:2]), ("dev", 1, ["Second"]), ("main", 9, everything)),
        *(("v1", 1, ["First"]), ("main", 0, everything), ("refs/pull/7/merge", 1, ["Second"])),
        *(("main", 2, everything[:2]), ("dev", 0, everything[1:])),
    ]:
        assert history(await check_out(ref, depth=depth)) == expected


async def test_tags_and_branches_are_the_servers_present_ones(check_out, app):
    assert git(await check_out("v1"), "describe") == "v1"
    assert git(await check_out(tags=True), "tag") == "v1"
    assert history(await check_out(depth=0)) == ["Third", "Second", "First"]
    git(app, "branch", "-m", "dev", "dev/new")
    git(app, "tag", "-d", "v1")
    refs = git(await check_out(depth=0), "for-each-ref", "--format=%(refname:short)")
    assert refs.split() == ["main", "origin/dev/new", "origin/main"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sparse": ["src"]}, {"README", ".gitattributes", "src/a.c"}),
        ({"sparse": ["*.md", "--help"], "sparse_cone": False}, {"docs/a.md"}),
    ],
)
async def test_sparse(check_out, options, expected):
    assert files_in(await check_out(**options)) == expected


async def test_submodules(check_out, app):
    deep = commit(app.parent.parent / "other/deep", {"deep.c": ""})
    commit(app.parent / "lib", {"lib.c": ""})
    lib = add_submodule(app.parent / "lib", "deep", "../../other/deep.git", deep)
    commit(app.parent / "lib", {"later.c": ""})
    add_submodule(app, "deps/lib", "../lib", lib)

    assert files_in(await check_out() / "deps") == set()
    assert files_in(await check_out(submodules=True) / "deps/lib") == {".gitmodules", "lib.c"}
    assert not (await check_out(submodules=True, sparse=["src"]) / "deps").exists()
    workspace = await check_out(submodules=True, recursive=True)
    assert (workspace / "deps/lib/deep/deep.c").exists()
    status = git(workspace, "submodule", "status", "--recursive")
    assert [line[:41] for line in status.splitlines()] == [f" {lib}", f" {deep}"]


@pytest.mark.parametrize("url", ["{}", "file://{}", "../../../private"])
async def test_a_submodule_cannot_be_a_folder_of_the_host(check_out, app, tmp_path, url):
    sha = commit(tmp_path / "private", {"key": ""})
    add_submodule(app, "sub", url.format(tmp_path / "private"), sha)
    with pytest.raises(JobError, match="not allowed"):
        await check_out(submodules=True)
    assert not list((tmp_path / "mirrors").glob(".checkout-*"))


@pytest.mark.parametrize("depth", [0, 1])
async def test_what_one_token_fetched_is_not_served_to_another(server, check_out, app, depth):
    mirrors, sha = server.mirrors(), git(app, "rev-parse", "HEAD")
    await check_out(mirrors=mirrors, token=TOKEN, depth=depth)
    for token in (None, "other-token"):
        for attempt in (
            mirrors.resolve("acme/app", sha, token),
            mirrors.read("acme/app", sha, "README", token),
            joined(mirrors.archive("acme/app", sha, token)),
            joined(mirrors.checkout("acme/app", Revision(sha), token, CheckoutOptions())),
        ):
            with pytest.raises(JobError, match="token may not read it"):
                await attempt


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_new_repository_does_not_inherit_the_old_ones_content(
    server, check_out, app, depth
):
    sha = git(app, "rev-parse", "HEAD")
    await check_out(mirrors=server.mirrors(), token=TOKEN, depth=depth)
    shutil.rmtree(app)
    commit(app, {"other": ""})
    server.private = False
    with pytest.raises(JobError, match="does not have that commit"):
        await server.mirrors().read("acme/app", sha, "README", None)


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_downloads_once_and_stores_no_token(server, check_out, app, tmp_path, depth):
    sha = commit(app, {"large": os.urandom(200_000).hex()})
    jobs = [check_out(sha, server.mirrors(), TOKEN, depth=depth) for _ in range(4)]
    await asyncio.gather(*jobs)
    assert 200_000 < server.sent < 400_000
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in stored
    assert CREDENTIALS.encode() not in stored


async def test_the_hosts_own_credentials_are_not_used(server, tmp_path, monkeypatch):
    config = f"[http]\nextraHeader = Authorization: Basic {CREDENTIALS}\n"
    netrc = f"machine 127.0.0.1 login x-access-token password {TOKEN}\n"
    write(tmp_path, {".gitconfig": config, ".netrc": netrc})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))
    with pytest.raises(JobError, match="token may not read it"):
        await server.mirrors().resolve("acme/app", "main", None)


async def test_a_cancelled_or_overdue_fetch_leaves_the_mirror_usable(server, app):
    sha = git(app, "rev-parse", "HEAD")
    server.stalls = True
    fetch = asyncio.create_task(server.mirrors().resolve("acme/app", sha, TOKEN))
    await server.stalled.wait()
    with pytest.raises(JobError, match="took more than"):
        await server.mirrors(timeout_seconds=0.05).resolve("acme/app", sha, TOKEN)
    fetch.cancel()
    await server.hung_up.wait()
    await asyncio.wait([fetch])
    server.stalls = False
    assert await server.mirrors().read("acme/app", sha, "README", TOKEN) == b"3"


async def test_a_stream_that_is_closed_early_leaves_nothing(mirrors, app, tmp_path):
    revision = Revision(commit(app, {"large": "x" * 5_000_000}))
    write(tmp_path, {"mirrors/.checkout-of-a-killed-worker/file": ""})
    os.utime(tmp_path / "mirrors/.checkout-of-a-killed-worker", (0, 0))
    async with aclosing(mirrors.checkout("acme/app", revision, None, CheckoutOptions())) as tar:
        await anext(tar)
        assert list((tmp_path / "mirrors").glob(".checkout-*"))
    assert not list((tmp_path / "mirrors").glob(".checkout-*"))


async def test_limits(mirrors, check_out, app, monkeypatch):
    sha = commit(app, {"large": "x" * 1000})
    monkeypatch.setattr(mirror, "MAX_FILE_BYTES", 999)
    monkeypatch.setattr(mirror, "MAX_TREE_BYTES", 999)
    with pytest.raises(JobError, match="over the limit of 999 bytes"):
        await mirrors.read("acme/app", sha, "large", None)
    with pytest.raises(JobError, match="over the limit"):
        await check_out()
