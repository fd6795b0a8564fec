"""Moves trees of files into and out of a job's container."""

from collections.abc import AsyncIterable

from agent.containers.launcher import Process
from agent.protocol.errors import JobError
from agent.worker.containers import JobContainers


async def unpack(containers: JobContainers, tar: AsyncIterable[bytes], folder: str) -> None:
    """The job's own `tar` does this, so the files are its user's and no link leads out."""
    argv = ["sh", "-c", 'mkdir -p "$1" && exec tar -xof - -C "$1"', "sh", folder]
    status, said = await containers.capture(Process(argv, "/"), stdin=tar)
    if status:
        raise JobError(f"Cannot unpack into {folder}: {said}")
