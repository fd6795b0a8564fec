"""The runners that stand for our profiles on the server, one for each."""

import time
from collections.abc import Sequence

import structlog

from agent.forges.errors import ERRORS, ForgeAwayError, ForgeError
from agent.forges.forge import Forge
from agent.forges.gitea.client import NAME, Client, UnregisteredError, registration_token
from agent.forges.gitea.messages import Runner
from agent.protocol.errors import UsageError

log = structlog.get_logger()

MEND_SECONDS = 10  # between tries at what an operator must put right


def labels_of(profile: str, common: Sequence[str]) -> list[str]:
    """The server minds letter case, and implies no label."""
    return list(dict.fromkeys([profile, profile.lower(), *common]))


class Runners:
    def __init__(self, forge: Forge, client: Client) -> None:
        self._forge = forge
        self._client = client
        self._declared: dict[str, Runner] = {}
        self._next_try: dict[str, float] = {}

    async def get(self, profile: str) -> Runner | None:
        """None while it cannot be registered, which must not hold up the others."""
        if profile not in self._declared and time.monotonic() >= self._next_try.get(profile, 0):
            try:
                self._declared[profile] = await self._adopt_or_register(profile)
            except ForgeAwayError:
                raise
            except (ForgeError, UsageError) as error:
                ERRORS.labels(NAME).inc()
                log.error("gitea_registration_failed", profile=profile, error=str(error))
                self._next_try[profile] = time.monotonic() + MEND_SECONDS
        return self._declared.get(profile)

    def doubt(self, profile: str) -> None:
        del self._declared[profile]

    async def _adopt_or_register(self, profile: str) -> Runner:
        hub, state = self._forge.hub, self._forge.state
        key = f"{self._client.url} runner {profile}"  # credentials never go to another server
        labels = labels_of(profile, hub.settings.gitea.labels)
        if runner := await hub.db.read(state.get, key, Runner):
            try:
                await self._client.declare(runner, labels)
                return runner
            except UnregisteredError:
                log.warning("gitea_runner_deleted", profile=profile)
        token = registration_token(hub.settings.gitea.token_file)
        runner = await self._client.register(f"fleet-{profile}", token, labels)
        await hub.db.write(state.put, key, runner)
        log.info("gitea_runner_registered", profile=profile, labels=labels)
        return runner
