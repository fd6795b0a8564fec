"""Runs a short-lived container of the agent's own, for a probe or for `agent doctor`."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from agent.containers.engine import Engine, EngineError, Json, uninterrupted
from agent.containers.spec import Spec, create_request
from agent.protocol.errors import AgentError

POLL_SECONDS = 0.1  # the engine's own wait would keep one of its few threads, also at exit
REMOVAL_SECONDS = 15
KEPT_LINES = 100

_KEEP_OUTPUT = {"LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}}}


class Ending(NamedTuple):
    status: int
    lines: list[str]  # the last ones that it printed

    @property
    def last_line(self) -> str:
        line = self.lines[-1] if self.lines else "it printed nothing."
        return "".join(filter(str.isprintable, line[:300]))


async def run(engine: Engine, spec: Spec, seconds: float) -> Ending | None:
    """None if it does not end in time. All that has the spec's labels is removed afterwards."""
    options = replace(spec.options, host_config=_KEEP_OUTPUT)
    try:
        return await _follow(engine, create_request(replace(spec, options=options)), seconds)
    finally:
        # A process that is stuck in the driver stays, and is named as the device's holder.
        with suppress(AgentError, TimeoutError):
            await uninterrupted(asyncio.wait_for(engine.remove(spec.labels), REMOVAL_SECONDS))


async def _follow(engine: Engine, request: Json, seconds: float) -> Ending | None:
    call, api, state = engine.call, engine.api, None
    try:
        async with asyncio.timeout(seconds) as deadline:
            creation = asyncio.wait_for(call(api.create_container_from_config, request), seconds)
            container = await uninterrupted(creation)  # or it could land after the removal
            await call(api.start, container)
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)
            while (state := (await call(api.inspect_container, container))["State"])["Running"]:
                await asyncio.sleep(POLL_SECONDS)
            output = await call(lambda: api.logs(container, tail=KEPT_LINES))
    except TimeoutError:
        if state and state["Running"]:
            return None
        raise EngineError("The container engine was too slow.") from None
    return Ending(state["ExitCode"], output.decode(errors="replace").strip().splitlines())
