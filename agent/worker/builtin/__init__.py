"""The stock actions that the worker does itself, so that they need no Node, git or network."""

from agent.worker.builtin.checkout import checkout
from agent.worker.builtin.ci_connection import ci_connection
from agent.worker.invocation import Handler
from agent.workflow.model import RemoteAction

_BUILT_IN = {
    "actions/checkout": Handler(main=checkout),
    "google-ml-infra/actions/ci_connection": Handler(main=ci_connection),
}


def find_builtin(uses: RemoteAction) -> Handler | None:
    return _BUILT_IN.get(f"{uses.repository}/{uses.path}".rstrip("/").lower())
