"""Puts the parts together, and keeps one listener for each profile."""

import asyncio
from functools import partial

from agent.forges.forge import Forge, served
from agent.forges.github.client import Client, connect
from agent.forges.github.ledger import Ledger
from agent.forges.github.listener import Listener
from agent.forges.github.registrar import Registrar
from agent.forges.github.scaler import Scaler
from agent.forges.github.scaling import labels_of
from agent.forges.github.transport import FORGE
from agent.hub.api.runners import answered_by
from agent.hub.hub import Hub
from agent.protocol.waiting import first_of

RELOAD_SECONDS = 1


async def serve(hub: Hub) -> None:
    forge = Forge(FORGE, hub)
    ledger = Ledger(forge)
    async with connect(hub.settings.github) as client:
        with answered_by(hub, Registrar(forge, ledger, client)):
            await forge.lead(partial(_lead, forge, ledger, client))


async def _lead(forge: Forge, ledger: Ledger, client: Client) -> None:
    def wanted() -> list[list[str]]:
        profiles = served(FORGE, forge.hub.planner.profiles)
        return [labels_of(name, profile) for name, profile in profiles.items()]

    async def reloaded(sets: list[list[str]]) -> None:
        while wanted() == sets:
            await asyncio.sleep(RELOAD_SECONDS)

    while True:
        sets, scaler = wanted(), Scaler(forge, ledger, client)
        listeners = (Listener(forge, ledger, client, scaler, labels).run() for labels in sets)
        await first_of(scaler.run(), reloaded(sets), *listeners)
