"""The stock actions that the worker does itself, so that they need no Node, git or network."""

from agent.worker.builtin import artifacts, cache
from agent.worker.builtin.checkout import checkout
from agent.worker.builtin.ci_connection import ci_connection
from agent.worker.invocation import Handler, Hook
from agent.workflow.model import RemoteAction
from agent.workflow.template import Place, parse_condition

_ON_SUCCESS = parse_condition("success()", Place("actions/cache", 1, 1))
_BUILT_IN = {
    "actions/checkout": Handler(main=checkout),
    "actions/cache": Handler(main=cache.restore, post=Hook(_ON_SUCCESS, cache.save_if_missed)),
    "actions/cache/restore": Handler(main=cache.restore),
    "actions/cache/save": Handler(main=cache.save),
    "actions/upload-artifact": Handler(main=artifacts.upload),
    "actions/upload-artifact/merge": Handler(main=artifacts.merge),
    "actions/download-artifact": Handler(main=artifacts.download),
    "google-ml-infra/actions/ci_connection": Handler(main=ci_connection),
}


def find_builtin(uses: RemoteAction) -> Handler | None:
    return _BUILT_IN.get(f"{uses.repository}/{uses.path}".rstrip("/").lower())
