"""There is room for jobs' files and for images."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from agent.config import Settings
from agent.containers.engine import Engine
from agent.host.disk.space import engine_folder, marks, measure
from agent.host.doctor.findings import Finding, error, ok, warning
from agent.protocol.errors import AgentError
from agent.protocol.units import size


async def check(settings: Settings) -> AsyncIterator[Finding]:
    state = settings.state_dir
    yield _judge(next(filter(os.path.exists, (state, *state.parents))), "state_dir", settings)
    with suppress(AgentError):  # which is the engine's finding
        folder = settings.disk.engine_dir
        if folder is None:
            engine = Engine.connect()
            folder = engine_folder(await engine.call(engine.api.info))
        yield _judge(folder, "images", settings)


def _judge(folder: Path, use: str, settings: Settings) -> Finding:
    if not (space := measure([folder]).get(folder)):
        return warning(
            f"The room for {use} is not known: {folder} cannot be seen from here.",
            "Set disk.engine_dir to a folder on the file system that holds the images.",
        )
    limits = marks(space.size, settings.disk)
    has = f"{size(space.free)} of {size(space.size)} is free for {use}, in {folder}."
    if space.free < limits.stop_below:
        return error(
            f"{has} Below {size(limits.stop_below)}, the host takes no jobs.",
            "Free some space there, or lower disk.stop_below.",
        )
    if space.free < limits.clean_below:
        return warning(
            f"{has} Below {size(limits.clean_below)}, the agent removes what it has downloaded.",
            "Free some space there, or lower disk.clean_below.",
        )
    return ok(has)
