"""The step loop: conditions, timeouts, composite actions, and the pre and post stages."""

import posixpath
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from agent.containers.cgroup import MemoryGauge
from agent.protocol.errors import AgentError, JobError
from agent.protocol.frames import Kind, StepMark
from agent.protocol.states import Cause
from agent.worker.actions.inputs import input_warnings
from agent.worker.actions.loader import Actions
from agent.worker.containers import JobContainers
from agent.worker.deadlines import Deadlines, Interruption
from agent.worker.debug.halts import Halts, Scene, Script
from agent.worker.invocation import Effects, Handler, Hook, Invocation, Stage
from agent.worker.ledger import Block, Ledger
from agent.worker.process import execute, step_files
from agent.worker.shells import default_shell, named_shell
from agent.worker.site import Site
from agent.workflow.expressions import Scope, Value
from agent.workflow.model import Composite, Defaults, RemoteAction, RunStep, Step, UsesStep
from agent.workflow.template import Template

MAX_ACTION_DEPTH = 10


class StepFailure(JobError):
    """A failure that is already in the log, and that names its step."""

    def __init__(self, title: str, error: AgentError) -> None:
        cause = error.cause if isinstance(error, JobError) else Cause.WORKFLOW
        super().__init__(f"step '{title}' failed: {error}", cause)
        self.error = error


@dataclass(frozen=True)
class Turn:
    """One run of a step, with its `env` worked out."""

    step: Step
    block: Block
    env: Mapping[str, str]
    scope: Scope
    tolerant: bool
    effects: Effects
    script: Script | None = None


Body = Callable[[Turn], Awaitable[None]]


class StepRunner:
    def __init__(
        self,
        site: Site,
        containers: JobContainers,
        actions: Actions,
        ledger: Ledger,
        deadlines: Deadlines,
        halts: Halts,
        memory: MemoryGauge,
        defaults: Defaults,
    ) -> None:
        self._site = site
        self._containers = containers
        self._actions = actions
        self._ledger = ledger
        self._deadlines = deadlines
        self._halts = halts
        self._memory = memory
        self._defaults = defaults
        self._states: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        self._posts: dict[tuple[str, ...], tuple[UsesStep, Block, Handler, Hook]] = {}

    async def run(self, steps: Sequence[Step]) -> None:
        """Failures are not raised: the first one is left in the ledger's top block."""
        await self._pre_stages(steps, self._ledger.top)
        await self._main_stages(steps, self._ledger.top)
        while self._posts:
            await self._hook("Post ", *self._posts.popitem()[1])

    async def _pre_stages(self, steps: Sequence[Step], block: Block) -> None:
        """Only actions that were fetched ahead have one, as a local action is not there yet."""
        for step in steps:
            if not isinstance(step, UsesStep) or not (handler := self._actions.prepared(step.uses)):
                continue
            if handler.pre:
                await self._hook("Pre ", step, block, handler, handler.pre)
            elif isinstance(handler.main, Composite) and len(block.path) < MAX_ACTION_DEPTH:
                try:
                    inner = self._block_of(self._turn(step, block), handler)
                except AgentError:
                    continue  # it may need an earlier step's output; its main stage will tell
                await self._pre_stages(handler.main.steps, inner)

    async def _main_stages(self, steps: Sequence[Step], block: Block) -> None:
        is_marked = self._site.assignment.origin and block is self._ledger.top
        for position, step in enumerate(steps):
            if is_marked:
                self._site.log.mark(StepMark(position))
            body = self._script if isinstance(step, RunStep) else self._action
            result = await self._perform("", step, block, step.condition, block, body)
            if is_marked:
                self._site.log.mark(StepMark(position, str(result["conclusion"])))
            if not step.id.startswith("__"):
                block.steps[step.id] = result

    async def _hook(
        self, prefix: str, step: UsesStep, block: Block, handler: Handler, hook: Hook
    ) -> None:
        body = partial(self._stage, handler, hook.run)
        await self._perform(prefix, step, block, hook.condition, self._ledger.top, body)

    async def _perform(
        self, prefix: str, step: Step, block: Block, condition: Template, judge: Block, body: Body
    ) -> dict[str, Value]:
        """Run a step if `condition` holds for `judge`, which also bears its failure."""
        title, turn = prefix + _default_title(step), None
        try:
            turn = self._turn(step, block)
            scope = Scope(turn.scope.contexts, self._ledger.scope(judge).functions)
            if self._deadlines.forced or not condition.flag(scope):
                return {"outcome": "skipped", "conclusion": "skipped", "outputs": {}}
            title = prefix + step.name.text(scope) if step.name else title
            if isinstance(step, RunStep):
                turn = replace(turn, script=(script := self._write_script(step, turn)))
                title = title if step.name else _title_of(self._site.log.masked(script.text))
            await self._try(turn, title, body)
            outcome = conclusion = "success"
        except Interruption as interruption:
            judge.failure = judge.failure or interruption
            outcome = conclusion = "cancelled"
        except AgentError as error:
            failure = self._logged(title, error)
            outcome, conclusion = "failure", "success" if turn and turn.tolerant else "failure"
            if conclusion == "failure":
                judge.failure = judge.failure or failure
        outputs: dict[str, Value] = {}
        if turn:
            self._ledger.apply(turn.effects)
            outputs |= turn.effects.outputs
        return {"outcome": outcome, "conclusion": conclusion, "outputs": outputs}

    async def _try(self, turn: Turn, title: str, body: Body) -> None:
        """Run a step, and again for as long as a person asks to retry it."""
        await self._halts.before(self._scene(turn, title))
        limit = turn.step.timeout_minutes
        while True:
            self._site.log.say(Kind.STEP, "  " * len(turn.block.path) + title)
            kills = self._memory.oom_kills()
            try:
                async with self._deadlines.limit(limit.number(turn.scope) if limit else None, "it"):
                    return await body(turn)
            except (Interruption, StepFailure):
                raise  # a step within this one has had its halt
            except AgentError as error:
                starved = self._memory.oom_kills() > kills
                failure = self._logged(title, _starved(error) if starved else error)
            excused = turn.tolerant or turn.block.tolerant
            if excused or not await self._halts.after_failure(self._scene(turn, title)):
                raise failure
            turn.effects.clear()

    def _logged(self, title: str, error: AgentError) -> StepFailure:
        if not isinstance(error, StepFailure):
            error = StepFailure(title, error)
            self._site.log.error(str(error))
        return error

    def _scene(self, turn: Turn, title: str) -> Scene:
        step = self._invocation(turn, {})

        @contextmanager
        def files() -> Iterator[Mapping[str, str]]:
            """What a person writes to GITHUB_ENV and GITHUB_PATH reaches the steps that follow."""
            effects = Effects()
            try:
                with step_files(replace(step, effects=effects)) as paths:
                    yield paths
            except Interruption:
                raise
            except JobError as error:
                self._site.log.warning(str(error))
            self._ledger.apply(effects)

        cwd = turn.script.cwd if turn.script else self._site.workspace
        return Scene(title, step.env, cwd, turn.script, files)

    def _turn(self, step: Step, block: Block) -> Turn:
        scope = self._ledger.scope(block, github=_about(step))
        env = step.env.strings(scope) if step.env else {}
        if env:
            scope = self._ledger.scope(block, env, _about(step))
        tolerant = bool(step.continue_on_error and step.continue_on_error.flag(scope))
        return Turn(step, block, env, scope, tolerant, Effects())

    def _write_script(self, step: RunStep, turn: Turn) -> Script:
        defaults = Defaults() if turn.block.path else self._defaults
        named = _text(step.shell or defaults.shell, turn.scope)
        shell = named_shell(named) if named else default_shell(self._containers.prefers_bash)
        folder = _text(step.working_directory or defaults.working_directory, turn.scope)
        text, name = step.run.text(turn.scope), secrets.token_hex(6) + shell.suffix
        path = self._site.folder.create_step_file(name, shell.script(text).encode())
        cwd = posixpath.normpath(posixpath.join(self._site.workspace, folder))
        return Script(text, path, shell.argv(path), cwd)

    async def _script(self, turn: Turn) -> None:
        assert turn.script
        async with self._deadlines.interruptible():
            await execute(self._invocation(turn, {}), turn.script.argv, cwd=turn.script.cwd)

    async def _action(self, turn: Turn) -> None:
        assert isinstance(turn.step, UsesStep)
        async with self._deadlines.interruptible():
            handler = await self._actions.load(turn.step.uses)
        if handler.action and turn.step.inputs:
            for warning in input_warnings(handler.action, turn.step.inputs.strings(turn.scope)):
                self._site.log.warning(warning)
        if isinstance(handler.main, Composite):
            await self._composite(turn, handler, handler.main)
        else:
            await self._stage(handler, handler.main, turn)

    async def _stage(self, handler: Handler, stage: Stage, turn: Turn) -> None:
        assert isinstance(turn.step, UsesStep)
        if handler.post and stage is not handler.post.run:
            key = (*turn.block.path, turn.step.id)
            self._posts.setdefault(key, (turn.step, turn.block, handler, handler.post))
        async with self._deadlines.interruptible():
            await stage(self._invocation(turn, _inputs(turn, handler)))

    async def _composite(self, turn: Turn, handler: Handler, composite: Composite) -> None:
        if len(turn.block.path) >= MAX_ACTION_DEPTH:
            raise JobError(
                f"Actions are nested more than {MAX_ACTION_DEPTH} deep. Does one use itself?",
                Cause.WORKFLOW,
            )
        inner = self._block_of(turn, handler)
        await self._main_stages(composite.steps, inner)
        scope = self._ledger.scope(inner)
        for name, value in (handler.action.outputs if handler.action else {}).items():
            turn.effects.outputs[name] = value.text(scope)
        if inner.failure:
            raise inner.failure

    def _block_of(self, turn: Turn, handler: Handler) -> Block:
        return Block(
            path=(*turn.block.path, turn.step.id),
            inputs=dict[str, Value](_inputs(turn, handler)),
            env={**turn.block.env, **turn.env},
            github=_about(turn.step) | {"action_path": handler.path},
            tolerant=turn.block.tolerant or turn.tolerant,
        )

    def _invocation(self, turn: Turn, inputs: Mapping[str, str]) -> Invocation:
        own = self._containers.env
        path = own.get("PATH") or self._containers.sandbox.env.get("PATH", "")
        env = self._ledger.environment(turn.block, turn.env, _about(turn.step), path)
        return Invocation(
            site=self._site,
            containers=self._containers,
            halts=self._halts,
            scope=turn.scope,
            env=own | self._containers.permitted(env),
            inputs=inputs,
            state=self._states[(*turn.block.path, turn.step.id)],
            effects=turn.effects,
        )


def _starved(error: AgentError) -> JobError:
    problem = f"{error}, after the kernel killed a process for lack of memory"
    return JobError(problem, Cause.OUT_OF_MEMORY)


def _text(template: Template | None, scope: Scope) -> str:
    return template.text(scope) if template else ""


def _default_title(step: Step) -> str:
    return _title_of(step.run.source if isinstance(step, RunStep) else str(step.uses))


def _title_of(what: str) -> str:
    return "Run " + what.strip().partition("\n")[0][:100]


def _about(step: Step) -> dict[str, Value]:
    """The part of the `github` context that is about the current step."""
    about: dict[str, Value] = {"action": step.id}
    if isinstance(step, UsesStep) and isinstance(step.uses, RemoteAction):
        about |= {"action_repository": step.uses.repository, "action_ref": step.uses.ref}
    return about


def _inputs(turn: Turn, handler: Handler) -> dict[str, str]:
    assert isinstance(turn.step, UsesStep)
    given = turn.step.inputs.strings(turn.scope) if turn.step.inputs else {}
    inputs = {name.lower(): value for name, value in given.items()}
    for name, declared in (handler.action.inputs if handler.action else {}).items():
        if name.lower() not in inputs:
            inputs[name.lower()] = _text(declared.default, turn.scope)
    return inputs
