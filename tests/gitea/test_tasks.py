"""What we make of the server's words: errors, forks, contexts, settings and archives."""

import io
import json
import tarfile
import zipfile

import pytest
from pydantic import ValidationError

from agent.config import Gitea
from agent.forges.errors import ForgeAwayError, ForgeError
from agent.forges.gitea.artifacts import add_files
from agent.forges.gitea.client import UnregisteredError, failure
from agent.forges.gitea.messages import Task
from agent.forges.gitea.tasks import context_of, origin_of
from agent.protocol.errors import JobError
from agent.protocol.messages import Assignment, Resources
from agent.workflow.parse import parse_workflow


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        ("unknown", "code = Unauthenticated desc = unregistered runner", UnregisteredError),
        ("unknown", "runner registration token not found", ForgeError),
        ("unknown", "AlreadyExists desc = log file has been archived", ForgeError),
        ("unknown", "update task: database is locked", ForgeAwayError),
        ("already_exists", "in Forgejo's words", ForgeError),
        ("internal", "in Forgejo's words", ForgeAwayError),
    ],
)
def test_which_errors_are_final(code, message, kind):
    assert type(failure(500, json.dumps({"code": code, "message": message}).encode(), {})) is kind


@pytest.mark.parametrize("status", [404, 429, 502])
def test_a_proxys_answer_is_waited_out(status):
    assert failure(status, b"<html>", {"Retry-After": "9"}).retry_after == 9


def pull(head, ref="topic"):
    return {"pull_request": {"head": {"repo": head, "ref": ref}, "base": {"repo": {"id": 1}}}}


@pytest.mark.parametrize(
    ("event", "is_fork"),
    [
        (None, False),
        ({"pull_request": None}, False),
        (pull({"id": 1}), False),
        (pull({"id": 2}), True),
        (pull(None), True),
        (pull({"id": 1}, "refs/pull/3/head"), True),
    ],
)
def test_what_counts_as_a_fork(event, is_fork):
    assert origin_of(Task(id=1, context={"repository": "a/b", "event": event})).from_fork is is_fork


def test_the_token_is_not_stored_and_is_only_for_its_own_server():
    tokens = dict.fromkeys(("token", "gitea_runtime_token", "forgejo_runtime_token"), "hunter2")
    about = {"repository": "a/b", "actor": "ada", "server_url": "https://gitea.example/"}
    task = Task(id=1, context=tokens | about)
    workflow = parse_workflow("on: push\njobs: {a: {runs-on: x, steps: [run: x]}}", "w")
    github = context_of(task, workflow).github
    assert "hunter2" not in json.dumps(github)

    job = {"job": "1.1", "attempt": 1, "run": "1", "name": "", "timeout_minutes": 1}
    job |= {"contexts": {"github": github}, "resources": Resources()}
    assert Assignment(**job, origin=origin_of(task)).home("https://x") == "https://gitea.example"
    assert Assignment(**job).home("https://x") == "https://x"  # a user's claim counts for nothing


def test_plain_http_must_be_asked_for():
    assert Gitea(url="http://gitea:3000/git/", plain_http=True).url == "http://gitea:3000/git"
    with pytest.raises(ValidationError, match="in the clear"):
        Gitea(url="http://gitea:3000")
    with pytest.raises(ValidationError, match="such as https://"):
        Gitea(url="gitea.example")


def test_a_zip_gets_only_files_and_only_inside():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, kind in [("./a", b"0"), ("../../b", b"0"), ("hard", b"1"), ("soft", b"2")]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, "./a", 4 * (kind == b"0")
            tar.addfile(member, io.BytesIO(b"data"))

    def zipped(limit):
        with zipfile.ZipFile(io.BytesIO(), "w") as archive:
            add_files(io.BytesIO(data.getvalue()), archive, limit)
            return {name: archive.read(name) for name in archive.namelist()}

    assert zipped(12) == dict.fromkeys(("a", "b", "hard"), b"data")
    with pytest.raises(JobError, match="max_upload_size"):
        zipped(11)
