import json

import pytest

from agent.git.snapshot import Checkout
from agent.protocol.errors import UsageError
from agent.workflow.events import NO_COMMIT, github_context

HEAD, PARENT, OTHER = "a" * 40, "b" * 40, "c" * 40
CHECKOUT = Checkout(
    root="/src",
    repository="acme/tool",
    sha=HEAD,
    parent_sha=PARENT,
    ref="refs/heads/fix/x",
    default_branch="trunk",
    actor="me",
    message="Fix it\n\nBecause.",
)._asdict()
PULL = {"number": 7, "head": {"ref": "new", "sha": OTHER}, "base": {"ref": "old", "sha": PARENT}}


def context(event, payload=None, checkout=CHECKOUT):
    return github_context(checkout, event, payload, "", ".github/workflows/ci.yml", 12, 3, "")


def place(github):
    return tuple(github[key] for key in ("ref", "ref_name", "sha", "head_ref", "base_ref"))


def test_a_push_of_the_checkout():
    github = context("push")
    assert json.loads(json.dumps(github)) == github
    assert (github["run_id"], github["run_number"], github["actor"]) == ("12", "3", "me")
    assert github["workflow"] == ".github/workflows/ci.yml"
    assert github["workflow_ref"] == "acme/tool/.github/workflows/ci.yml@refs/heads/fix/x"
    assert (github["repository_owner"], github["api_url"]) == ("acme", "https://api.github.com")
    assert (github["event"]["before"], github["event"]["after"]) == (PARENT, HEAD)
    assert github["event"]["head_commit"]["message"] == "Fix it\n\nBecause."


def test_a_pull_request_from_the_checkout_is_not_from_a_fork():
    github = context("pull_request")
    pull = github["event"]["pull_request"]
    assert place(github) == ("refs/pull/1/merge", "1/merge", HEAD, "fix/x", "trunk")
    assert (pull["title"], pull["body"], pull["draft"]) == ("Fix it", "Because.", False)
    assert pull["head"]["repo"]["full_name"] == github["repository"]


@pytest.mark.parametrize("payload", [None, {}, {"ref": [], "merge_group": 3}])
@pytest.mark.parametrize("event", ["push", "schedule", "workflow_dispatch", "merge_group", "fork"])
def test_the_checkout_fills_in_what_the_payload_leaves_open(event, payload):
    assert place(context(event, payload)) == ("refs/heads/fix/x", "fix/x", HEAD, "", "")


@pytest.mark.parametrize(
    ("event", "payload", "expected"),
    [
        ("push", {"ref": "refs/tags/v1", "after": OTHER}, ("refs/tags/v1", "v1", OTHER, "", "")),
        ("push", {"ref": "dev", "after": NO_COMMIT}, ("refs/heads/dev", "dev", HEAD, "", "")),
        ("release", {"release": {"tag_name": "v2"}}, ("refs/tags/v2", "v2", HEAD, "", "")),
        ("create", {"ref": "v3", "ref_type": "tag"}, ("refs/tags/v3", "v3", HEAD, "", "")),
        (
            "pull_request",
            {"pull_request": PULL},
            ("refs/pull/7/merge", "7/merge", OTHER, "new", "old"),
        ),
        (
            "pull_request",
            {"pull_request": PULL | {"merged": True, "merge_commit_sha": "d" * 40}},
            ("refs/heads/old", "old", "d" * 40, "new", "old"),
        ),
        (
            "pull_request_target",
            {"pull_request": PULL},
            ("refs/heads/old", "old", PARENT, "new", "old"),
        ),
        (
            "pull_request_review",
            {"pull_request": PULL},
            ("refs/pull/7/merge", "7/merge", OTHER, "", ""),
        ),
    ],
)
def test_a_given_payload_decides(event, payload, expected):
    github = context(event, payload)
    assert place(github) == expected
    assert github["event"] == payload
    assert github["ref_type"] == ("tag" if "/tags/" in expected[0] else "branch")


def test_a_folder_without_commits_on_another_server():
    github = context("push", checkout={"sha": "", "server_url": "https://git.test"})
    assert (github["sha"], github["api_url"]) == (NO_COMMIT, "https://git.test/api/v3")


def test_a_payload_must_be_an_object():
    with pytest.raises(UsageError, match="JSON object"):
        context("push", [])
