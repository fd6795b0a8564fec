"""Tries devices out, in a container of the agent's own that has their lease and no network."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import structlog

from agent.config import Settings
from agent.containers import images
from agent.containers.engine import Engine, Json, uninterrupted
from agent.containers.options import ContainerOptions
from agent.containers.spec import Spec, create_request
from agent.devices.passthrough import passthrough
from agent.devices.vendors import BACKENDS
from agent.protocol.devices import Device, Inventory, Vendor
from agent.protocol.errors import AgentError
from agent.protocol.health import HealthOptions
from agent.worker import cleanup

log = structlog.get_logger()

POLL_SECONDS = 0.2  # the engine's own wait would keep one of its few threads, also at exit
REMOVAL_SECONDS = 15

# The probe's own "cannot run", a shell's "cannot execute" and "not found", SIGKILL and SIGTERM.
_NO_VERDICT = (125, 126, 127, 137, 143)
_KEEP_OUTPUT = {"LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}}}


class NoVerdictError(AgentError):
    """The probe could not run, which says nothing about the device."""


class Prober:
    def __init__(self, settings: Settings, options: HealthOptions, engine: Engine) -> None:
        self.images = {
            vendor: images.aliased(probe.image, settings.containers.image_aliases)
            for vendor, probe in options.probes.items()
        }
        self._settings = settings
        self._options = options
        self._engine = engine

    async def fetch(self, vendor: Vendor) -> None:
        """Pull ahead of need, so that no device waits for a download."""
        if (image := self.images.get(vendor)) and self._settings.containers.pull != "never":
            try:
                if not await self._engine.find_image(image):
                    await images.pull(self._engine, image, None, log.debug)
            except AgentError as error:
                log.warning("probe_image_missing", image=image, error=str(error))

    async def probe(self, devices: Sequence[Device], inventory: Inventory) -> str | None:
        """How the devices failed, in one line; None if they passed. The caller holds them."""
        labels = cleanup.job_labels(self._settings.state_dir, f"probe-{devices[0].id}")
        try:
            return await self._run(self._request(devices, inventory, labels))
        except AgentError as error:
            raise NoVerdictError(str(error)) from error
        finally:
            # A process that is stuck in the driver stays, and is named as the device's holder.
            with suppress(AgentError, TimeoutError):
                await uninterrupted(asyncio.wait_for(self._engine.remove(labels), REMOVAL_SECONDS))

    def _request(
        self, devices: Sequence[Device], inventory: Inventory, labels: dict[str, str]
    ) -> Json:
        vendor = devices[0].vendor
        probe = self._options.probes[vendor]
        platform, count = BACKENDS[vendor].xla_devices(devices)
        program = Path(__file__).with_name("xla_probe.py")
        spec = Spec(
            image=self.images[vendor],
            labels=labels,
            network="none",
            passthrough=passthrough([d.id for d in devices], inventory, self._settings.host.root),
            options=ContainerOptions(host_config=_KEEP_OUTPUT),
            volume_prefix="",
            entrypoint=probe.command or ("python3", "-c", program.read_text()),
            env={"PROBE_PLATFORM": platform, "PROBE_DEVICES": str(count), **probe.env},
            binds=probe.volumes,
        )
        return create_request(spec)

    async def _run(self, request: Json) -> str | None:
        call, api, seconds = self._engine.call, self._engine.api, self._options.probe_seconds
        state = None
        try:
            async with asyncio.timeout(seconds) as deadline:
                container = await call(api.create_container_from_config, request)
                await call(api.start, container)
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
                while (state := (await call(api.inspect_container, container))["State"])["Running"]:
                    await asyncio.sleep(POLL_SECONDS)
                output = await call(lambda: api.logs(container, tail=5))
        except TimeoutError:
            if state and state["Running"]:
                return f"The probe did not end within {seconds:g} s."
            raise NoVerdictError("The container engine was too slow.") from None
        status, said = state["ExitCode"], _last_line(output)
        if status in _NO_VERDICT:
            raise NoVerdictError(f"The probe ended with status {status}: {said}")
        return f"The probe failed with status {status}: {said}" if status else None


def _last_line(output: bytes) -> str:
    *_, line = output.decode(errors="replace").strip().splitlines() or ["it printed nothing."]
    return "".join(filter(str.isprintable, line[:300]))
