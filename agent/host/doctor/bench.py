"""A place to try things in: containers of the default image, with no network."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from agent.config import Settings
from agent.containers import images
from agent.containers.engine import Engine, EngineError
from agent.containers.options import ContainerOptions
from agent.containers.spec import Spec
from agent.devices.passthrough import NO_LEASE
from agent.host import trial
from agent.host.doctor.findings import Finding, warning
from agent.protocol.devices import Passthrough
from agent.protocol.errors import JobError

PULL_SECONDS = 25
RUN_SECONDS = 20
# Not the owner's label: a daemon that starts meanwhile would take these for its orphans.
LABEL = "fleet-agent.doctor"


@dataclass(frozen=True)
class Bench:
    engine: Engine
    image: str

    async def run(
        self,
        script: str,
        *arguments: str,
        lease: Passthrough = NO_LEASE,
        binds: Sequence[str] = (),
        user: str | None = None,
    ) -> trial.Ending:
        spec = Spec(
            image=self.image,
            labels={LABEL: secrets.token_hex(8)},
            network="none",
            passthrough=lease,
            options=ContainerOptions(user=user),
            volume_prefix="",
            entrypoint=("sh", "-c", script, "sh", *arguments),
            env={"LC_ALL": "C"},
            binds=binds,
        )
        if ending := await trial.run(self.engine, spec, RUN_SECONDS):
            return ending
        raise EngineError(f"It did not end within {RUN_SECONDS} s.")


async def set_up(engine: Engine, settings: Settings) -> Bench | Finding:
    """A finding says why there is none."""
    options = settings.containers
    image = images.aliased(options.default_image, options.image_aliases)
    if await engine.find_image(image):
        return Bench(engine, image)
    why = "containers.pull is 'never'"
    if options.pull != "never":
        try:
            await asyncio.wait_for(images.pull(engine, image, None, lambda _: None), PULL_SECONDS)
            return Bench(engine, image)
        except JobError as error:
            why = f"its pull failed: {error.__cause__}"
        except TimeoutError:
            why = f"its pull took over {PULL_SECONDS} s"
    return warning(
        f"No container was tried. The default image, {image}, is not on this host, and {why}.",
        f"Run `docker pull {image}`, or set containers.default_image.",
    )
