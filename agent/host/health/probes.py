"""Tries devices out, in a container of the agent's own that has their lease and no network."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agent.config import Settings
from agent.containers import images
from agent.containers.engine import Engine
from agent.containers.options import ContainerOptions
from agent.containers.spec import Spec
from agent.devices.passthrough import passthrough
from agent.devices.vendors import BACKENDS
from agent.host import trial
from agent.protocol.devices import Device, Inventory, Vendor
from agent.protocol.errors import AgentError
from agent.protocol.health import HealthOptions
from agent.worker import cleanup

# The probe's own "cannot run", a shell's "cannot execute" and "not found", SIGKILL and SIGTERM.
_NO_VERDICT = (125, 126, 127, 137, 143)


class NoVerdictError(AgentError):
    """The probe could not run, which says nothing about the device."""


class Outcome(NamedTuple):
    failure: str | None  # in one line
    proven: bool  # this very image has passed on this host, now or since the agent started


class Prober:
    def __init__(self, settings: Settings, options: HealthOptions, engine: Engine) -> None:
        self._settings = settings
        self._options = options
        self._engine = engine
        self._proven: set[tuple[Vendor, str]] = set()

    async def probe(self, devices: Sequence[Device], inventory: Inventory) -> Outcome:
        """The caller holds the devices."""
        vendor, seconds = devices[0].vendor, self._options.probe_seconds
        aliases = self._settings.containers.image_aliases
        name = images.aliased(self._options.probes[vendor].image, aliases)
        try:
            async with asyncio.timeout(seconds):
                image = await self._engine.find_image(name)
            if not image:
                raise NoVerdictError(f"{name} is not on this host")
            spec = self._spec(image["Id"], devices, inventory)
            ending = await trial.run(self._engine, spec, seconds)
        except (AgentError, TimeoutError) as error:
            raise NoVerdictError(str(error) or "the engine does not answer") from error
        failure = None
        if ending is None:
            failure = f"The probe did not end within {seconds:g} s."
        elif ending.status in _NO_VERDICT:
            raise NoVerdictError(f"it ended with status {ending.status}: {ending.last_line}")
        elif ending.status:
            failure = f"The probe failed with status {ending.status}: {ending.last_line}"
        else:
            self._proven.add((vendor, spec.image))
        return Outcome(failure, (vendor, spec.image) in self._proven)

    def _spec(self, image: str, devices: Sequence[Device], inventory: Inventory) -> Spec:
        vendor = devices[0].vendor
        probe = self._options.probes[vendor]
        platform, count = BACKENDS[vendor].xla_devices(devices)
        program = Path(__file__).with_name("xla_probe.py")
        return Spec(
            image=image,
            labels=cleanup.job_labels(self._settings.state_dir, f"probe-{devices[0].id}"),
            network="none",
            passthrough=passthrough([d.id for d in devices], inventory, self._settings.host.root),
            options=ContainerOptions(),
            volume_prefix="",
            entrypoint=probe.command or ("python3", "-c", program.read_text()),
            env={"PROBE_PLATFORM": platform, "PROBE_DEVICES": str(count), **probe.env},
            binds=probe.volumes,
        )
