"""The routes that a runner job's worker uses. GitHub's connector answers them."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Protocol

from agent.hub.api.routing import Call, Routes
from agent.hub.hub import Hub
from agent.hub.rows import Attempt, current_attempt
from agent.protocol.callers import Role
from agent.protocol.errors import UnreachableError
from agent.protocol.http import RefusedError
from agent.protocol.runner import RunnerConfig, TakenJob


class Registrar(Protocol):
    async def register(self, attempt: Attempt) -> RunnerConfig: ...

    async def admit(self, attempt: Attempt, job: TakenJob) -> None: ...


routes = Routes()
_registrars: dict[Hub, Registrar] = {}


@contextmanager
def answered_by(hub: Hub, registrar: Registrar) -> Iterator[None]:
    _registrars[hub] = registrar
    try:
        yield
    finally:
        del _registrars[hub]


async def _registrar(call: Call) -> Registrar:
    if registrar := _registrars.get(call.hub):
        return registrar
    await call.hub.db.read(current_attempt, call.attempt, lock=False)
    if call.hub.settings.github.url:
        raise UnreachableError("The hub is starting or stopping.")
    raise RefusedError(HTTPStatus.NOT_FOUND, "This hub has no github.url. Every hub needs it.")


@routes.add("POST", "/attempts/{ticket}/runner", Role.HOST)
async def register(call: Call) -> RunnerConfig:
    return await (await _registrar(call)).register(call.attempt)


@routes.add("PUT", "/attempts/{ticket}/runner", Role.HOST)
async def admit(call: Call) -> None:
    await (await _registrar(call)).admit(call.attempt, await call.body(TakenJob))
