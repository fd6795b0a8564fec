"""Removes all that a job made. The worker does it; the daemon does it for a worker that died."""

import asyncio
import hashlib
from pathlib import Path

from agent.containers.engine import Engine
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.folder import JobFolder

OWNER = "fleet-agent.owner"
TICKET = "fleet-agent.ticket"
_IMAGE = "image"


def owner_labels(state_dir: Path) -> dict[str, str]:
    """Tells our containers from those of another agent on the same engine."""
    return {OWNER: hashlib.sha256(bytes(state_dir.resolve())).hexdigest()[:8]}


def job_labels(state_dir: Path, ticket: str) -> dict[str, str]:
    return owner_labels(state_dir) | {TICKET: ticket}


def remember_image(folder: JobFolder, image: str) -> None:
    """Note an image with `sh` in it, in case the job's files turn out to need a container."""
    (folder.path / _IMAGE).write_text(image)


async def remove_all(engine: Engine, folder: JobFolder, labels: dict[str, str]) -> None:
    """Safe to repeat. The mounts go last, so their absence means that it is all done."""
    await engine.remove(labels)
    if await remove_tree(folder.mounts):
        return
    # The agent is not root, and the job's files are root's. So root, in a container, removes them.
    config = {
        "Image": (folder.path / _IMAGE).read_text(),
        "Entrypoint": ["rm", "-rf", *(f"/job/{child.name}" for child in folder.mounts.iterdir())],
        "User": "0",
        "Env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "Labels": labels,
        "HostConfig": {"Binds": [f"{folder.mounts}:/job"], "NetworkMode": "none"},
    }
    try:
        container = await engine.start(f"fleet-{labels[OWNER]}-{labels[TICKET]}-rm", config)
        await engine.call(engine.api.wait, container, timeout=engine.api.timeout)
    finally:
        await engine.remove(labels)
    if not await remove_tree(folder.mounts):
        raise JobError(f"Cannot remove {folder.mounts}. Remove it as root.", Cause.DISK)


async def remove_tree(path: Path) -> bool:
    """`rm` is faster than `shutil.rmtree`, and copes with any depth that a job can make."""
    process = await asyncio.create_subprocess_exec(
        "rm", "-rf", "--one-file-system", "--", path, stderr=asyncio.subprocess.DEVNULL
    )
    return await process.wait() == 0
