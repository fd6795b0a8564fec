"""A job's containers and its network, from the pull of their images to their removal."""

import asyncio
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from agent.containers import firewall, images, launcher
from agent.containers.engine import EngineError, Json
from agent.containers.launcher import Process
from agent.containers.options import ContainerOptions, parse_options
from agent.containers.sandbox import Grace, Sandbox
from agent.containers.spec import Spec, create_request
from agent.devices import locks
from agent.devices.passthrough import NO_LEASE, is_reserved
from agent.protocol.devices import Passthrough
from agent.protocol.errors import AgentError, JobError
from agent.protocol.messages import Lease
from agent.protocol.states import Cause
from agent.worker import cleanup
from agent.worker.folder import HOME, TEMP, TOOL_CACHE, WORK
from agent.worker.site import Site
from agent.workflow.expressions import Scope, Value
from agent.workflow.model import Job
from agent.workflow.sections import Container, Credentials, evaluate_container

_IMAGE_NAME = re.compile(r"[A-Za-z0-9]([\w@:/+-]|\.(?!\.)){0,500}", re.ASCII)


class Image(NamedTuple):
    name: str
    details: Json  # as the engine inspects it


class JobContainers:
    sandbox: Sandbox  # the job's own container, once `start` has returned
    _image: Image
    _options: ContainerOptions

    def __init__(self, site: Site) -> None:
        self.env: dict[str, str] = {}  # from `container`; given to each step, never to the engine
        self.prefers_bash = False
        self.binds: list[str] = []  # more of the host's folders, to be added before `start`
        self.lease = Lease(devices=[], passthrough=NO_LEASE)
        self.labels = cleanup.job_labels(site.settings.state_dir, site.assignment.ticket)
        self.name = "fleet-" + "-".join(self.labels.values())
        self._site = site
        self._grants = site.assignment.resources.grants & site.settings.host.grants
        self._network = "none"
        self._has_container_key = False
        self._sandboxes: list[Sandbox] = []
        self._lock: locks.Lock | None = None

    async def prepare(self, job: Job, scope: Scope) -> None:
        """All that needs no device."""
        site = self._site
        container = evaluate_container(job.container, scope)
        self._options = self.options(container)
        if container:
            self._has_container_key = True
            self.env = {"HOME": HOME} | self.permitted(container.env | self._options.env)
        default = site.assignment.resources.image or site.settings.containers.default_image
        self._image = await (
            self.image(container.image, container.credentials) if container else self.image(default)
        )
        cleanup.remember_image(site.folder, self._image.details["Id"])
        await self._create_network()

    async def start(self, lease: Lease) -> dict[str, Value]:
        """Returns the `job` context."""
        site = self._site
        self.lease = lease
        # Our share keeps other agents off the devices while the daemon is down.
        self._lock = locks.join(site.settings.host.root, lease.devices)
        devices = ", ".join(lease.devices) or "no device"
        site.log.note(f"Running on {site.settings.host.name} with {devices}, in {self._image.name}")
        spec = self.spec(self._image, self._options, lease.passthrough)
        self.sandbox = await self.start_sandbox("job", self._image, replace(spec, binds=self.binds))
        # The image's user makes these, since git distrusts a folder that is someone else's.
        script = 'mkdir -p "$@" && { command -v bash || :; }'
        argv = ["sh", "-c", script, "sh", site.workspace, TEMP, TOOL_CACHE]
        status, said = await self.capture(Process(argv, "/"))
        if status:
            raise EngineError(f"Cannot make the workspace in {self._image.name}: {said}")
        self.prefers_bash = bool(said) and not self._has_container_key
        return {"container": {"id": self.sandbox.container, "network": self._network}}

    async def capture(
        self, process: Process, stdin: AsyncIterable[bytes] | None = None
    ) -> tuple[int, str]:
        """Run a command of our own in the job's container: its status, and its last output."""
        said = b""

        async def keep(chunks: AsyncIterator[bytes]) -> None:
            nonlocal said
            async for chunk in chunks:
                said = (said + chunk)[-4096:]

        status = await self.sandbox.run(process, keep, stdin=stdin)
        return status, said.decode(errors="replace").strip()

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
        site, settings = self._site, self._site.settings.containers
        name = images.aliased(name.removeprefix("docker://"), settings.image_aliases)
        if not _IMAGE_NAME.fullmatch(name):
            raise JobError(f"{name!r} is not the name of an image.", Cause.WORKFLOW)
        details = await site.engine.find_image(name)
        if settings.pull == "always" or (settings.pull == "missing" and not details):
            await images.pull(
                site.engine, name, credentials and credentials._asdict(), site.log.note
            )
            details = await site.engine.find_image(name)
        if not details:
            raise JobError(
                f"The image {name} is not on this host, and containers.pull is '{settings.pull}'. "
                f"Run `docker pull {name}` there.",
                Cause.IMAGE_PULL,
            )
        return Image(name, details)

    def spec(
        self, image: Image, options: ContainerOptions, passthrough: Passthrough = NO_LEASE
    ) -> Spec:
        """What all of the job's containers have in common."""
        resources = self._site.assignment.resources
        preset = (line.partition("=")[0] for line in image.details["Config"].get("Env") or ())
        return Spec(
            image=image.name,
            labels=self.labels,
            network="host" if options.host_network else self._network,
            passthrough=passthrough,
            options=options,
            volume_prefix=self.name,
            env={name: "" for name in preset if is_reserved(name) and name not in _LEFT_TO_ENGINE},
            cpus=resources.cpus,
            memory_bytes=resources.memory_bytes,
        )

    async def start_sandbox(self, role: str, image: Image, spec: Spec) -> Sandbox:
        """Start a container that has the job's folders, and waits to be given processes."""
        site, jobs = self._site, self._site.settings.jobs
        pipes = site.folder.create_pipes(role)
        spec = replace(
            spec,
            entrypoint=launcher.ENTRYPOINT,
            workdir=WORK,
            binds=[*spec.binds, *site.folder.binds(pipes)],
            options=replace(spec.options, healthcheck=spec.options.healthcheck or _NO_HEALTH_CHECK),
        )
        grace = Grace(jobs.interrupt_seconds, jobs.terminate_seconds)
        sandbox = await Sandbox.start(
            site.engine, f"{self.name}-{role}", create_request(spec), image.details, pipes, grace
        )
        self._sandboxes.append(sandbox)
        return sandbox

    async def remove(self, gently: bool) -> None:
        """`gently` gives what is still running INT and TERM before the engine kills it."""
        site = self._site
        if gently:
            await asyncio.gather(*(s.stop_all() for s in self._sandboxes), return_exceptions=True)
        with suppress(AgentError):  # the daemon sees what is left, and tries again
            await cleanup.remove_all(site.engine, site.folder, self.labels)
        for sandbox in self._sandboxes:
            await sandbox.close()

    async def _create_network(self) -> None:
        site, settings = self._site, self._site.settings.containers
        if settings.network == "none":
            return
        ranges = [] if self._grants.link_local else settings.blocked_ranges
        blocked, _ = await asyncio.gather(
            firewall.block(ranges),
            site.engine.create_network(self.name, firewall.bridge_name(ranges), self.labels),
        )
        if not (blocked or settings.waive_block or site.assignment.from_operator):
            raise JobError(firewall.UNGUARDED, Cause.NO_HOST)
        self._network = self.name


_NO_HEALTH_CHECK = {"Test": ["NONE"]}
# The lease or the engine sets these. An image's value for any other reserved name is blanked.
_LEFT_TO_ENGINE = NO_LEASE.env.keys()
