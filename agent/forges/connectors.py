"""The connectors that a hub's settings ask for. A hub with none never imports their code."""

from collections.abc import Coroutine
from typing import Any

from agent.hub.hub import Hub


def loops(hub: Hub) -> list[Coroutine[Any, Any, None]]:
    found: list[Coroutine[Any, Any, None]] = []
    if hub.settings.gitea.url:
        from agent.forges.gitea import connector as gitea

        found.append(gitea.serve(hub))
    if hub.settings.github.url:
        from agent.forges.github import connector as github

        found.append(github.serve(hub))
    return found
