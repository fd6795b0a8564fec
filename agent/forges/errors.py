"""A forge's failures: how they are counted, and when a call is made again."""

import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import structlog
import tenacity
from prometheus_client import Counter

from agent.hub.metrics import REGISTRY
from agent.protocol.errors import AgentError

T = TypeVar("T")
log = structlog.get_logger()

MAX_RETRY_AFTER_SECONDS = 3600
ERRORS = Counter(
    "fleet_forge_errors", "Calls to a forge that failed.", ["forge"], registry=REGISTRY
)


class ForgeError(AgentError):
    """The forge refused, and would again."""


class ForgeAwayError(ForgeError):
    """It does not answer, or has asked us to come back later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the header asks for, as a number or a date. 0 if it does not."""
    text = headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdecimal():
        return min(float(text), MAX_RETRY_AFTER_SECONDS)
    date = parsedate_tz(text)
    return min(max(0, mktime_tz(date) - time.time()), MAX_RETRY_AFTER_SECONDS) if date else 0


async def retrying(
    forge: str,
    call: Callable[[], Awaitable[T]],
    *,
    attempts: int | None = None,
    max_pause: float = 30,
) -> T:
    """Repeats `call` while the forge is away; by default for ever. Counts each `ForgeError`."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=max_pause)

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, ForgeAwayError)
        if state.attempt_number == 1:
            log.warning("forge_unreachable", forge=forge, error=str(error))
        return error.retry_after + backoff(state)

    async def attempt() -> T:
        with ERRORS.labels(forge).count_exceptions(ForgeError):
            return await call()

    policy = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(ForgeAwayError),
        wait=pause,
        stop=tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never,
        reraise=True,
    )
    return await policy(attempt)
