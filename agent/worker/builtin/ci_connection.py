"""`google-ml-infra/actions/ci_connection`: halts the job, on that action's triggers."""

from collections.abc import Mapping
from typing import Any

from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.folder import HOME
from agent.worker.invocation import Invocation

INPUT = "halt-dispatch-input"
ALWAYS, ON_RETRY, ON_ERROR = (
    f"CI Connection Halt - {x}" for x in ("Always", "On Retry", "On Error")
)
_FALSE = ("", "0", "false", "n", "no", "none", "null", "n/a")
_SAVED_STATE = ".workflow_state/execution_state.json"  # which that action's scripts write


async def ci_connection(step: Invocation) -> None:
    if unknown := step.inputs.keys() - {INPUT}:
        raise JobError(
            f"ci_connection has no input '{min(unknown)}', only {INPUT}.", Cause.WORKFLOW
        )
    labels = pull_request_labels(step.site.assignment.contexts["github"])
    saved = f"{step.env.get('HOME', HOME)}/{_SAVED_STATE}"
    failed = bool(step.scope.functions["failure"]()) or step.site.folder.has(saved)
    if why := trigger(step.inputs.get(INPUT, ""), step.env, labels, failed):
        await step.halts.halt(why)
    elif ON_ERROR in labels:
        step.halts.on_failure = True
        step.site.log.note(f"The label '{ON_ERROR}' is set: the job halts if a step fails.")
    else:
        step.site.log.note("No halt was asked for.")


def pull_request_labels(github: Mapping[str, Any]) -> set[str]:
    if not github["ref"].startswith("refs/pull/"):
        return set()
    labels = github["event"].get("pull_request", {}).get("labels") or ()
    return {label.get("name") for label in labels}


def trigger(given: str, env: Mapping[str, str], labels: set[str], failed: bool) -> str | None:
    """Why to halt, if at all. The first that applies wins."""

    def is_true(text: str) -> bool:
        return text.lower() not in _FALSE

    by_hand = env.get("GITHUB_EVENT_NAME") in ("schedule", "workflow_dispatch")
    triggers = {
        f"as {INPUT} asks": is_true(given),
        "for a debug run": by_hand and is_true(env.get("RUNNER_DEBUG", "")),
        f"for the label '{ON_ERROR}'": ON_ERROR in labels and failed,
        f"for the label '{ALWAYS}'": ALWAYS in labels,
        f"for the label '{ON_RETRY}'": ON_RETRY in labels and env.get("GITHUB_RUN_ATTEMPT") != "1",
        "as MLCI_WAIT_AFTER_HALT_CHECK asks": is_true(env.get("MLCI_WAIT_AFTER_HALT_CHECK", "")),
    }
    return next((why for why, applies in triggers.items() if applies), None)
