"""A daemon is running here, and takes jobs."""

from collections.abc import AsyncIterator

from agent import uplink
from agent.config import Hub, Settings
from agent.host.doctor.findings import Finding, Level, explained, ok, warning
from agent.protocol.errors import UnreachableError


async def check(settings: Settings) -> AsyncIterator[Finding]:
    try:
        # With no hub in the settings, the uplink leads to the socket in state_dir.
        async with uplink.connect(settings.model_copy(update={"hub": Hub()})) as daemon:
            host = (await daemon.call("GET", "/status"))["host"]
    except (UnreachableError, OSError):
        yield warning(
            f"No daemon is running in {settings.state_dir}.",
            "Start it with `systemctl start fleet-agent` or `agent serve`. `agent run` needs none.",
        )
        return
    if host["state"] == "ready":
        yield ok(f"{host['name']} runs version {host['version']}, and takes jobs.")
    else:
        remedy = "Run `agent undrain`." if host["state"] == "drained" else "See the other findings."
        yield warning(f"{host['name']} is {host['state']}: {host['reason']}", remedy)
    for note in host["notes"]:
        yield explained(Level.WARNING, note, "If it should serve jobs, see docs/devices.md.")
