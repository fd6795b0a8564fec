"""The job's own container and its services, from the pull of their images to their removal."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent.containers.engine import EngineError
from agent.containers.launcher import Process
from agent.containers.options import ContainerOptions
from agent.containers.sandbox import Sandbox
from agent.containers.spec import Spec
from agent.devices import locks
from agent.devices.passthrough import NO_LEASE
from agent.protocol.errors import JobError
from agent.protocol.messages import Lease
from agent.protocol.states import Cause
from agent.worker import cleanup
from agent.worker.enclosure import Enclosure
from agent.worker.folder import HOME, STEPS, TEMP, TOOL_CACHE, WORK
from agent.worker.once import together
from agent.worker.pulls import Image
from agent.worker.services import Services
from agent.worker.site import Site
from agent.workflow.expressions import Value
from agent.workflow.sections import Container


class JobContainers(Enclosure):
    sandbox: Sandbox  # the job's own container, once `start` has returned
    own_image: Image
    _options: ContainerOptions

    def __init__(self, site: Site, role: str = "job") -> None:
        super().__init__(site)
        self.env: dict[str, str] = {}  # from `container`; given to each step, never to the engine
        self.prefers_bash = False
        self.binds: list[str] = []  # more of the host's folders, to be added before `start`
        self.lease = Lease(devices=[], passthrough=NO_LEASE)
        self._role = role
        self._links = {"workflow": STEPS}
        self._services = Services(site, self)
        self._has_container_key = False
        self._lock: locks.Lock | None = None

    async def prepare(self, container: Container | None, services: Mapping[str, Container]) -> None:
        """All that needs no device."""
        site = self._site
        self._options = self.options(container)
        if container:
            self._has_container_key = True
            self.env = {"HOME": HOME} | self.permitted(container.env | self._options.env)
        default = site.assignment.resources.image or site.settings.containers.default_image
        name, login = (container.image, container.credentials) if container else (default, None)

        async def pull() -> None:
            self.own_image = await self.image(name, login)
            cleanup.remember_image(site.folder, self.own_image.details["Id"])

        async def connect() -> None:
            await self.create_network()
            await self._services.start(services)

        await together(pull(), connect())

    async def start(self, lease: Lease) -> dict[str, Value]:
        """Returns the `job` context."""
        site = self._site
        self.lease = lease
        # Our share keeps other agents off the devices while the daemon is down.
        self._lock = locks.join(site.settings.host.root, lease.devices)
        devices = ", ".join(lease.devices) or "no device"
        site.log.note(
            f"Running on {site.settings.host.name} with {devices}, in {self.own_image.name}"
        )
        spec = self.spec(self.own_image, self._options, lease.passthrough)
        binds = [*self.binds, *await self._tool_cache()]
        self.sandbox = await self.start_sandbox(
            self._role, self.own_image, replace(spec, binds=binds)
        )
        # The image's user makes these, since git distrusts a folder that is someone else's.
        script = 'mkdir -p "$@" && { command -v bash || :; }'
        argv = ["sh", "-c", script, "sh", site.workspace, TEMP, TOOL_CACHE]
        status, said = await self.capture(Process(argv, "/"))
        if status:
            raise EngineError(f"Cannot make the workspace in {self.own_image.name}: {said}")
        if not self._has_container_key:
            # Its author expects to be on the host, with bash and the services' published ports.
            self.prefers_bash = bool(said)
            await self._services.publish(self.sandbox.container, self.own_image)
        return {
            "container": {"id": self.sandbox.container, "network": self.network},
            "services": self._services.context,
        }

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

    async def start_sandbox(self, role: str, image: Image, spec: Spec) -> Sandbox:
        """Start a container that has the job's folders, and waits to be given processes."""
        binds = [*spec.binds, *self._site.folder.binds(None)]
        return await self.start_launcher(role, image, replace(spec, workdir=WORK, binds=binds))

    def github_paths(self) -> str:
        """A bind with the paths under /github, which many actions have written into them.

        They are links, not mounts: the engine would follow on the host a link that the job had put
        in the place of its workspace.
        """
        if not (folder := self._site.folder.path / "github").exists():
            (folder / "home").mkdir(parents=True)
            folder.chmod(0o755)
            links = {"workspace": self._site.workspace, "runner_temp": TEMP, **self._links}
            for name, target in links.items():
                (folder / name).symlink_to(target)
        return f"{folder}:/github:ro"

    async def remove(self, gently: bool) -> None:
        """`gently` gives what is still running INT and TERM before the engine kills it."""
        if gently and hasattr(self, "sandbox"):
            with suppress(EngineError):
                await self.sandbox.stop_all()
        self._services.stop_watching()
        await self.remove_all()
        await self._services.close()
        if self._lock:
            self._lock.release()

    async def _tool_cache(self) -> list[str]:
        """The operator's tools, under an overlay that takes what this job writes."""
        site = self._site
        if not (tools := site.settings.actions.tool_cache):
            return []
        if not tools.is_dir():
            raise JobError(f"actions.tool_cache is {tools}, which is not a folder.", Cause.DISK)
        written, work = (site.folder.mounts / "tools" / name for name in ("upper", "work"))
        for folder in (written, work):
            folder.mkdir(parents=True, exist_ok=True)
        written.chmod(0o777)
        layers = {"lowerdir": tools, "upperdir": written, "workdir": work}
        options = ",".join(f"{key}={_escaped(path)}" for key, path in layers.items())
        volume = f"{self.name}_tools"  # the job's own volumes have a dash there
        await site.engine.create_volume(
            volume, self.labels, type="overlay", device="overlay", o=options
        )
        return [f"{volume}:{TOOL_CACHE}:nocopy"]


def _escaped(path: Path) -> str:
    """For a mount's options."""
    return re.sub(r"[\\,:]", r"\\\g<0>", str(path))
