"""Retries, and what a server asks of them."""

import asyncio
import time
from email.utils import formatdate

import pytest

from agent.forges.errors import ForgeAwayError, ForgeError, retry_after, retrying
from agent.hub.metrics import REGISTRY


@pytest.mark.parametrize(
    ("text", "seconds"), [("7", 7), ("", 0), ("soon", 0), ("-1", 0), ("9" * 400, 3600)]
)
def test_retry_after_in_seconds(text, seconds):
    assert retry_after({"Retry-After": text}) == seconds


def test_retry_after_as_a_date():
    assert 500 < retry_after({"Retry-After": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert retry_after({"Retry-After": formatdate(0, usegmt=True)}) == 0


async def test_only_what_may_pass_is_retried_and_no_sooner_than_asked(monkeypatch):
    errors, pauses = [ForgeError("no"), ForgeAwayError("later", 120), ForgeAwayError("away")], []

    async def call():
        raise errors.pop()

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(ForgeError, match="no"):
        await retrying("retried", call)
    assert [int(pause) for pause in pauses] == [0, 120]
    assert REGISTRY.get_sample_value("fleet_forge_errors_total", {"forge": "retried"}) == 3
