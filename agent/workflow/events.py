"""The `github` context of a run that no forge announced, as GitHub would have set it."""

from collections.abc import Mapping
from typing import Any

from agent.protocol.errors import UsageError

NO_COMMIT = "0" * 40
_PULL_REQUEST_EVENTS = {
    "pull_request": "opened",
    "pull_request_target": "opened",
    "pull_request_review": "submitted",
    "pull_request_review_comment": "created",
}


def github_context(
    checkout: Mapping[str, Any],
    event: str,
    payload: dict[str, Any] | None,
    workflow_name: str,
    workflow_file: str,
    run_id: int | str,
    run_number: int,
    actor: str,
) -> dict[str, Any]:
    """All of the context that is known before a job starts.

    `checkout` holds the fields of `agent.git.snapshot.Checkout`; any may be missing. A payload is
    used as it is given, and what it leaves open comes from the checkout.
    """
    facts = _with_defaults(checkout)
    actor = actor or facts["actor"]
    if payload is None:
        payload = _payload(facts, event, workflow_file, actor)
    elif not isinstance(payload, dict):
        raise UsageError("The event's payload must be a JSON object, as a webhook's body is.")

    ref, sha = _ref_and_sha(facts, event, payload)
    head_ref = base_ref = ""
    if event in ("pull_request", "pull_request_target"):
        head_ref = _at(payload, "pull_request.head.ref") or _short(facts["ref"])
        base_ref = _at(payload, "pull_request.base.ref") or facts["default_branch"]
    repository, server = facts["repository"], facts["server_url"]
    api_url, graphql_url = _api_urls(server)
    return {
        "actor": actor,
        "actor_id": _at(payload, "sender.id") or "0",
        "api_url": api_url,
        "base_ref": base_ref,
        "event": payload,
        "event_name": event,
        "graphql_url": graphql_url,
        "head_ref": head_ref,
        "ref": ref,
        "ref_name": _short(ref),
        "ref_protected": False,
        "ref_type": "tag" if ref.startswith("refs/tags/") else "branch",
        "repository": repository,
        "repository_id": _at(payload, "repository.id") or "0",
        "repository_owner": repository.partition("/")[0],
        "repository_owner_id": _at(payload, "repository.owner.id") or "0",
        "repositoryUrl": f"git://{server.partition('://')[2]}/{repository}.git",
        "retention_days": "90",
        "run_attempt": "1",
        "run_id": str(run_id),
        "run_number": str(run_number),
        "secret_source": "Actions",
        "server_url": server,
        "sha": sha,
        "triggering_actor": actor,
        "workflow": workflow_name or workflow_file,
        "workflow_ref": f"{repository}/{workflow_file}@{ref}",
        "workflow_sha": sha,
    }


def _with_defaults(checkout: Mapping[str, Any]) -> dict[str, str]:
    return {
        "repository": "local/workspace",
        "server_url": "https://github.com",
        "ref": "refs/heads/main",
        "default_branch": "main",
        "sha": NO_COMMIT,
        "parent_sha": NO_COMMIT,
        **dict.fromkeys(("actor", "message", "author_name", "author_email", "timestamp"), ""),
        **{name: value for name, value in checkout.items() if value and isinstance(value, str)},
    }


def _ref_and_sha(facts: Mapping[str, str], event: str, payload: dict[str, Any]) -> tuple[str, str]:
    ref = sha = ""
    match event:
        case "pull_request_target":
            ref = _qualified(_at(payload, "pull_request.base.ref") or facts["default_branch"])
            sha = _at(payload, "pull_request.base.sha")
        case _ if event in _PULL_REQUEST_EVENTS:
            number = _at(payload, "pull_request.number") or _at(payload, "number") or "1"
            ref = f"refs/pull/{number}/merge"
            if _at(payload, "pull_request.merged") == "True":
                ref = _qualified(_at(payload, "pull_request.base.ref") or facts["default_branch"])
            sha = _at(payload, "pull_request.merge_commit_sha")
            sha = sha or _at(payload, "pull_request.head.sha")
        case "push":
            ref, sha = _qualified(_at(payload, "ref")), _at(payload, "head_commit.id")
            sha = sha or _at(payload, "after")  # for an annotated tag, that is the tag object
        case "workflow_dispatch" | "create":
            ref = _qualified(_at(payload, "ref"), tag=_at(payload, "ref_type") == "tag")
        case "release":
            ref = _qualified(_at(payload, "release.tag_name"), tag=True)
        case "merge_group":
            ref, sha = _at(payload, "merge_group.head_ref"), _at(payload, "merge_group.head_sha")
        case "deployment" | "deployment_status":
            ref, sha = _qualified(_at(payload, "deployment.ref")), _at(payload, "deployment.sha")
    # GitHub runs a schedule and the like on the default branch. Here the code is the checkout's,
    # so the ref is too: work in progress must not pass for the default branch unless asked to.
    return ref or facts["ref"], sha if sha.strip("0") else facts["sha"]


def _payload(
    facts: Mapping[str, str], event: str, workflow_file: str, actor: str
) -> dict[str, Any]:
    """The fields that workflows commonly read, for an event about the checkout's commit."""
    sha, ref, default_branch = facts["sha"], facts["ref"], facts["default_branch"]
    repository, sender, commit = (
        _repository(facts),
        {"login": actor, "type": "User"},
        _commit(facts),
    )
    details: dict[str, Any] = {}
    match event:
        case "push":
            details = {
                "ref": ref,
                "before": facts["parent_sha"],
                "after": sha,
                "base_ref": None,
                **dict.fromkeys(("created", "deleted", "forced"), False),
                "commits": [commit],
                "head_commit": commit,
                "pusher": {"name": actor},
            }
        case _ if event in _PULL_REQUEST_EVENTS:
            title, _, body = facts["message"].partition("\n")
            pull_request = {
                "number": 1,
                "state": "open",
                "title": title,
                "body": body.strip() or None,
                "draft": False,
                "merged": False,
                "labels": [],
                "author_association": "OWNER",
                "user": sender,
                "html_url": f"{repository['html_url']}/pull/1",
                "head": {"ref": _short(ref), "sha": sha, "repo": repository},
                "base": {"ref": default_branch, "sha": facts["parent_sha"], "repo": repository},
            }
            details = {
                "action": _PULL_REQUEST_EVENTS[event],
                "number": 1,
                "pull_request": pull_request,
            }
        case "workflow_dispatch":
            details = {"ref": ref, "inputs": {}, "workflow": workflow_file}
        case "schedule":
            details = {"schedule": ""}
        case "release":
            release = {"tag_name": _short(ref), "draft": False, "prerelease": False}
            details = {"action": "published", "release": release}
        case "merge_group":
            group = {
                "head_ref": ref,
                "head_sha": sha,
                "head_commit": commit,
                "base_ref": _qualified(default_branch),
                "base_sha": facts["parent_sha"],
            }
            details = {"action": "checks_requested", "merge_group": group}
    return {**details, "repository": repository, "sender": sender}


def _repository(facts: Mapping[str, str]) -> dict[str, Any]:
    owner, _, name = facts["repository"].partition("/")
    url = f"{facts['server_url']}/{facts['repository']}"
    return {
        "name": name,
        "full_name": facts["repository"],
        "owner": {"login": owner},
        "default_branch": facts["default_branch"],
        "fork": False,
        "html_url": url,
        "clone_url": f"{url}.git",
    }


def _commit(facts: Mapping[str, str]) -> dict[str, Any]:
    author = {"name": facts["author_name"], "email": facts["author_email"]}
    return {
        "id": facts["sha"],
        "message": facts["message"],
        "timestamp": facts["timestamp"],
        "author": author,
        "committer": author,
        "url": f"{facts['server_url']}/{facts['repository']}/commit/{facts['sha']}",
    }


def _api_urls(server: str) -> tuple[str, str]:
    if server == "https://github.com":
        return "https://api.github.com", "https://api.github.com/graphql"
    return f"{server}/api/v3", f"{server}/api/graphql"


def _at(payload: Any, path: str) -> str:
    """The scalar at a dotted path, as text; empty if the payload has none there."""
    for key in path.split("."):
        payload = payload.get(key) if isinstance(payload, dict) else None
    return str(payload) if isinstance(payload, str | int) else ""


def _qualified(name: str, *, tag: bool = False) -> str:
    if not name or name.startswith("refs/"):
        return name
    return f"refs/{'tags' if tag else 'heads'}/{name}"


def _short(ref: str) -> str:
    return ref.split("/", 2)[-1]
