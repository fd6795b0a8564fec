"""JavaScript actions, and the choice of the Node that runs them in the job's container."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from agent.containers.launcher import Process
from agent.protocol.errors import JobError
from agent.worker.actions.inputs import action_variables
from agent.worker.actions.releases import RELEASES, Downloads
from agent.worker.actions.sources import Source
from agent.worker.containers import JobContainers
from agent.worker.invocation import Handler, Hook, Invocation
from agent.worker.once import Once
from agent.worker.process import execute
from agent.worker.site import Site
from agent.workflow.model import JavaScript

NODES = "/__node"
_DOWNLOADS = f"{NODES}/downloads"


def supplied_major(wanted: int, configured: Collection[str]) -> int:
    """As on GitHub, an action for a retired version runs on the next one that is kept."""
    if str(wanted) in configured:
        return wanted
    return min((major for major in RELEASES if major >= wanted), default=wanted)


class JavaScriptActions:
    def __init__(self, site: Site, containers: JobContainers) -> None:
        self._site = site
        self._containers = containers
        self._folders = site.settings.actions.node
        self._downloads = Downloads(
            site.settings.state_dir / "node", site.settings.actions.node_url
        )
        self._supplied: Once[str] = Once()
        self._working: Once[str] = Once()

    def mount_nodes(self) -> None:
        """Whole folders, as a local action's needs are not known when the container starts."""
        self._downloads.create_folder()
        self._containers.binds.append(f"{self._downloads.ready}:{_DOWNLOADS}:ro")
        for major, folder in self._folders.items():
            if folder.is_dir():
                self._containers.binds.append(f"{folder}:{NODES}/{major}:ro")

    async def handler(self, runs: JavaScript, source: Source, path: str) -> Handler:
        major = supplied_major(runs.node, self._folders)
        with suppress(JobError):  # the image may have its own
            await self._supply(major)

        async def run(script: str, step: Invocation) -> None:
            await source.install()
            node = await self._choose(runs.node, major, step)
            env = action_variables(step) | {"GITHUB_ACTION_PATH": path}
            await execute(step, [node, f"{path}/{script}"], env=env)

        return Handler(
            main=partial(run, runs.main),
            pre=Hook(runs.pre_if, partial(run, runs.pre)) if runs.pre else None,
            post=Hook(runs.post_if, partial(run, runs.post)) if runs.post else None,
        )

    async def _supply(self, major: int) -> str:
        """Where the job finds the host's Node."""

        async def supply() -> str:
            if folder := self._folders.get(str(major)):
                if not (folder / "bin/node").is_file():
                    raise JobError(f"actions.node names {folder}, which has no bin/node")
                return f"{NODES}/{major}/bin/node"
            if not (release := RELEASES.get(major)):
                raise JobError("it knows no download of that version")
            await self._downloads.get(release, self._site.log.note)
            return f"{_DOWNLOADS}/{release.version}/node"

        return await self._supplied.get(major, supply)

    async def _choose(self, wanted: int, major: int, step: Invocation) -> str:
        async def working() -> str:
            node = await self._supply(major)
            status, said = await self._containers.capture(Process([node, "--version"], "/"))
            if status:
                complaint = said.partition("\n")[0]
                raise JobError(f"its build does not run on this image's C library ({complaint})")
            return node

        try:
            return await self._working.get(major, working)
        except JobError as error:
            trouble = f"The host cannot supply Node {major}: {error}."
        # Looked for each time, since a step may install one.
        path = {"PATH": step.env["PATH"]} if "PATH" in step.env else {}
        _, said = await self._containers.capture(Process(["node", "--version"], "/", path))
        if not (version := re.fullmatch(r"v([0-9]+)\.\S+", said)):
            raise JobError(
                f"{trouble} The image has no `node` either. Install it in the image, or set "
                f"actions.node.{major} to a folder with a build that runs there."
            )
        older = f", older than the Node {wanted} that the action asks for"
        self._site.log.note_once(
            f"{trouble} Using the image's {said}{older if int(version[1]) < wanted else ''}."
        )
        return "node"
