"""What a job's steps have done so far, and the scope and environment that follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from agent.protocol.errors import JobError
from agent.protocol.messages import Annotation
from agent.worker.deadlines import Deadlines
from agent.worker.hashing import hash_files
from agent.worker.invocation import Effects
from agent.worker.process import MAX_ANNOTATIONS, MAX_SUMMARY_BYTES
from agent.worker.site import Site
from agent.worker.variables import default_variables, github_context, runner_context
from agent.workflow.expressions import Scope, Value


@dataclass
class Block:
    """Steps that share a `steps` context: the job's own, or those of one composite action."""

    path: tuple[str, ...] = ()  # the ids of the steps around it
    inputs: Value = None
    env: Mapping[str, str] = field(default_factory=dict)
    github: Mapping[str, Value] = field(default_factory=dict)  # about the action around it
    tolerant: bool = False  # a step around it has `continue-on-error`
    steps: dict[str, Value] = field(default_factory=dict)
    failure: JobError | None = None


class Ledger:
    def __init__(self, site: Site, deadlines: Deadlines) -> None:
        self.top = Block(inputs=site.assignment.contexts.get("inputs", {}))
        self.env: dict[str, str] = {}
        self.job: dict[str, Value] = {}  # the `job` context, but for its status
        self.annotations: list[Annotation] = []
        self.summary = ""
        self._site = site
        self._deadlines = deadlines
        self._path: list[str] = []
        self._github = github_context(site)
        self._runner = runner_context(site)

    def scope(
        self, block: Block, env: Mapping[str, str] = {}, github: Mapping[str, Value] = {}
    ) -> Scope:
        interrupted = self._deadlines.interruption is not None
        status = "cancelled" if interrupted else "failure" if self.top.failure else "success"
        # An action that was started after a cancel, by `if: always()`, runs to its end.
        succeeding = not block.failure and not (interrupted and block is self.top)
        contexts = {
            **self._site.assignment.contexts,
            "github": {**self._github, **block.github, **github},
            "runner": self._runner,
            "secrets": self._site.assignment.secrets,
            "env": {**self.env, **block.env, **env},
            "job": self.job | {"status": status},
            "inputs": block.inputs,
            "steps": block.steps,
        }
        functions: dict[str, Callable[..., Value]] = {
            "success": lambda: succeeding,
            "failure": lambda: block.failure is not None and not interrupted,
            "cancelled": lambda: interrupted,
            "always": lambda: True,
            "hashfiles": partial(hash_files, self._site.folder, self._site.workspace),
        }
        return Scope(contexts, functions)

    def environment(
        self, block: Block, env: Mapping[str, str], github: Mapping[str, Value], image_path: str
    ) -> dict[str, str]:
        """The variables of a step whose own `env` is given."""
        variables = {"CI": "true", **self.env, **block.env, **env}
        variables |= default_variables({**self._github, **block.github, **github}, self._runner)
        if self._path:
            variables["PATH"] = ":".join([*self._path, variables.get("PATH", image_path)])
        return variables

    def apply(self, effects: Effects) -> None:
        if effects.env.pop("NODE_OPTIONS", None) is not None:
            self._site.log.warning("NODE_OPTIONS cannot be set through GITHUB_ENV.")
        self.env |= effects.env
        self._path = list(dict.fromkeys([*reversed(effects.path), *self._path]))
        self.annotations += effects.annotations[: MAX_ANNOTATIONS - len(self.annotations)]
        if effects.summary:
            self.summary = (self.summary + self._site.log.masked(effects.summary))[
                :MAX_SUMMARY_BYTES
            ]
