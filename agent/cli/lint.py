"""`agent lint`: checks workflow and action files, with no daemon."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import click

from agent.cli import text
from agent.cli.options import config_option, json_option
from agent.protocol.errors import UsageError
from agent.workflow.action import parse_action
from agent.workflow.lint import MAX_CALL_DEPTH, check_call
from agent.workflow.model import Call, LocalAction, Problem, Workflow
from agent.workflow.parse import parse_workflow
from agent.workflow.problems import WorkflowError, quoted
from agent.workflow.reader import MAX_BYTES, decode
from agent.workflow.template import Place


class Finding(NamedTuple):
    problem: Problem
    severity: Literal["error", "warning"]


@click.command()
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@json_option
@config_option
def lint(files: tuple[Path, ...], as_json: bool) -> None:
    """Check workflows and actions without running them.

    A file named action.yml is checked as an action. A local workflow that a file calls is checked
    too, with the inputs and secrets passed to it. An error is what GitHub would reject, and the
    exit status is 2. A warning is valid on GitHub but works differently here, or not at all.

    \b
    Example:
      agent lint .github/workflows/*.yml .github/actions/*/action.yml
    """
    linter = _Linter()
    for file in files:
        linter.check(file)
    findings = sorted(linter.findings)
    errors = sum(severity == "error" for _, severity in findings)
    if as_json:
        rows = [
            {**place._asdict(), "severity": severity, "message": message}
            for (place, message), severity in findings
        ]
        text.print_json(rows)
    else:
        for (place, message), severity in findings:
            click.echo(text.printable(f"{place}: {severity}: {message}"))
        counts = {"file": len(files), "error": errors, "warning": len(findings) - errors}
        click.echo(", ".join(f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items()))
    if errors:
        raise SystemExit(UsageError.exit_status)


class _Linter:
    def __init__(self) -> None:
        self.findings: set[Finding] = set()
        self._workflows: dict[Path, Workflow | None] = {}  # None for one that has errors
        self._calling: list[Path] = []

    def check(self, file: Path) -> Workflow | None:
        """Checks a file once, however many name it. Gives the workflow, if it is a valid one."""
        identity = _absolute(file)
        if identity in self._workflows:
            return self._workflows[identity]
        self._workflows[identity] = workflow = self._parse(file)
        if workflow:
            self._calling.append(identity)
            for job in workflow.jobs.values():
                if isinstance(job, Call) and isinstance(job.uses, LocalAction):
                    errors = self._call_errors(job, _repository_of(file) / job.uses.path)
                    self.findings.update([Finding(error, "error") for error in errors])
            self._calling.pop()
        return workflow

    def _parse(self, file: Path) -> Workflow | None:
        # In the workflows folder, a file of any name is a workflow.
        is_action = file.stem == "action" and _absolute(file).parent.name != "workflows"
        try:
            parsed = (parse_action if is_action else parse_workflow)(_read(file), str(file))
        except WorkflowError as error:
            self.findings.update(Finding(problem, "error") for problem in error.problems)
            return None
        self.findings.update(Finding(problem, "warning") for problem in parsed.warnings)
        return parsed if isinstance(parsed, Workflow) else None

    def _call_errors(self, call: Call, file: Path) -> Iterator[Problem]:
        name = quoted(str(call.uses))
        if not os.path.isfile(file):
            problem = f"There is no workflow {name}. The path starts at the repository's root."
            yield Problem(call.uses_place, problem)
        elif _absolute(file) in self._calling:
            yield Problem(call.uses_place, f"The calls go in a circle, back to {name}.")
        elif len(self._calling) >= MAX_CALL_DEPTH:
            yield Problem(call.uses_place, f"Workflows are nested over {MAX_CALL_DEPTH} deep.")
        elif callee := self.check(file):
            yield from check_call(call, callee)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return decode(stream.read(MAX_BYTES + 1), str(file))
    except OSError as error:
        problem = Problem(Place(str(file), 1, 1), f"The file cannot be read: {error.strerror}.")
        raise WorkflowError([problem]) from None


def _absolute(file: Path) -> Path:
    return Path(os.path.abspath(file))  # unlike Path.absolute, this folds ".." away


def _repository_of(file: Path) -> Path:
    """The nearest folder above `file` that has .github or .git, else the current one."""
    for folder in _absolute(file).parents:
        if (folder / ".github").is_dir() or (folder / ".git").exists():
            return folder if file.is_absolute() else Path(os.path.relpath(folder))
    return Path()
