"""The decisions of the built-in actions that need no container."""

import pytest

from agent.protocol.errors import JobError
from agent.worker.builtin.artifacts import DownloadInputs, UploadInputs
from agent.worker.builtin.cache import CacheInputs
from agent.worker.builtin.checkout import CheckoutInputs
from agent.worker.builtin.refs import own_names, refuse_fork_code
from agent.worker.builtin.versions import version_of
from agent.workflow.events import github_context


def test_inputs_are_trimmed_and_empty_ones_take_their_default():
    given = {
        "submodules": "Recursive",
        "clean": " FALSE",
        "path": "",
        "sparse-checkout": "a\r\n\nb",
    }
    inputs = CheckoutInputs.parse(given)
    assert (inputs.submodules, inputs.clean, inputs.path) == ("recursive", False, ".")
    assert inputs.sparse_checkout == ("a", "b")
    assert DownloadInputs.parse({"artifact-ids": "1, 2,"}).artifact_ids == (1, 2)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (CacheInputs, {"path": "a", "key": " "}, "'key' is required"),
        (CacheInputs, {"path": "a", "key": "a,b"}, "'key' is wrong: .* no comma"),
        (CacheInputs, {"path": "a", "key": "a", "restore-keys": "b\n" * 10}, "at most 9"),
        (CheckoutInputs, {"fetch-depth": "all"}, "'fetch-depth' is wrong: it should be"),
        (CheckoutInputs, {"fetch_depth": "0"}, "Did you mean 'fetch-depth'"),
        (UploadInputs, {"path": "a", "name": "a/b"}, "'name' is wrong"),
        (UploadInputs, {"path": "a", "name": ".."}, "'name' is wrong"),
        (UploadInputs, {"path": "a", "if-no-files-found": "fail"}, "'warn', 'error' or 'ignore'"),
    ],
)
def test_a_bad_input_is_named(model, given, message):
    with pytest.raises(JobError, match=message):
        model.parse(given)


def test_versions_come_from_tags_and_pinned_commits():
    refs = ["v3.1.3", "v3-node20", "v4.3.6", "v4", "main"]
    assert sorted(refs, key=version_of) == refs
    assert version_of("a8a3f3ad30e3422c9c7b888a15615d19a852ae32") == version_of("v3.1.3")
    assert version_of("37930b1c2abaa49bbe596cd826c3c89aef350131") == version_of("main")


def context(event, payload=None):
    checkout = {"repository": "acme/app", "ref": "refs/heads/topic", "sha": "a" * 40}
    return github_context(checkout, event, payload, "CI", "ci.yml", 1, 1, "me")


def test_a_pull_request_has_several_names_and_its_base_is_not_one():
    names = own_names(context("pull_request"))
    assert {"topic", "a" * 40, "refs/pull/1/merge", "refs/pull/1/head"} <= names
    assert "main" not in names


@pytest.mark.parametrize("event", ["pull_request_target", "workflow_run"])
@pytest.mark.parametrize(
    ("repository", "ref"), [("Fork/app", "topic"), ("", "B" * 40), ("", "refs/pull/9/head")]
)
def test_a_forks_code_is_refused_where_the_run_has_secrets(event, repository, ref):
    def payload(head_id):
        head = {"id": head_id, "full_name": "fork/app"}
        return {
            "repository": {"id": 1},
            "pull_request": {"head": {"repo": head, "sha": "b" * 40}},
            "workflow_run": {
                "event": "pull_request",
                "head_repository": head,
                "head_sha": "b" * 40,
            },
        }

    refuse_fork_code(context(event, payload(2)), "", "")
    refuse_fork_code(context(event, payload(1)), repository, ref)
    refuse_fork_code(context("pull_request", payload(2)), repository, ref)
    with pytest.raises(JobError, match="allow-unsafe-pr-checkout"):
        refuse_fork_code(context(event, payload(2)), repository, ref)
