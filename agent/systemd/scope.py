"""Moves the spawner out of the service's cgroup, all of which systemd kills when the service stops.

It is done once, before any job. Workers are then born outside, so a job waits for nothing, and
there is no moment at which a restart could take a worker with it.
"""

import secrets
import subprocess
import time
from pathlib import Path

from agent.protocol.errors import AgentError

MOVE_SECONDS = 30
# At a shutdown: for jobs to stop, and then for the daemon to tell the hub.
STOP_SECONDS = 60
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")


def move_out(pid: int, service: str) -> None:
    """Into a scope that lasts for as long as `pid` or any of its descendants does."""
    scope = f"{service.removesuffix('.service')}-jobs-{secrets.token_hex(4)}.scope"
    properties = [
        ("Description", "s", "Workers of Fleet Agent's jobs"),
        ("PIDs", "au", 1, pid),
        # Units stop in the reverse order, so both are still there while the jobs end.
        ("After", "as", 2, service, "docker.service"),
        ("TimeoutStopUSec", "t", STOP_SECONDS * 10**6),
        ("CollectMode", "s", "inactive-or-failed"),
        # Otherwise one OOM kill stops the whole scope. Before systemd 253 it has no OOMPolicy.
        ("Delegate", "b", "true"),
    ]
    command = [
        *("busctl", "call", *_MANAGER, "org.freedesktop.systemd1.Manager", "StartTransientUnit"),
        # In order, it would wait for the service to be ready, which is waiting for it.
        *("ssa(sv)a(sa(sv))", scope, "ignore-dependencies", len(properties)),
        *(word for each in properties for word in each),
        0,
    ]
    try:
        subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    except OSError as error:
        raise _failed(f"busctl: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise _failed(error.stderr.strip()) from None
    deadline = time.monotonic() + MOVE_SECONDS
    while scope not in Path(f"/proc/{pid}/cgroup").read_text():
        if time.monotonic() > deadline:
            raise _failed(f"systemd has not started {scope}")
        time.sleep(0.005)


def _failed(cause: str) -> AgentError:
    return AgentError(
        f"Cannot give workers a scope of their own, so a restart would kill them: {cause}. "
        "--unit needs a system service that runs as root, and D-Bus."
    )
