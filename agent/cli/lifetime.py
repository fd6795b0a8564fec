"""A long-running process's lifetime: it owns its state folder, reloads, reports, and stops."""

import asyncio
import errno
import fcntl
import os
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from agent.config import Settings
from agent.protocol.errors import BusyError, UsageError
from agent.protocol.waiting import first_of
from agent.systemd import notify

log = structlog.get_logger()

Loop = Coroutine[Any, Any, None]
Loader = Callable[[], Settings]

RELOADED = {"host.labels", "host.max_jobs", "profiles"}


async def until_stopped(*loops: Loop) -> None:
    """By SIGTERM or SIGINT, or by the end of a loop: one that fails takes the process with it."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        await first_of(*loops, stop.wait())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    log.info("stopped")


async def as_service(
    started_with: Settings,
    load: Loader,
    apply: Callable[[Settings], None],
    status: Callable[[], str],
    progress: Callable[[], float] = time.monotonic,
) -> None:
    """Reloads on SIGHUP, and reports to systemd. By default, a turn of the loop is progress."""
    remark = ""

    def reload() -> None:
        nonlocal remark
        try:
            settings = load()
        except UsageError as error:
            log.error("reload_failed", error=str(error))
            remark = f"; not reloaded: {error}"
            return
        apply(settings)
        log.info("reloaded")
        remark = ""
        if names := ", ".join(need_restart(started_with, settings)):
            log.warning("restart_needed", settings=names)
            remark = f"; restart to apply {names}"

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    await notify.report(lambda: status() + remark, progress)


def need_restart(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ, and that a reload does not take up."""
    before, changed = old.model_dump(), []
    for name, value in new.model_dump(exclude=RELOADED).items():
        if isinstance(value, dict):
            changed += [f"{name}.{key}" for key in value if value[key] != before[name][key]]
        elif value != before[name]:
            changed.append(name)
    return [name for name in changed if name not in RELOADED]


@contextmanager
def sole_owner(state_dir: Path) -> Iterator[None]:
    try:
        state_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
        lock = os.open(state_dir / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        remedy = "Set state_dir to a folder of this user's."
        if error.errno == errno.EROFS:
            remedy = "Under systemd, add it to the unit's ReadWritePaths."
        raise UsageError(f"Cannot use {state_dir}: {error.strerror}. {remedy}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(
                f"Another agent is using {state_dir}. Stop it, or set state_dir to another folder."
            ) from None
        yield
    finally:
        os.close(lock)
