"""Tells systemd that we are ready, how we are doing, and that we are still making progress."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

REPORT_SECONDS = 1


async def report(status: Callable[[], str], progress: Callable[[], float]) -> None:
    """Until cancelled. The watchdog is fed only while `progress` goes on changing."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        await asyncio.Event().wait()
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setblocking(False)
        seen = None
        while True:
            # systemd ignores all but the first READY, and one that is lost is thus made up for.
            lines = ["READY=1", f"STATUS={' '.join(status().split())}"]
            if seen != (seen := progress()):
                lines.append("WATCHDOG=1")
            with suppress(OSError):  # it may be busy, or restarting itself
                manager.sendto("\n".join(lines).encode(), _abstract(address))
            await asyncio.sleep(REPORT_SECONDS)


def _abstract(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address
