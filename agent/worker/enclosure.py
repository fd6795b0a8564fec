"""What all of a job's containers share: a network, labels, limits, and how they are started."""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import replace

from agent.containers import firewall, launcher, program
from agent.containers.engine import EngineError, uninterrupted
from agent.containers.launcher import Process
from agent.containers.options import ContainerOptions, parse_options
from agent.containers.program import Program
from agent.containers.sandbox import NO_SHELL, Consumer, Grace, Sandbox
from agent.containers.spec import Spec, create_request
from agent.devices.passthrough import NO_LEASE, is_reserved
from agent.protocol.devices import Passthrough
from agent.protocol.errors import AgentError, JobError
from agent.protocol.states import Cause
from agent.worker import cleanup, pulls
from agent.worker.once import Once
from agent.worker.pulls import Image
from agent.worker.site import Site
from agent.workflow.sections import Container, Credentials

# The lease or the engine sets these. An image's value for any other reserved name is blanked.
_LEFT_TO_ENGINE = NO_LEASE.env.keys()


class Enclosure:
    def __init__(self, site: Site) -> None:
        self.labels = cleanup.job_labels(site.settings.state_dir, site.assignment.ticket)
        self.name = "fleet-" + "-".join(self.labels.values())
        self.network = "none"
        self._site = site
        self._grants = site.assignment.resources.grants & site.settings.host.grants
        jobs, most = site.settings.jobs, site.assignment.max_grace_seconds
        self._grace = Grace(min(jobs.interrupt_seconds, most), min(jobs.terminate_seconds, most))
        self._images: Once[Image] = Once()
        self._sandboxes: list[Sandbox] = []
        self._numbers = itertools.count(1)

    async def create_network(self) -> None:
        site, settings = self._site, self._site.settings.containers
        if settings.network == "none":
            return
        ranges = [] if self._grants.link_local else settings.blocked_ranges
        blocked, _ = await uninterrupted(
            asyncio.gather(
                firewall.block(ranges),
                site.engine.create_network(self.name, firewall.bridge_name(ranges), self.labels),
            )
        )
        if not (blocked or settings.waive_block or site.assignment.from_operator):
            raise JobError(firewall.UNGUARDED, Cause.NO_HOST)
        self.network = self.name

    def options(self, container: Container | None) -> ContainerOptions:
        if container is None:
            return ContainerOptions()
        options = parse_options(container.options, container.volumes, self._grants)
        for notice in options.notices:
            self._site.log.note(notice)
        return options

    def permitted(self, variables: dict[str, str]) -> dict[str, str]:
        for name in filter(is_reserved, variables):
            self._site.log.note_once(f"{name} is ignored: a job sees the devices that it leases.")
        return {name: value for name, value in variables.items() if not is_reserved(name)}

    async def image(self, name: str, credentials: Credentials | None = None) -> Image:
        name = name.removeprefix("docker://")
        return await self._images.get(
            (name, credentials), lambda: pulls.obtain(self._site, name, credentials)
        )

    def spec(
        self, image: Image, options: ContainerOptions, passthrough: Passthrough = NO_LEASE
    ) -> Spec:
        resources = self._site.assignment.resources
        preset = filter(is_reserved, image.variables)
        return Spec(
            image=image.details["Id"],  # another job's pull may move its name
            labels=self.labels,
            network="host" if options.host_network else self.network,
            passthrough=passthrough,
            options=options,
            volume_prefix=self.name,
            env={name: "" for name in preset if name not in _LEFT_TO_ENGINE},
            cpus=resources.cpus,
            memory_bytes=resources.memory_bytes,
        )

    async def start_launcher(self, role: str, image: Image, spec: Spec) -> Sandbox:
        """Start a container that waits to be given processes."""
        pipes = self._site.folder.create_pipes(role)
        binds = [*spec.binds, f"{pipes}:{launcher.PIPES}:ro"]
        request = create_request(replace(spec, entrypoint=launcher.ENTRYPOINT, binds=binds))
        try:
            sandbox = await Sandbox.start(
                self._site.engine, f"{self.name}-{role}", request, image.details, pipes, self._grace
            )
        except EngineError as error:
            raise EngineError(str(error).replace(spec.image, image.name)) from error
        self._sandboxes.append(sandbox)
        return sandbox

    async def start_program(
        self, image: Image, spec: Spec, process: Process, output: Consumer, *, ours: bool = False
    ) -> Program:
        """The engine shows a container's command and variables to all who ask. So where they hold
        a secret, the container starts as a launcher, and is told them through its pipe. A command
        of `ours` holds none."""
        site, role = self._site, str(next(self._numbers))
        if not process.argv:
            raise JobError(f"There is no command to run in {image.name}. Give it an entrypoint.")
        if bad := [name for name in process.env if not name or "=" in name]:
            raise JobError(f"{bad[0]!r} cannot be the name of a variable.", Cause.WORKFLOW)
        process = replace(process, env=self.permitted(dict(process.env)))
        spec = replace(spec, workdir=process.cwd)
        if ours or not (secret := self.secret_parts(image, process)):
            request = create_request(
                replace(spec, entrypoint=process.argv, env={**process.env, **spec.env})
            )
            try:
                return await program.start(
                    site.engine, f"{self.name}-{role}", request, output, self._grace
                )
            except EngineError as error:
                raise JobError(f"Cannot start {image.name}: {error}") from None
        try:
            sandbox = await self.start_launcher(role, image, spec)
        except EngineError as error:
            if NO_SHELL not in str(error):
                raise
            raise JobError(
                f"There is a secret in {', '.join(secret)}, and {image.name} has no `sh` through "
                "which to pass it unseen by `docker inspect`. Use an image that has one, or write "
                "the secret to a file.",
                Cause.WORKFLOW,
            ) from None
        return Program(sandbox.container, asyncio.create_task(sandbox.run(process, output)))

    def secret_parts(self, image: Image, process: Process) -> list[str]:
        texts = {**process.env, "its arguments": " ".join(process.argv)}
        return [name for name, text in texts.items() if self._site.log.masker.reveals(text)]

    async def run_program(
        self, image: Image, spec: Spec, process: Process, output: Consumer, *, ours: bool = False
    ) -> int:
        """Returns its exit status, once its container and all that it left running are gone."""
        engine = self._site.engine
        started = await self.start_program(image, spec, process, output, ours=ours)
        try:
            return await started.ended
        finally:
            with suppress(EngineError):  # it then goes with the job
                await uninterrupted(
                    engine.call(engine.api.remove_container, started.container, v=True, force=True)
                )
            for sandbox in [s for s in self._sandboxes if s.container == started.container]:
                self._sandboxes.remove(sandbox)
                await sandbox.close()

    async def remove_all(self) -> None:
        with suppress(AgentError):  # the daemon sees what is left, and tries again
            await cleanup.remove_all(self._site.engine, self._site.folder, self.labels)
        for sandbox in self._sandboxes:
            await sandbox.close()
