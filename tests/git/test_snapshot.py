import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from itertools import count

import pytest
import zstandard

from agent.git import snapshot
from agent.git.snapshot import describe, write_snapshot
from agent.protocol.errors import UsageError
from tests.support.git import commit, files_in, git, unpack, write


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "my: project"
    commit(folder, {"a.txt": "1", "src/b.txt": "1", ".gitignore": "*.log\n"}, "First")
    commit(folder, {"a.txt": "2"}, "Second")
    commit(folder, {"a.txt": "3"}, "Third\n\nWith a body.")
    return folder


def archive_of(folder, depth=1, submodules=False):
    out = io.BytesIO()
    write_snapshot(describe(folder), out, depth, submodules)
    return zstandard.ZstdDecompressor().decompressobj().decompress(out.getvalue())


@pytest.fixture
def workspace_of(tmp_path):
    numbers = count()

    def workspace(folder, tar=("tar",), **options):
        return unpack(archive_of(folder, **options), tmp_path / f"job{next(numbers)}", tar)

    return workspace


def subjects(folder):
    git(folder, "fsck", "--full")
    return git(folder, "log", "--format=%s").splitlines()


def test_describes_a_repository_from_any_folder_in_it(repo):
    git(repo, "switch", "-c", "topic/x")
    git(repo, "config", "github.user", "someone")
    checkout = describe(repo / "src")
    assert json.loads(json.dumps(checkout._asdict())) == {
        "root": str(repo),
        "repository": "local/my--project",
        "server_url": "https://github.com",
        "origin": "",
        "is_repository": True,
        "sha": git(repo, "rev-parse", "HEAD"),
        "parent_sha": git(repo, "rev-parse", "HEAD^"),
        "branch": "topic/x",
        "ref": "refs/heads/topic/x",
        "default_branch": "main",
        "actor": "someone",
        "message": "Third\n\nWith a body.",
        "author_name": "Test Author",
        "author_email": "author@example.test",
        "timestamp": git(repo, "log", "-1", "--format=%cI"),
    }


@pytest.mark.parametrize(
    ("url", "server", "path"),
    [
        ("https://git.test/acme/tool.git", "https://git.test", "acme/tool"),
        ("http://me:p@s/s@git.test:3000/acme/tool/", "http://git.test:3000", "acme/tool"),
        ("https://git.test/group/acme/tool?token=x", "https://git.test", "group/acme/tool"),
        ("git@git.test:acme/tool.git", "https://git.test", "acme/tool"),
        ("ssh://git@git.test:2222/acme/tool.git", "https://git.test", "acme/tool"),
    ],
)
def test_origin_loses_its_credentials(repo, url, server, path):
    git(repo, "remote", "add", "origin", url)
    checkout = describe(repo)
    assert (checkout.repository, checkout.server_url) == ("acme/tool", server)
    assert checkout.origin == f"{server}/{path}"


def test_the_default_branch_is_the_origins(repo, tmp_path):
    git(repo, "switch", "-c", "release/trunk")
    git(tmp_path, "clone", repo, "clone")
    git(tmp_path / "clone", "switch", "main")
    checkout = describe(tmp_path / "clone")
    assert (checkout.default_branch, checkout.repository) == ("release/trunk", "local/clone")


@pytest.mark.parametrize("tar", [("tar",), ("busybox", "tar")])
def test_the_tree_arrives_as_it_is(repo, workspace_of, tar):
    if not shutil.which(tar[0]):
        pytest.skip(f"{tar[0]} is not installed")
    odd = ["-C", "new\nline", "back\\nslash", "é \udcff", "long/" * 40 + "n" * 200]
    commit(repo, {"gone.txt": "", "run.sh": "", "was_file": ""})
    write(repo, {"a.txt": "edited", "staged.txt": "old", "x.log": "", "kept.log": ""})
    git(repo, "add", "--force", "staged.txt", "kept.log")
    (repo / "gone.txt").unlink()
    (repo / "was_file").unlink()
    write(repo, {"staged.txt": "new", "was_file/c": "", "was_file/c.log": ""})
    write(repo, dict.fromkeys(odd, "odd"))
    (repo / "run.sh").chmod(0o755)
    (repo / "link").symlink_to("/no/such/file")
    os.mkfifo(repo / "pipe")

    workspace = workspace_of(repo, tar)

    assert files_in(workspace) == files_in(repo) - {"x.log", "was_file/c.log"}
    assert (workspace / "a.txt").read_text() == "edited"
    assert (workspace / "run.sh").stat().st_mode & 0o777 == 0o755
    assert os.readlink(workspace / "link") == "/no/such/file"
    assert git(workspace, "status", "--short", "-b") == git(repo, "status", "--short", "-b")
    assert git(workspace, "show", ":staged.txt") == "old"
    assert subjects(workspace) == ["Change"]


def test_the_index_is_fresh_in_the_job(repo, workspace_of):
    assert git(workspace_of(repo), "diff-index", "HEAD") == ""


def test_a_link_in_place_of_a_folder_is_not_followed(repo, tmp_path):
    (repo / "src").rename(tmp_path / "outside")
    (repo / "src").symlink_to(tmp_path / "outside")
    with tarfile.open(fileobj=io.BytesIO(archive_of(repo))) as archive:
        assert [member.issym() for member in archive if member.name.startswith("src")] == [True]


def test_members_are_roots_and_readable(repo):
    (repo / "a.txt").chmod(0o600)
    (repo / "src").chmod(0o700)
    with tarfile.open(fileobj=io.BytesIO(archive_of(repo))) as archive:
        assert {(m.uid, m.gid, m.mode & 0o444) for m in archive} == {(0, 0, 0o444)}
        assert archive.getmember("src").mode == 0o755


def test_nothing_private_is_copied_and_nothing_is_written(repo, workspace_of):
    git(repo, "remote", "add", "origin", "https://me:hunter2@git.test/acme/tool")
    git(repo, "config", "http.extraheader", "hunter2")
    write(repo, {".git/hooks/pre-push": "hunter2", "a.txt": "stashed"})
    git(repo, "stash", "-m", "hunter2")
    stash = git(repo, "rev-parse", "stash")
    git(repo, "update-index", "--untracked-cache")
    git(repo, "status")

    def times():
        return {path: path.stat().st_mtime_ns for path in repo.rglob("*")}

    before = times()
    archive = archive_of(repo, depth=0)
    workspace = workspace_of(repo, depth=0)

    assert times() == before
    assert b"hunter2" not in archive
    assert bytes(repo) not in archive
    assert stash not in git(workspace, "cat-file", "--batch-all-objects", "--batch-check")
    assert git(workspace, "remote", "get-url", "origin") == "https://git.test/acme/tool"


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 50])
def test_depth_counts_as_gits_does(repo, tmp_path, workspace_of, depth):
    git(repo, "switch", "-c", "side", "HEAD~2")
    for number in range(40 if depth == 3 else 2):
        commit(repo, {}, f"Side {number}")
    git(repo, "switch", "main")
    git(repo, "merge", "side")
    git(tmp_path, "clone", f"--depth={depth}", repo.as_uri(), "clone")
    assert sorted(subjects(workspace_of(repo, depth=depth))) == sorted(subjects(tmp_path / "clone"))


def test_depth_zero_has_all_history_tags_and_branches(repo, workspace_of):
    git(repo, "tag", "-a", "v1", "-m", "One", "HEAD~2")
    git(repo, "switch", "-c", "topic")
    workspace = workspace_of(repo, depth=0)
    assert subjects(workspace) == ["Third", "Second", "First"]
    assert git(workspace, "describe", "origin/main").startswith("v1-2-")
    assert git(workspace, "rev-parse", "--is-shallow-repository") == "false"


@pytest.mark.parametrize("depth", [0, 5])
@pytest.mark.parametrize(
    ("option", "history"),
    [("--depth=2", 2), ("--filter=blob:none", 3), ("--sparse", 3), ("--shared", 3)],
)
def test_unusual_clones(repo, tmp_path, workspace_of, option, history, depth):
    git(repo, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", option, repo if option == "--shared" else repo.as_uri(), "clone")
    git(tmp_path / "clone", "update-index", "--split-index")
    workspace = workspace_of(tmp_path / "clone", depth=depth)
    shutil.rmtree(repo)
    assert git(workspace, "rev-list", "--count", "HEAD") == str(history)
    assert git(workspace, "show", "HEAD:a.txt") == "3"
    assert git(workspace, "status", "--short") == ""


def test_a_detached_linked_worktree(repo, tmp_path, workspace_of):
    linked = tmp_path / "linked"
    git(repo, "worktree", "add", "--detach", linked, "HEAD^")
    assert describe(linked).ref == "refs/heads/detached"
    assert subjects(workspace_of(linked)) == ["Second"]

    git(linked, "tag", "-a", "v2", "-m", "Two")
    workspace = workspace_of(linked)
    assert describe(linked).ref == "refs/tags/v2"
    assert git(workspace, "describe", "--dirty") == "v2"
    assert git(workspace, "branch", "--show-current") == ""


def test_a_merge_in_conflict(repo, workspace_of):
    git(repo, "switch", "-c", "side", "HEAD^")
    commit(repo, {"a.txt": "side"})
    git(repo, "merge", "main", check=False)
    assert git(workspace_of(repo), "status", "--short") == "UU a.txt"


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_a_repository_without_commits(tmp_path, workspace_of, object_format):
    git(tmp_path, "init", "-b", "dev", f"--object-format={object_format}", "new")
    new = tmp_path / "new"
    assert (describe(new).sha, describe(new).ref) == ("", "refs/heads/dev")
    assert git(workspace_of(new), "branch", "--show-current") == "dev"
    write(new, {"a": "1", "b": "2"})
    git(new, "add", "a")
    assert git(workspace_of(new), "status", "--short") == "A  a\n?? b"


def test_submodules_come_only_when_asked_for(repo, tmp_path, workspace_of):
    commit(tmp_path / "lib", {"lib.c": "", ".gitignore": "*.o"})
    git(repo, "submodule", "add", tmp_path / "lib", "deps/lib")
    commit(repo, {})
    write(repo, {"deps/lib/new.c": "", "deps/lib/lib.o": ""})

    without = workspace_of(repo)
    assert list((without / "deps/lib").iterdir()) == []
    assert git(without, "status", "--short") == ""

    workspace = workspace_of(repo, submodules=True)
    assert files_in(workspace / "deps/lib") == {"lib.c", "new.c", ".gitignore"}
    assert git(workspace, "submodule", "status").startswith(" ")


def test_a_plain_folder_still_has_ignored_files(tmp_path, workspace_of):
    plain = tmp_path / "plain"
    plain.mkdir()
    assert list(workspace_of(plain).iterdir()) == []
    write(plain, {"a/b": "", ".env": "", ".gitignore": ".env"})
    commit(plain / "vendored", {"c": ""})
    workspace = workspace_of(plain)
    assert describe(plain).repository == "local/plain"
    assert files_in(workspace) == {"a/b", ".gitignore", "vendored/c"}
    assert not (workspace / ".git").exists()


def test_without_git(repo, tmp_path, workspace_of, monkeypatch):
    write(tmp_path, {"plain/a/b": ""})
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tar").symlink_to(shutil.which("tar"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert files_in(workspace_of(tmp_path / "plain")) == {"a/b"}
    with pytest.raises(UsageError, match="Install git"):
        archive_of(repo)


def test_a_broken_repository_is_not_taken_for_a_plain_folder(repo):
    write(repo, {".git/config": "[broken"})
    with pytest.raises(UsageError, match="bad config"):
        describe(repo)


def test_too_large_a_tree_names_its_largest_part(repo):
    write(repo, {"models/weights": ""})
    os.truncate(repo / "models/weights", snapshot.MAX_BYTES)
    with pytest.raises(UsageError, match=r"largest part is 'models'.*\.gitignore"):
        archive_of(repo)


def test_importing_it_loads_no_heavy_library():
    script = "import sys, agent.git.snapshot; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"zstandard", "asyncio", "pydantic"} & set(loaded)
