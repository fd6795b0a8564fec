"""The connectors that a hub's settings ask for. A hub with none never imports their code."""

from collections.abc import Coroutine
from typing import Any

from agent.hub.hub import Hub


def loops(hub: Hub) -> list[Coroutine[Any, Any, None]]:
    found: list[Coroutine[Any, Any, None]] = []
    return found
