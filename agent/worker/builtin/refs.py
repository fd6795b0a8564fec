"""What the `ref` of a checkout means, given the run's event."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.protocol.errors import JobError
from agent.protocol.states import Cause


class _Fork(NamedTuple):
    repository: str
    commits: list[str | None]


def own_names(github: Mapping[str, Any]) -> set[str]:
    """All that workflows call the code that a run is about."""
    names = {github["ref"], github["ref_name"], github["sha"]}
    if github["ref"].startswith("refs/pull/"):
        names.add(github["ref"].replace("/merge", "/head"))
        match github["event"]:
            case {"pull_request": {"head": {"ref": str(branch), "sha": str(sha)}}}:
                names |= {branch, f"refs/heads/{branch}", sha}
    return names


def refuse_fork_code(github: Mapping[str, Any], repository: str, ref: str) -> None:
    """Two events give a fork's pull request the secrets and caches of the base repository."""
    if (fork := _fork(github["event_name"], github["event"])) and (
        repository.lower() == fork.repository.lower()
        or ref.lower() in fork.commits
        or re.fullmatch(r"refs/pull/[0-9]+/(head|merge)", ref)
    ):
        raise JobError(
            f"This would check out a fork's code in a '{github['event_name']}' run, which has the "
            "repository's secrets. If no step runs it, set `allow-unsafe-pr-checkout: true`.",
            Cause.WORKFLOW,
        )


def _fork(event: str, payload: Mapping[str, Any]) -> _Fork | None:
    match event, payload:
        case "pull_request_target", {"pull_request": {"head": {"repo": head, "sha": sha}} as pull}:
            commits = [sha, pull.get("merge_commit_sha")]
        case "workflow_run", {
            "workflow_run": {"event": str(cause), "head_repository": head} as run
        } if cause.startswith("pull_request"):
            commits = [(run.get("head_commit") or {}).get("id")]
            commits += [run.get("head_sha")] * (cause != "pull_request_target")
        case _:
            return None
    match head, payload.get("repository"):
        case {"id": theirs, "full_name": str(name)}, {"id": ours} if theirs != ours:
            return _Fork(name, commits)
    return None
