"""A host as `agent status` shows it. The hub makes this, and so does a daemon without its hub."""

from collections.abc import Mapping
from typing import Any

from agent.protocol.health import Telemetry

Json = dict[str, Any]

MAX_WAITING_SHOWN = 200  # queued jobs in a status, and as many blocked ones
NOWHERE = "no host can run it. "  # begins the reason of a job that waits in vain


def host_view(name: str, state: str, reason: str | None, registration: Json, status: Json) -> Json:
    inventory = dict(registration["inventory"])
    devices = [
        device | status["devices"].get(device["id"], {}) for device in inventory.pop("devices")
    ]
    about = {key: registration[key] for key in ("version", "labels", "max_jobs")}
    host = {"name": name, "state": state, "reason": reason, **about, **inventory}
    return {"host": host, "devices": devices}


def telemetry_view(telemetry: Mapping[str, Telemetry]) -> Json:
    """By device, without what the hardware does not give."""
    return {
        id: {name: value for name, value in vars(sample).items() if value is not None}
        for id, sample in telemetry.items()
    }


def add_telemetry(view: Json, by_device: Json) -> Json:
    for device in view["devices"]:
        device["telemetry"] = by_device.get(device["id"], {})
    return view
