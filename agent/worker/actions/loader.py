"""Finds what a `uses:` step runs."""

import asyncio
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from agent.protocol.errors import AgentError, JobError
from agent.protocol.states import Cause
from agent.worker.actions.docker import DockerActions
from agent.worker.actions.javascript import JavaScriptActions
from agent.worker.actions.sources import Packages, Source, Workspace, find_override
from agent.worker.builtin import find_builtin
from agent.worker.containers import JobContainers
from agent.worker.invocation import Handler
from agent.worker.once import Once, together
from agent.worker.site import Site
from agent.workflow.action import parse_action
from agent.workflow.model import (
    Action,
    Composite,
    Docker,
    DockerImage,
    JavaScript,
    LocalAction,
    RemoteAction,
    Step,
    Uses,
    UsesStep,
)

MAX_FETCHED_AHEAD = 200  # any more are fetched when their step is reached
_AT_ONCE = 6


class Actions:
    def __init__(self, site: Site, containers: JobContainers) -> None:
        self._site = site
        self._containers = containers
        self._packages = Packages(site, containers)
        self._docker = DockerActions(site, containers)
        self._javascript = JavaScriptActions(site, containers)
        self._fetched: Once[Handler] = Once()
        self._prepared: dict[Uses, Handler | None] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def prepare(self, steps: Sequence[Step]) -> None:
        """Do the downloads that the steps will need, before the job takes its devices."""
        used = [uses for uses in _used_by(steps) if not self._builtin(uses)]
        if used:
            self._javascript.mount_nodes()
        await together(*map(self._prepare, used))

    def prepared(self, uses: Uses) -> Handler | None:
        """The action, if `prepare` has fetched it."""
        return self._prepared.get(uses)

    async def load(self, uses: Uses) -> Handler:
        if builtin := self._builtin(uses):
            return builtin
        handler = await (self._local(uses) if isinstance(uses, LocalAction) else self._fetch(uses))
        if isinstance(uses, RemoteAction):
            await (await self._packages.get(uses)).install()
        if handler.pre and not self.prepared(uses):
            self._site.log.warning(
                f"The `pre` stage of {uses} is not run, since it comes from the workspace or "
                "through an action that does."
            )
        return handler

    async def _prepare(self, uses: Uses) -> None:
        if isinstance(uses, LocalAction) or self._builtin(uses):
            return
        if uses in self._prepared or len(self._prepared) >= MAX_FETCHED_AHEAD:
            return
        self._prepared[uses] = None
        with suppress(AgentError):  # its step may be skipped; if not, it fails with this error
            async with self._slots:
                self._prepared[uses] = handler = await self._fetch(uses)
            if isinstance(handler.main, Composite):
                await together(*map(self._prepare, _used_by(handler.main.steps)))

    def _builtin(self, uses: Uses) -> Handler | None:
        overrides = self._site.settings.actions.overrides
        if isinstance(uses, RemoteAction) and not find_override(uses, overrides):
            return find_builtin(uses)
        return None

    async def _fetch(self, uses: RemoteAction | DockerImage) -> Handler:
        async def fetch() -> Handler:
            if isinstance(uses, DockerImage):
                return self._docker.bare(await self._containers.image(uses.image))
            if handler := await self._read(uses, await self._packages.get(uses)):
                return handler
            raise JobError(f"{uses} {_NO_MANIFEST}. Check its path and its ref.", Cause.WORKFLOW)

        return await self._fetched.get(uses, fetch)

    async def _local(self, uses: LocalAction) -> Handler:
        """Read anew each time, since a step may have written it."""
        if uses.path.startswith("$/"):
            raise JobError(
                f"{uses}: paths that start with '$/' are not supported. Check the repository out "
                f"and write .{uses.path[1:]}, or name it as OWNER/REPOSITORY/PATH@REF.",
                Cause.WORKFLOW,
            )
        if handler := await self._read(uses, Workspace(self._site, self._containers)):
            return handler
        raise JobError(
            f"{uses} {_NO_MANIFEST}. A local action is read from the workspace: check its path, "
            "and that actions/checkout runs before it.",
            Cause.WORKFLOW,
        )

    async def _read(self, uses: LocalAction | RemoteAction, source: Source) -> Handler | None:
        folder = posixpath.normpath(uses.path)
        for name in ("action.yml", "action.yaml"):
            if (text := await source.read(posixpath.normpath(f"{folder}/{name}"))) is not None:
                action = parse_action(text.decode(errors="replace"), f"{uses}/{name}")
                return await self._handler(uses, action, source, folder)
        if image := await self._docker.build(uses, source, f"{folder}/Dockerfile"):
            return self._docker.bare(image)
        return None

    async def _handler(self, uses: Uses, action: Action, source: Source, folder: str) -> Handler:
        path = posixpath.normpath(f"{source.root}/{folder}")
        match action.runs:
            case Composite():
                handler = Handler(main=action.runs)
            case JavaScript():
                handler = await self._javascript.handler(action.runs, source, path)
            case Docker():
                handler = await self._docker.handler(uses, action.runs, source, folder)
        return replace(handler, action=action, path=path)


_NO_MANIFEST = "has no action.yml, action.yaml or Dockerfile"


def _used_by(steps: Iterable[Step]) -> list[Uses]:
    return [step.uses for step in steps if isinstance(step, UsesStep)]
