"""How errors cross the hub's API: an HTTP status, and a message that is ready for a person."""

import json

from agent.protocol.errors import AgentError, UnreachableError, UsageError


class RefusedError(UsageError):
    """The hub understood a request and will not do it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_for(status: int, body: bytes) -> AgentError:
    try:
        message = str(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError):
        return UnreachableError(f"The answer was HTTP {status}, and not from a hub. Check hub.url.")
    return UnreachableError(message) if status >= 500 else RefusedError(status, message)
