"""A host as `agent status` shows it. The hub makes this, and so does a daemon without its hub."""

from typing import Any

Json = dict[str, Any]


def host_view(name: str, state: str, reason: str | None, registration: Json, status: Json) -> Json:
    inventory = dict(registration["inventory"])
    devices = [
        device | status["devices"].get(device["id"], {}) for device in inventory.pop("devices")
    ]
    about = {key: registration[key] for key in ("version", "labels", "max_jobs")}
    host = {"name": name, "state": state, "reason": reason, **about, **inventory}
    return {"host": host, "devices": devices}
