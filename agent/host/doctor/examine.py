"""Runs the checks, all at once and each in its own process.

A thread that is stuck in a driver keeps its process from ending, and a vendor's library can crash.
"""

import asyncio
import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from agent.config import Settings
from agent.host.doctor import daemon, devices, disk, drivers, engine, hub, network, permissions
from agent.host.doctor.findings import Check, Finding, Level, error, explained
from agent.protocol.errors import AgentError

CHECKS: dict[str, Check] = {
    "permissions": permissions.check,
    "engine": engine.check,
    "network": network.check,
    "disk": disk.check,
    "drivers": drivers.check,
    "devices": devices.check,
    "daemon": daemon.check,
    "hub": hub.check,
    "clock": hub.check_clock,
}
GRACE_SECONDS = 3  # for a check whose time is up to remove its containers

_LOOK = "Look in `dmesg` and in the engine's log."


def examine(
    settings: Settings, seconds: float, checks: Mapping[str, Check] = CHECKS
) -> Iterator[tuple[str, Finding]]:
    """Each finding with the name of its check, in the order of the checks."""
    deadline = time.monotonic() + seconds + GRACE_SECONDS
    running = {name: _start(check, settings, seconds) for name, check in checks.items()}
    said = set()
    for name, (pid, pipe) in running.items():
        with closing(pipe):
            for finding in _findings(pid, pipe, deadline, seconds):
                if finding.message not in said or finding == _overdue(seconds):
                    yield name, finding
                said.add(finding.message)


def _start(check: Check, settings: Settings, seconds: float) -> tuple[int, Connection]:
    ours, theirs = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        _serve(check, settings, seconds, theirs)
    theirs.close()
    return pid, ours


def _findings(pid: int, pipe: Connection, deadline: float, seconds: float) -> Iterator[Finding]:
    try:
        while pipe.poll(max(deadline - time.monotonic(), 0)):
            if (finding := pipe.recv()) is None:
                return
            yield finding
    except EOFError:
        yield error(f"The check's process, {pid}, crashed.", _LOOK)
    else:
        os.kill(pid, signal.SIGKILL)
        yield _overdue(seconds)


def _serve(check: Check, settings: Settings, seconds: float, pipe: Connection) -> NoReturn:
    async def run() -> None:
        try:
            async with asyncio.timeout(seconds):
                async for finding in check(settings):
                    pipe.send(finding)
        except TimeoutError:
            pipe.send(_overdue(seconds))
        except AgentError as failure:
            pipe.send(explained(Level.ERROR, str(failure), _LOOK))
        except Exception as failure:
            pipe.send(error(f"The check failed: {failure!r}.", "Please report this as a bug."))
        pipe.send(None)

    try:
        # Whoever reads our output would otherwise wait for a process that cannot be killed.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        asyncio.run(run())
    finally:
        os._exit(0)


def _overdue(seconds: float) -> Finding:
    return error(f"The check did not end within {seconds:g} s.", f"{_LOOK} Or raise --timeout.")
