"""The `github` and `runner` contexts as a job sees them, and the variables made from them."""

import platform
from collections.abc import Mapping

from agent.worker.folder import STEPS, TEMP, TOOL_CACHE
from agent.worker.site import Site
from agent.workflow.expressions import Value, to_text

EVENT_FILE = "event.json"
# An allow-list, as GitHub's runner has: the token, above all, is not exported.
_EXPORTED = """
    action action_path action_ref action_repository actor actor_id api_url base_ref event_name
    event_path graphql_url head_ref job ref ref_name ref_protected ref_type repository
    repository_id repository_owner repository_owner_id retention_days run_attempt run_id
    run_number server_url sha triggering_actor workflow workflow_ref workflow_sha workspace
""".split()  # noqa: SIM905


def github_context(site: Site) -> dict[str, Value]:
    return {
        **site.assignment.contexts["github"],
        "token": site.assignment.secrets.get("GITHUB_TOKEN", ""),
        "workspace": site.workspace,
        "event_path": f"{STEPS}/{EVENT_FILE}",
    }


def runner_context(site: Site) -> dict[str, Value]:
    context: dict[str, Value] = {
        "name": site.settings.host.name,
        "os": "Linux",
        "arch": "ARM64" if platform.machine() == "aarch64" else "X64",
        "environment": "self-hosted",
        "temp": TEMP,
        "tool_cache": TOOL_CACHE,
        "workspace": site.workspace.rpartition("/")[0],
    }
    return context | {"debug": "1"} if site.assignment.debug else context


def default_variables(github: Mapping[str, Value], runner: Mapping[str, Value]) -> dict[str, str]:
    """These win over a workflow's own `env`."""
    return {
        "GITHUB_ACTIONS": "true",
        **{f"GITHUB_{key.upper()}": to_text(github[key]) for key in _EXPORTED if key in github},
        **{f"RUNNER_{key.upper()}": to_text(value) for key, value in runner.items()},
    }
