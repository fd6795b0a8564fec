"""Running a step's process: its output goes to the log, and its requests become `Effects`."""

import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from agent.containers.launcher import Process
from agent.containers.sandbox import Consumer
from agent.protocol.errors import JobError
from agent.protocol.frames import Kind
from agent.protocol.messages import Annotation
from agent.worker.commands import Command, CommandScanner, parse_assignments
from agent.worker.invocation import Invocation
from agent.worker.spool import Spool

MAX_FILE_BYTES = 4 << 20
MAX_SUMMARY_BYTES = 1 << 20
MAX_ANNOTATIONS = 50
MAX_ANNOTATION_CHARACTERS = 4096
_LEVELS = {"notice": Kind.NOTE, "warning": Kind.WARNING, "error": Kind.ERROR}


class ExitError(JobError):
    def __init__(self, status: int) -> None:
        super().__init__(f"exit status {status}")
        self.status = status


async def execute(
    step: Invocation,
    argv: Sequence[str],
    *,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run `argv` in the job's container as the step's process."""
    with step_files(step) as files:
        process = Process(argv, cwd or step.site.workspace, {**step.env, **(env or {}), **files})
        if status := await step.containers.sandbox.run(process, step_output(step)):
            raise ExitError(status)


def step_output(step: Invocation) -> Consumer:
    if step.site.assignment.is_command:
        return plain_output(step.site.log)
    return partial(_scan, step)


def plain_output(log: Spool) -> Consumer:
    """For a process whose output holds no workflow commands."""

    async def consume(chunks: AsyncIterator[bytes]) -> None:
        masked = log.masker.stream()
        try:
            async for chunk in chunks:
                log.output(masked.feed(chunk))
        finally:
            log.output(masked.flush())

    return consume


async def _scan(step: Invocation, chunks: AsyncIterator[bytes]) -> None:
    scanner = CommandScanner()

    async def without_commands() -> AsyncIterator[bytes]:
        async for chunk in chunks:
            for piece in scanner.feed(chunk):
                yield _obeyed(step, piece)
        for piece in scanner.flush():
            yield _obeyed(step, piece)
        if scanner.failed:
            step.effects.refusal = JobError("it printed a workflow command that is not valid")

    await plain_output(step.site.log)(without_commands())


def _obeyed(step: Invocation, piece: bytes | Command) -> bytes:
    if isinstance(piece, bytes):
        return piece
    try:
        _obey(step, piece)
    except JobError as error:
        step.effects.refusal = error
    return b""


def _obey(step: Invocation, command: Command) -> None:
    log, effects = step.site.log, step.effects
    name, message = command.properties.get("name", ""), command.message
    match command.name:
        case "add-mask":
            log.masker.add(message)
        case "group":
            log.say(Kind.GROUP, message)
        case "debug" if step.site.assignment.debug:
            log.note(f"debug: {message}")
        case "notice" | "warning" | "error":
            _annotate(step, command)
        case "set-output":
            effects.outputs[name] = message
        case "save-state":
            step.state[name] = message
        case "set-env" | "add-path" if step.env.get("ACTIONS_ALLOW_UNSECURE_COMMANDS") != "true":
            raise JobError(
                f"`::{command.name}` is disabled. Write to $GITHUB_ENV or $GITHUB_PATH instead."
            )
        case "set-env":
            effects.env[name] = message
        case "add-path":
            effects.path.append(message)


def _annotate(step: Invocation, command: Command) -> None:
    log, properties = step.site.log, command.properties
    fields = {"level": command.name, "message": command.message} | {
        key: properties[key] for key in ("title", "file", "line") if key in properties
    }
    place = ":".join(fields[key] for key in ("file", "line") if key in fields)
    parts = (place, fields.get("title"), command.message)
    log.say(_LEVELS[command.name], ": ".join(filter(None, parts)))
    if len(step.effects.annotations) < MAX_ANNOTATIONS:
        masked = {key: log.masked(text)[:MAX_ANNOTATION_CHARACTERS] for key, text in fields.items()}
        step.effects.annotations.append(Annotation.model_validate(masked | {"level": command.name}))


@contextmanager
def step_files(step: Invocation) -> Iterator[dict[str, str]]:
    """Makes the GITHUB_ENV family, and takes in what the step wrote there however it ends."""
    folder, effects, prefix = step.site.folder, step.effects, secrets.token_hex(8)
    paths = {
        f"GITHUB_{name}": folder.create_step_file(f"{prefix}.{name.lower()}")
        for name in ("ENV", "PATH", "OUTPUT", "STATE", "STEP_SUMMARY")
    }

    def read(variable: str, limit: int = MAX_FILE_BYTES) -> str:
        return (folder.read(paths[variable], limit) or b"").decode("utf-8-sig", "replace")

    try:
        yield paths
    finally:
        effects.env |= parse_assignments(read("GITHUB_ENV"), "GITHUB_ENV")
        effects.path += filter(None, read("GITHUB_PATH").splitlines())
        effects.outputs |= parse_assignments(read("GITHUB_OUTPUT"), "GITHUB_OUTPUT")
        step.state.update(parse_assignments(read("GITHUB_STATE"), "GITHUB_STATE"))
        try:
            effects.summary += read("GITHUB_STEP_SUMMARY", MAX_SUMMARY_BYTES)
        except JobError as error:
            step.site.log.warning(f"The step's summary is left out. {error}")
    if effects.refusal:
        raise effects.refusal
