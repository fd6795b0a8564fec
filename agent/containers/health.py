"""Health checks. We run them, since the engine would keep their commands and output in the open."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from agent.containers.engine import Engine, EngineError, Json
from agent.containers.program import merged
from agent.containers.sandbox import Consumer

_SCRIPT = "FLEET_HEALTH_CHECK"  # as a variable, a password in it stays out of the engine's events
_DEFAULTS = {"Interval": 30e9, "Timeout": 30e9, "StartPeriod": 0, "StartInterval": 5e9}


class HealthCheck(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    retries: int
    interval: float  # these are seconds
    timeout: float
    start_period: float
    start_interval: float

    @classmethod
    def of(cls, image_config: Json, asked: Json | None) -> Self | None:
        """Each part that is asked for replaces the image's. As to Docker, zero is no wish."""
        layers = (image_config.get("Healthcheck") or {}, asked or {})
        given = {key: value for layer in layers for key, value in layer.items() if value}
        match given.get("Test"):
            case ["CMD", *argv] if argv:
                env = {}
            case ["CMD-SHELL", script] if script:
                shell = image_config.get("Shell") or ["/bin/sh", "-c"]
                argv, env = [*shell, f'eval "${_SCRIPT}"'], {_SCRIPT: script}
            case _:
                return None
        seconds = (given.get(key, default) / 1e9 for key, default in _DEFAULTS.items())
        return cls(argv, env, given.get("Retries", 3), *seconds)

    async def passes(
        self, engine: Engine, container: str, env: Mapping[str, str], output: Consumer
    ) -> bool:
        """Asking sooner than the interval would catch databases in their temporary first start."""
        failures, settled = 0, time.monotonic() + self.start_period
        while failures < self.retries:
            starting = time.monotonic() < settled
            await asyncio.sleep(
                min(self.start_interval, self.interval) if starting else self.interval
            )
            with suppress(TimeoutError, EngineError):
                check = await engine.create_exec(
                    container, self.argv, environment={**env, **self.env}
                )
                async with asyncio.timeout(self.timeout), engine.start_exec(check) as (reader, _):
                    await output(merged(reader))
                    if await engine.exit_status(check) == 0:
                        return True
            failures += time.monotonic() >= settled
        return False
