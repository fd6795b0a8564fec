"""Turns the text of a workflow into a `Workflow`, or says all that is wrong with it."""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from agent.workflow import schema
from agent.workflow.lint import unsupported_in_job, workflow_warnings
from agent.workflow.model import Call, Defaults, Job, LocalAction, RemoteAction, Workflow
from agent.workflow.problems import Problems, near_misses, quoted
from agent.workflow.reader import read_yaml
from agent.workflow.sections import Member
from agent.workflow.shapes import conform, fields, is_written_out, items, pairs, text_of
from agent.workflow.steps import build_steps, check_id, parse_uses
from agent.workflow.template import Place, Template, parse_condition
from agent.workflow.triggers import build_events

_RUNNER_GROUP = re.compile(r"(?:(?:org|organization|ent|enterprise)/)?[^/]+")

_Needs = dict[str, Place]  # the keys of the jobs that one job needs, and where it says so


def parse_workflow(source: str, file: str) -> Workflow:
    """Raises WorkflowError. `file` is only a name for messages."""
    problems = Problems()
    root = fields(conform(read_yaml(source, file, problems), schema.WORKFLOW, problems))
    problems.raise_any()  # from here on, every value has its shape
    needs = _resolve_needs(root["jobs"], problems)
    workflow = Workflow(
        file=file,
        name=text_of(root.get("name")) or None,
        run_name=root.get("run-name"),
        events=build_events(root["on"], problems),
        env=root.get("env"),
        defaults=_defaults(root.get("defaults")),
        concurrency=root.get("concurrency"),
        jobs={
            text_of(key): _job(key, fields(body), tuple(needs[text_of(key)]), problems)
            for key, body in pairs(root["jobs"])
        },
        warnings=workflow_warnings(root),
    )
    problems.raise_any()
    return workflow


def _job(
    key: Template, job: Mapping[str, Template], needs: tuple[str, ...], problems: Problems
) -> Job | Call:
    check_id(key, problems)
    _check_matrix(fields(job.get("strategy")).get("matrix"), problems)
    common = (
        key.place,
        text_of(key),
        job.get("name"),
        needs,
        job.get("if") or parse_condition("", key.place),
        job.get("strategy"),
        job.get("concurrency"),
    )
    if "uses" in job:
        return Call(
            *common,
            uses=_callee(job["uses"], problems),
            uses_place=job["uses"].place,
            inputs=fields(job.get("with")),
            secrets=fields(job.get("secrets")),
            inherits_secrets=text_of(job.get("secrets")) == "inherit",
        )
    _check_runner_group(fields(job["runs-on"]).get("group"), problems)
    for container in (job.get("container"), *fields(job.get("services")).values()):
        if container and is_written_out(container) and "image" not in fields(container):
            problems.add(container.place, "The key 'image' is missing from this container.")
    return Job(
        *common,
        runs_on=job["runs-on"],
        container=job.get("container"),
        services=job.get("services"),
        env=job.get("env"),
        defaults=_defaults(job.get("defaults")),
        outputs=fields(job.get("outputs")),
        timeout_minutes=job.get("timeout-minutes"),
        continue_on_error=job.get("continue-on-error"),
        steps=build_steps(job.get("steps"), problems),
        unsupported=tuple(unsupported_in_job(job)),
    )


def _callee(written: Template, problems: Problems) -> LocalAction | RemoteAction:
    uses = parse_uses(written, problems)
    if isinstance(uses, LocalAction):
        uses = LocalAction("." + uses.path[1:])  # to a call, "$/" and "./" are the same place
    if isinstance(uses, LocalAction | RemoteAction) and uses.path.endswith((".yml", ".yaml")):
        return uses
    if uses:
        problem = f"{quoted(str(uses))} is not a workflow file. An action goes under 'steps'."
        problems.add(written.place, problem)
    return LocalAction("")  # never seen, as there is a problem


def _defaults(defaults: Template | None) -> Defaults:
    run = fields(defaults).get("run")
    if run and not is_written_out(run):
        return Defaults(Member(run, "shell"), Member(run, "working-directory"))
    return Defaults(fields(run).get("shell"), fields(run).get("working-directory"))


def _check_matrix(matrix: Template | None, problems: Problems) -> None:
    for name, values in fields(matrix).items():
        if name not in ("include", "exclude") and not items(values):
            problems.add(values.place, f"The matrix has no values for {quoted(name)}.")


def _check_runner_group(group: Template | None, problems: Problems) -> None:
    if group and (name := text_of(group)) and not _RUNNER_GROUP.fullmatch(name):
        problem = f"The group {quoted(name)} is not NAME, organization/NAME or enterprise/NAME."
        problems.add(group.place, problem)


def _resolve_needs(jobs: Template, problems: Problems) -> dict[str, _Needs]:
    bodies = fields(jobs)
    keys = {key.lower(): key for key in bodies}
    graph: dict[str, _Needs] = {key: {} for key in bodies}
    edges = [
        (key, text_of(need), need.place)
        for key, body in bodies.items()
        for need in items(fields(body).get("needs"))
    ]
    hints = near_misses((name for _, name, _ in edges if name.lower() not in keys), bodies)
    for key, name, place in edges:
        if needed := keys.get(name.lower()):
            graph[key][needed] = place
        else:
            problem = f"The job {quoted(key)} needs {quoted(name)}, which is not a job here."
            problems.add(place, problem + hints.get(name, ""))
    if not graph:
        problems.add(jobs.place, "The workflow has no jobs. Add one.")
    else:
        _check_cycles(graph, jobs.place, problems)
    return graph


def _check_cycles(graph: Mapping[str, _Needs], place: Place, problems: Problems) -> None:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle: list[str] = error.args[1][::-1]
        path = quoted(" -> ".join(cycle))
        if all(graph.values()):
            problems.add(place, f"No job can start, as each needs another. Break the cycle {path}.")
            return
        for key, needed in pairwise(cycle):
            problem = f"The job {quoted(key)} needs {quoted(needed)}. Break the cycle {path}."
            problems.add(graph[key][needed], problem)
