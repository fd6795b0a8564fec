"""The containers that the runner asks for. They join its own: one lease, network and policy."""

from pathlib import Path

from agent.containers.engine import Json
from agent.containers.launcher import Process
from agent.containers.program import command_line, split_arguments
from agent.containers.sandbox import Consumer
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.actions.docker import DockerActions
from agent.worker.actions.sources import Workspace
from agent.worker.containers import JobContainers
from agent.worker.folder import TEMP, WORK
from agent.worker.pulls import Image
from agent.worker.runner.requests import ContainerStep, PrepareJob, ScriptStep
from agent.worker.site import Site

_ALWAYS = {"GITHUB_ACTIONS": "true", "CI": "true"}  # the runner leaves these to its hooks
_IS_ALPINE = Process(["sh", "-c", "grep -qs '^ID=.*alpine' /etc/*release"], "/")


class HookedContainers(JobContainers):
    def __init__(self, site: Site, runner: JobContainers, release: Path) -> None:
        super().__init__(site)
        self.network, self.lease = runner.network, runner.lease
        self._links = {
            "workflow": f"{TEMP}/_github_workflow",
            "file_commands": f"{TEMP}/_runner_file_commands",
        }
        self.binds = [f"{release / 'externals'}:/__e:ro", self.github_paths()]
        self.has_container = False
        self._runner = runner
        self._prepared = False
        self._actions = DockerActions(site, self)

    async def create_network(self) -> None:
        """The runner's container is on it already."""

    def secret_parts(self, image: Image, process: Process) -> list[str]:
        """Only the runner knows which values are secrets, so any may be."""
        is_bare = not process.env and process.argv == command_line(image.config, None, [])
        return [] if is_bare else ["its variables or arguments, for all that the agent can tell"]

    async def prepare_job(self, request: PrepareJob) -> Json:
        if self._prepared:
            raise JobError("The job's containers have been prepared already.", Cause.WORKFLOW)
        self._prepared = True
        services, context, is_alpine = request.named_services(), {}, False
        if request.container:
            await self.prepare(request.container.as_written(), services)
            context["container"] = (await self.start(self.lease))["container"]
            is_alpine = (await self.capture(_IS_ALPINE))[0] == 0
            self.has_container = True
        else:
            await self._services.start(services)
            await self._services.publish(self._runner.sandbox.container, self._runner.own_image)
        started = self._services.context
        context["services"] = [started[name] for name in services]
        return {"state": {}, "isAlpine": is_alpine, "context": context}

    def process(self, step: ScriptStep) -> Process:
        if not self.has_container:
            raise JobError("The step cannot run, as the job's container did not start.")
        env = _ALWAYS | self.env | self.permitted(step.environment_variables)
        if step.prepend_path:
            rest = env.get("PATH") or self.sandbox.env.get("PATH")
            env["PATH"] = ":".join(filter(None, (*step.prepend_path, rest)))
        return Process(step.argv, step.working_directory, env)

    async def run_action(self, step: ContainerStep, output: Consumer) -> int:
        image = await (self._build(step.dockerfile) if step.dockerfile else self.image(step.image))
        argv = command_line(image.config, step.entry_point or None, split_arguments(step.arguments))
        process = Process(argv, "/github/workspace", _ALWAYS | step.environment_variables)
        return await self._actions.run(image, process, output)

    async def _build(self, dockerfile: str) -> Image:
        source = Workspace(self._site, self._runner, root=WORK)
        path = dockerfile.removeprefix(f"{WORK}/")
        if image := await self._actions.build(path.rpartition("/")[0], source, path):
            return image
        raise JobError(f"There is no file {dockerfile}.", Cause.WORKFLOW)
