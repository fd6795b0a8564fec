"""Docker actions: their images, and a container for each stage."""

import asyncio
import hashlib
import posixpath
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from agent.containers import build
from agent.containers.engine import EngineError, uninterrupted
from agent.containers.launcher import Process
from agent.containers.options import ContainerOptions
from agent.containers.program import command_line, split_arguments
from agent.containers.sandbox import Consumer
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.actions.dockerfile import confine
from agent.worker.actions.inputs import action_variables
from agent.worker.actions.sources import Source
from agent.worker.containers import JobContainers
from agent.worker.folder import HOME
from agent.worker.invocation import Handler, Hook, Invocation
from agent.worker.once import Once
from agent.worker.process import ExitError, step_files, step_output
from agent.worker.pulls import Image
from agent.worker.site import Site
from agent.worker.tail import Tail
from agent.workflow.expressions import Scope
from agent.workflow.model import Docker, DockerImage, Uses


class DockerActions:
    def __init__(self, site: Site, containers: JobContainers) -> None:
        self._site = site
        self._containers = containers
        self._built: Once[Image] = Once()

    def bare(self, image: Image) -> Handler:
        """For an image that comes with no action.yml."""
        return Handler(main=partial(self._run, image, None, None))

    async def handler(self, uses: Uses, runs: Docker, source: Source, folder: str) -> Handler:
        if isinstance(runs.image, DockerImage):
            image = await self._containers.image(runs.image.image)
        elif built := await self.build(uses, source, f"{folder}/{runs.image}"):
            image = built
        else:
            raise JobError(
                f"{uses} has no file {runs.image}. To name an image, write docker://IMAGE.",
                Cause.WORKFLOW,
            )
        run = partial(self._run, image, runs)
        pre, post = runs.pre_entrypoint, runs.post_entrypoint
        return Handler(
            main=partial(run, runs.entrypoint),
            pre=Hook(runs.pre_if, partial(run, pre)) if pre else None,
            post=Hook(runs.post_if, partial(run, post)) if post else None,
        )

    async def build(self, uses: Uses | str, source: Source, dockerfile: str) -> Image | None:
        """The image is this job's alone, and goes with it. None if there is no such file."""
        containers = self._containers
        if (text := await source.read(dockerfile := posixpath.normpath(dockerfile))) is None:
            return None
        folder, name = posixpath.split(dockerfile)
        recipe = await confine(_text(text), f"{uses}/{name}", containers.labels, containers.image)
        ignore = _text(await source.read(posixpath.join(folder, ".dockerignore")) or b"")
        archive, prefix = await source.archive(folder or ".")
        with TemporaryFile(dir=self._site.folder.path) as context:
            packing = asyncio.to_thread(_pack, archive, prefix, recipe, ignore, context)
            digest = await uninterrupted(packing)
            return await self._built.get(digest, lambda: self._build(uses, context))

    async def _build(self, uses: Uses | str, context: IO[bytes]) -> Image:
        site, resources = self._site, self._site.assignment.resources
        site.log.note(f"Building the image of {uses}")
        output = Tail(site.log.masker)
        try:
            built = await build.build(
                site.engine,
                context,
                output.take,
                network=self._containers.network,
                cpus=resources.cpus,
                memory_bytes=resources.memory_bytes,
            )
        except EngineError as error:
            site.log.note(f"The build of {uses} ended with:\n{output}")
            raise JobError(f"Cannot build the image of {uses}: {error}") from None
        details = await site.engine.call(site.engine.api.inspect_image, built)
        return Image(f"the image of {uses}", details)

    async def _run(
        self, image: Image, runs: Docker | None, entrypoint: str | None, step: Invocation
    ) -> None:
        scope = Scope({"inputs": dict(step.inputs)})
        if runs and runs.args:
            args = runs.args.texts(scope)
        else:
            args = split_arguments(step.inputs.get("args", ""))
        argv = command_line(image.config, entrypoint or step.inputs.get("entrypoint") or None, args)
        env = runs.env.strings(scope) if runs and runs.env else {}
        env |= {**_inherited(step), **action_variables(step), "HOME": HOME}
        with step_files(step) as files:
            process = Process(argv, self._site.workspace, env | files)
            if status := await self.run(image, process, step_output(step)):
                raise ExitError(status)

    async def run(self, image: Image, process: Process, output: Consumer) -> int:
        """In a container of its own, which has the job's lease and folders."""
        containers = self._containers
        spec = containers.spec(image, ContainerOptions(), containers.lease.passthrough)
        binds = [containers.github_paths(), *self._site.folder.binds(None)]
        return await containers.run_program(image, replace(spec, binds=binds), process, output)


def _inherited(step: Invocation) -> dict[str, str]:
    """The step's variables, less those that describe the job's own container."""
    written = step.scope.contexts["env"]
    assert isinstance(written, Mapping)
    foreign = {"PATH", *step.containers.env}
    env = {name: text for name, text in step.env.items() if name not in foreign}
    return env | {name: str(written[name]) for name in foreign if name in written}


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig", "replace")


def _pack(archive: Path, folder: str, dockerfile: str, ignore: str, context: IO[bytes]) -> str:
    """Returns the context's digest."""
    try:
        with tarfile.open(archive, "r:") as source:
            build.write_context(source, folder, dockerfile, ignore, context)
    except (tarfile.TarError, KeyError) as error:
        raise JobError(f"The image's `tar` made a damaged archive of the action: {error}") from None
    context.seek(0)
    digest = hashlib.sha256()
    while chunk := context.read(1 << 20):
        digest.update(chunk)
    context.seek(0)
    return digest.hexdigest()
