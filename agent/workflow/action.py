"""Turns the text of an action.yml into an `Action`, or says all that is wrong with it."""

import re
from collections.abc import Mapping

from agent.workflow import schema
from agent.workflow.lint import step_warnings
from agent.workflow.model import (
    Action,
    ActionInput,
    Composite,
    Docker,
    DockerImage,
    JavaScript,
    Problem,
)
from agent.workflow.problems import Problems, WorkflowError, quoted
from agent.workflow.reader import read_yaml
from agent.workflow.shapes import conform, fields, pairs, text_of
from agent.workflow.steps import build_steps
from agent.workflow.template import Template, parse_condition
from agent.workflow.triggers import is_required


def parse_action(source: str, file: str) -> Action:
    """Raises WorkflowError. `file` is only a name for messages."""
    problems = Problems()
    root = fields(conform(read_yaml(source, file, problems), schema.ACTION, problems))
    problems.raise_any()  # from here on, every value has its shape
    runs = fields(root["runs"])
    action = Action(
        file=file,
        name=text_of(root.get("name")) or None,
        inputs={text_of(key): _input(key, value) for key, value in pairs(root.get("inputs"))},
        outputs={
            name: value
            for name, output in fields(root.get("outputs")).items()
            if (value := fields(output).get("value"))
        },
        runs=_runs(runs, problems),
        warnings=tuple(step_warnings(runs.get("steps"))),
    )
    problems.raise_any()
    return action


def _input(key: Template, declaration: Template) -> ActionInput:
    declared = fields(declaration)
    return ActionInput(
        place=key.place,
        name=text_of(key),
        default=declared.get("default"),
        required=is_required(declaration),
        deprecation=text_of(declared.get("deprecationMessage")) or None,
    )


def _runs(runs: Mapping[str, Template], problems: Problems) -> Composite | JavaScript | Docker:
    def text(key: str) -> str | None:
        return text_of(runs.get(key)) or None

    using, place = text_of(runs["using"]).lower(), runs["using"].place
    always = parse_condition("always()", place)
    pre_if, post_if = runs.get("pre-if", always), runs.get("post-if", always)
    if using == "composite" and "steps" in runs:
        return Composite(build_steps(runs["steps"], problems))
    if (node := re.fullmatch(r"node([0-9]{2})", using)) and (main := text("main")):
        return JavaScript(int(node[1]), main, text("pre"), pre_if, text("post"), post_if)
    if using == "docker" and (image := text("image")):
        reference = image.removeprefix("docker://")
        return Docker(
            image=image if reference == image else DockerImage(reference),
            entrypoint=text("entrypoint"),
            args=runs.get("args"),
            env=runs.get("env"),
            pre_entrypoint=text("pre-entrypoint"),
            pre_if=pre_if,
            post_entrypoint=text("post-entrypoint"),
            post_if=post_if,
        )
    wanted = "composite" if "steps" in runs else "docker" if "image" in runs else "node24"
    problem = f"'using' is {quoted(using)}, but the keys beside it go with {quoted(wanted)}."
    raise WorkflowError([Problem(place, problem)])
