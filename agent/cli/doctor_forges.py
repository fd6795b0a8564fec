"""The doctor's checks of forges. They are here since a host's code may not import a hub's."""

from collections.abc import AsyncIterator
from functools import partial
from importlib import import_module

from agent.config import Settings
from agent.host.doctor.findings import Check, Finding, ok, warning


def forge_checks(settings: Settings) -> dict[str, Check]:
    urls = {"github": settings.github.url, "gitea": settings.gitea.url}
    return {forge: partial(_check, forge) for forge, url in urls.items() if url}


async def _check(forge: str, settings: Settings) -> AsyncIterator[Finding]:
    async for message, remedy in import_module(f"agent.forges.{forge}.diagnosis").diagnose(
        settings
    ):
        yield warning(message, remedy) if remedy else ok(message)
