"""Builds the steps of a job, or of a composite action, from their checked mappings."""

import re
from collections import Counter
from collections.abc import Iterable

from agent.workflow.model import (
    DockerImage,
    LocalAction,
    RemoteAction,
    RunStep,
    Step,
    Uses,
    UsesStep,
)
from agent.workflow.problems import Problems, quoted
from agent.workflow.shapes import fields, items, text_of
from agent.workflow.template import Template, parse_condition

MAX_ID_LENGTH = 100

_ID = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
# The parts become paths and arguments of git, so none may climb a folder or pass for an option.
_PART = r"(?!-|\.\.?[/@])[^/@]+"
_REMOTE = re.compile(rf"(?P<repository>{_PART}/{_PART})(?:/(?P<path>[^@]*))?@(?P<ref>(?!-)[^@]+)")


def build_steps(sequence: Template | None, problems: Problems) -> tuple[Step, ...]:
    """Leaves out steps that only wait for others: their job is marked as unsupported."""
    written = [(item.place, fields(item)) for item in items(sequence)]
    ids = _Ids((step["id"] for _, step in written if "id" in step), problems)
    steps: list[Step] = []
    for place, step in written:
        given = text_of(step.get("id"))
        common = (
            step.get("name"),
            step.get("if") or parse_condition("", place),
            step.get("env"),
            step.get("continue-on-error"),
            step.get("timeout-minutes"),
        )
        if "run" in step:
            script = step["run"], step.get("shell"), step.get("working-directory")
            steps.append(RunStep(place, given or ids.generate("run"), *common, *script))
        elif "uses" in step and (uses := parse_uses(step["uses"], problems)):
            step_id = given or ids.generate(_stem(uses))
            steps.append(UsesStep(place, step_id, *common, uses, step.get("with")))
    return tuple(steps)


def parse_uses(written: Template, problems: Problems) -> Uses | None:
    text = text_of(written).strip()
    if text.startswith("docker://") and (image := text.removeprefix("docker://")):
        return DockerImage(image)
    text = text.replace("\\", "/")
    if text.startswith(("./", "$/")):
        return LocalAction(text)
    remote = _REMOTE.fullmatch(text) if text.isprintable() else None
    if remote and ".." not in (path := remote["path"] or "").split("/"):
        return RemoteAction(remote["repository"], path.strip("/"), remote["ref"])
    problems.add(
        written.place,
        f"{quoted(text)} is not OWNER/REPOSITORY[/PATH]@REF, ./PATH or docker://IMAGE.",
    )
    return None


def check_id(written: Template, problems: Problems) -> None:
    """The rules for the id of a job or a step."""
    text = text_of(written)
    if not _ID.fullmatch(text):
        rule = "Use letters, digits, '-' and '_', and start with a letter or '_'"
    elif text.startswith("__"):
        rule = "Ids that start with '__' are reserved"
    elif len(text) >= MAX_ID_LENGTH:
        rule = f"Keep it under {MAX_ID_LENGTH} characters"
    else:
        return
    problems.add(written.place, f"The id {quoted(text)} is not valid. {rule}.")


def _stem(uses: Uses) -> str:
    if isinstance(uses, LocalAction):
        return "self"
    return uses.image if isinstance(uses, DockerImage) else uses.repository


class _Ids:
    """The ids of one list of steps. Generated ones are GitHub's: `__run`, `__run_2`, ..."""

    def __init__(self, given: Iterable[Template], problems: Problems) -> None:
        self._taken: set[str] = set()
        self._attempts: Counter[str] = Counter()
        for written in given:
            check_id(written, problems)
            if not self._take(text := text_of(written)):
                problems.add(written.place, f"An earlier step has the id {quoted(text)}.")

    def generate(self, stem: str) -> str:
        stem = ("__" + re.sub(r"[^A-Za-z0-9_-]", "_", stem))[:MAX_ID_LENGTH]
        while True:
            self._attempts[stem] += 1
            suffix = f"_{self._attempts[stem]}" if self._attempts[stem] > 1 else ""
            if self._take(candidate := stem[: MAX_ID_LENGTH - len(suffix)] + suffix):
                return candidate

    def _take(self, step_id: str) -> bool:
        free = step_id.lower() not in self._taken
        self._taken.add(step_id.lower())
        return free
