"""The engine answers, starts a container, and sees the folder that jobs' files are in."""

import os
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory

from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.host.doctor.bench import Bench, set_up
from agent.host.doctor.findings import Finding, error, ok


async def check(settings: Settings) -> AsyncIterator[Finding]:
    engine = Engine.connect()
    about = await engine.call(engine.api.version)
    yield ok(
        f"Version {about['Version']} answers at {engine.address.path or engine.address.netloc}."
    )
    bench = await set_up(engine, settings)
    if isinstance(bench, Finding):
        yield bench
        return
    try:
        if not os.access(settings.state_dir, os.W_OK):
            await bench.run(":")
        elif not await _sees(bench, settings.state_dir):
            yield error(
                f"Containers do not see the files in {settings.state_dir}.",
                "An engine in a snap, a container or a virtual machine has its own files. "
                "Share state_dir with it at the same path, or install Docker on the host.",
            )
            return
    except EngineError as failure:
        yield error(
            f"A container of {bench.image} does not run: {failure}",
            f"Try `docker run --rm {bench.image} sh -c true`, and look in the engine's log.",
        )
    else:
        yield ok(f"A container of {bench.image} runs.")


async def _sees(bench: Bench, state_dir: Path) -> bool:
    with TemporaryDirectory(prefix="doctor-", dir=state_dir) as folder:
        Path(folder, "mark").touch()
        ending = await bench.run("test -e /shared/mark", binds=[f"{folder}:/shared:ro"], user="0")
    if ending.status and ending.lines:
        raise EngineError(ending.last_line)
    return not ending.status
