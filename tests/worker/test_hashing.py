import os
from hashlib import sha256

import pytest

from agent.protocol.errors import JobError
from agent.worker import hashing
from agent.worker.folder import JobFolder
from tests.support.git import write

FILES = ["B.txt", "a/x.txt", "a-b.txt", "a.txt", "lib/.y", "lib/z.c"]


@pytest.fixture
def workspace(tmp_path):
    JobFolder(tmp_path).create_mounts()
    write(folder := tmp_path / "mounts/work/app/app", {name: name for name in FILES})
    return folder


@pytest.fixture
def hash_files(tmp_path, workspace):
    return lambda *patterns: hashing.hash_files(JobFolder(tmp_path), "/__w/app/app", *patterns)


def digest(*texts):
    return sha256(b"".join(sha256(text.encode()).digest() for text in texts)).hexdigest()


def test_files_are_taken_depth_first_in_byte_order(hash_files):
    assert hash_files("**") == hash_files(".") == digest(*FILES)


def test_roots_are_taken_in_the_order_given_and_a_file_once(hash_files):
    patterns = ("lib", "a.txt", "lib/z.c", "!**/.y", "missing", "a.txt/below")
    assert hash_files(*patterns) == digest("lib/z.c", "a.txt")


def test_only_the_workspace_counts(hash_files, workspace):
    (workspace.parent / "z.c").write_text("beside")
    assert hash_files("/**/z.c") == hash_files("/__w/app/app/lib/*.c") == digest("lib/z.c")
    assert hash_files("/__w/app/z.c", "/etc/passwd", "nothing") == ""


def test_links_to_folders_are_followed_on_request_and_never_in_a_loop(hash_files, workspace):
    (workspace / "lib/file").symlink_to("/__w/app/app/a.txt")
    (workspace / "lib/folder").symlink_to("../a")
    (workspace / "lib/loop").symlink_to(".")
    os.mkfifo(workspace / "lib/pipe")
    assert hash_files("lib") == digest("lib/.y", "a.txt", "lib/z.c")
    followed = hash_files("--follow-symbolic-links", "lib")
    assert followed == digest("lib/.y", "a.txt", "a/x.txt", "lib/z.c")


def test_a_link_does_not_lead_to_the_host(hash_files, workspace, tmp_path):
    write(tmp_path, {"host/secret": "secret"})
    (workspace / "out").symlink_to(tmp_path / "host")
    (workspace / "secret").symlink_to("../../../../host/secret")
    assert hash_files("out/*") == hash_files("--follow-symbolic-links", "out", "secret") == ""
    with pytest.raises(JobError, match="leads out of the job's folders"):
        hash_files("secret")


def test_a_wrong_option_and_a_slow_search_are_errors(hash_files, monkeypatch):
    with pytest.raises(JobError, match="only one option"):
        hash_files("--all", "**")
    monkeypatch.setattr(hashing, "MAX_SECONDS", -1)
    with pytest.raises(JobError, match="fewer files"):
        hash_files("**")
