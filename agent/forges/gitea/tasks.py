"""Turns a task into a run of one job. If that job is a call, the run plans the called workflow."""

import asyncio
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from agent.forges.errors import retrying
from agent.forges.gitea import dialect
from agent.forges.gitea.client import NAME, Client, raise_if_away
from agent.forges.gitea.messages import RESULTS, Task
from agent.hub.intake import Closure
from agent.hub.plans import parsed
from agent.protocol.errors import UsageError
from agent.protocol.origins import Origin
from agent.protocol.states import JobState
from agent.workflow import reader
from agent.workflow.calls import MAX_CALLED_WORKFLOWS, called_by, remote_workflow
from agent.workflow.expressions import Scope, Value
from agent.workflow.inputs import given_inputs, run_inputs
from agent.workflow.model import Workflow
from agent.workflow.node import RunContext

_STATES = {str(result): state for state, result in RESULTS.items()}


def origin_of(task: Task) -> Origin:
    return Origin(NAME, task.context["repository"], _is_from_fork(task.context.get("event") or {}))


def _is_from_fork(event: Mapping[str, Any]) -> bool:
    """With AGit, anyone who may read a repository opens a pull request from within it."""
    match event.get("pull_request"):
        case None:
            return False
        case {"head": {"repo": {"id": head}, "ref": str(ref)}, "base": {"repo": {"id": base}}}:
            return bool(head != base) or ref.startswith("refs/pull/")
    return True


def file_of(task: Task) -> str:
    return str(task.context.get("workflow") or "workflow")


def context_of(task: Task, workflow: Workflow) -> RunContext:
    # The context is stored as it is, so tokens stay out. The job has its own among its secrets.
    github = {key: value for key, value in task.context.items() if not key.endswith("token")}
    github["server_url"] = github["server_url"].rstrip("/")
    github["triggering_actor"] = github.get("triggering_actor") or github["actor"]
    github["event"] = github.get("event") or {}
    return RunContext(
        file=file_of(task),
        github=github,
        vars=task.vars,
        inputs=_inputs(workflow, github, task.vars),
        needs={
            key: (_STATES.get(need.result, JobState.FAILED), need.outputs)
            for key, need in task.needs.items()
        },
    )


def _inputs(workflow: Workflow, github: dict[str, Any], vars: dict[str, str]) -> dict[str, Value]:
    """The server gives each as text, and one that was left out as empty, even if required."""
    (event,) = workflow.events.values()
    given = {
        name: text
        for name, text in given_inputs(event, github["event"], {}).items()
        if name in event.inputs and (text or event.inputs[name].type == "string")
    }
    optional = {name: each._replace(required=False) for name, each in event.inputs.items()}
    scope = Scope({"github": github, "vars": {**vars}})
    return run_inputs(workflow, event._replace(inputs=optional), given, scope)


async def closure_of(client: Client, task: Task, actions_url: str) -> Closure:
    """Raises UsageError for what is wrong with the workflows."""
    closure, pending = Closure(), [file_of(task)]
    while pending:
        if (file := pending.pop()) in closure.sources:
            continue
        if len(closure.sources) > MAX_CALLED_WORKFLOWS:
            raise UsageError(f"{file}: a run may call {MAX_CALLED_WORKFLOWS} workflows.")
        if closure.sources:
            content = await retrying(NAME, partial(_read, client, task, file))
            translate = dialect.called_workflow
        else:
            content = task.workflow_payload
            translate = partial(dialect.task_workflow, event=task.context["event_name"])
        text = reader.decode(content, file)
        source = await asyncio.to_thread(translate, text, file, actions_url=actions_url)
        closure.sources[file] = source
        closure.workflows[file] = await asyncio.to_thread(parsed, source, file)
        pending += called_by(file, closure.workflows[file])
    return closure


async def _read(client: Client, task: Task, reference: str) -> bytes:
    own = task.context["repository"]
    repository, path, ref = remote_workflow(reference) or (own, reference, task.context["sha"])
    # The server turns the job's token away from any other repository, even a public one.
    is_own = repository.lower() == own.lower()
    headers = {"Authorization": f"token {task.context['token']}"} if is_own else {}
    place = quote(f"/api/v1/repos/{repository}/raw/{path}")
    async with client.request("GET", place, params={"ref": ref}, headers=headers) as response:
        raise_if_away(response)
        if response.status != HTTPStatus.OK:
            raise UsageError(
                f"Cannot read the called workflow {reference}: HTTP {response.status}. "
                "It must be in this repository, or in a public one on the same server."
            )
        try:
            return await response.content.readexactly(reader.MAX_BYTES + 1)
        except asyncio.IncompleteReadError as whole:
            return whole.partial
