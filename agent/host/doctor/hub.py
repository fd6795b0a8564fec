"""The hub answers, knows this host, and agrees with its clock."""

import asyncio
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from agent import uplink
from agent.config import Settings
from agent.host.doctor.findings import Finding, Level, error, ok, warning
from agent.protocol.callers import Role
from agent.protocol.errors import AgentError, UnreachableError
from agent.protocol.http import RefusedError
from agent.protocol.units import duration

ANSWER_SECONDS = 10
NOTICEABLE_SKEW_SECONDS = 2
HARMFUL_SKEW_SECONDS = 60  # a forge's signed tokens allow about this much

_JOIN = "Make a token with `agent token join` on the hub, and run `agent join` here."


async def check(settings: Settings) -> AsyncIterator[Finding]:
    url, name = settings.hub.url, settings.host.name
    if not url:
        yield ok("It is embedded in the daemon, as hub.url is not set.")
        return
    try:
        caller = await _whoami(settings)
    except UnreachableError as failure:
        setting = "hub.ca_file" if "CERTIFICATE" in str(failure) else "hub.url"
        yield error(f"{url}: {failure}", f"Check {setting}, the network, and that the hub runs.")
    except RefusedError as failure:
        if failure.status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise
        yield error(f"{url} turns this host's token away: {failure}", _JOIN)
    else:
        if caller["role"] == Role.ADMIN or (caller["role"], caller["name"]) == (Role.HOST, name):
            yield ok(f"{url} answers, and lets this host be {name}.")
        else:
            whose = f"the {caller['role']} '{caller['name']}'"
            yield error(f"The token is that of {whose}, and not of the host '{name}'.", _JOIN)


async def check_clock(settings: Settings) -> AsyncIterator[Finding]:
    if not settings.hub.url:
        yield ok("The embedded hub has the same one.")
        return
    try:
        before, theirs, after = time.time(), (await _whoami(settings))["time"], time.time()
    except AgentError:
        yield warning("It was not compared with the hub's.", "See the hub's finding.")
    else:
        yield judge_clock(before, theirs, after)


def judge_clock(before: float, theirs: float, after: float) -> Finding:
    """The hub read its clock between two readings of ours, so a slow answer is not skew."""
    skew = max(before - theirs, theirs - after)
    if skew < NOTICEABLE_SKEW_SECONDS:
        return ok("It agrees with the hub's.")
    return Finding(
        Level.ERROR if skew > HARMFUL_SKEW_SECONDS else Level.WARNING,
        f"It is {duration(skew)} {'behind' if theirs > after else 'ahead of'} the hub's.",
        "Run `timedatectl set-ntp true` here and on the hub.",
    )


async def _whoami(settings: Settings) -> Any:
    try:
        async with asyncio.timeout(ANSWER_SECONDS), uplink.connect(settings) as hub:
            return await hub.call("GET", "/whoami")
    except TimeoutError:
        raise UnreachableError(f"There was no answer within {ANSWER_SECONDS} s.") from None
