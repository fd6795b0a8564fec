"""The stock actions that the worker does itself, so that they need no Node, git or network."""

from agent.worker.builtin.checkout import checkout
from agent.worker.invocation import Handler
from agent.workflow.model import RemoteAction

_BUILT_IN = {"actions/checkout": Handler(main=checkout)}


def find_builtin(uses: RemoteAction) -> Handler | None:
    return _BUILT_IN.get(f"{uses.repository}/{uses.path}".rstrip("/").lower())
