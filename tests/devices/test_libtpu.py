import asyncio

import pytest

from agent.devices import libtpu
from agent.protocol.health import Telemetry
from tests.support.libtpu import DUTY_CYCLE, MEMORY_USED, libtpu_server


@pytest.fixture
def ask(monkeypatch):
    async def ask(port, chips=2, seconds=30):
        monkeypatch.setattr(libtpu, "PORT", port)
        return await libtpu.chip_telemetry("127.0.0.1", chips, seconds)

    return ask


async def test_values_are_ordered_by_device_and_summed_by_chip(ask):
    metrics = {DUTY_CYCLE: {12: 0.0, 8: 87.5}, MEMORY_USED: {13: 0, 8: 30 << 30, 9: 1, 12: 300}}
    with libtpu_server("127.0.0.1:0", metrics) as port:
        assert await ask(port) == [
            Telemetry(utilization=0.875, memory_used_bytes=(30 << 30) + 1),
            Telemetry(utilization=0, memory_used_bytes=300),
        ]
    assert await ask(port) is None


async def test_a_metric_that_is_missing_or_fits_no_chip_is_absent(ask):
    with libtpu_server("127.0.0.1:0", {MEMORY_USED: {0: 1, 1: 2, 2: 3}}) as port:
        assert await ask(port) == [Telemetry()] * 2


@pytest.mark.parametrize(
    "values", [{0: float("nan")}, {0: -1}, dict.fromkeys(range(4000), 1)], ids=["nan", "-1", "long"]
)
async def test_nonsense_is_dropped(ask, values):
    with libtpu_server("127.0.0.1:0", {DUTY_CYCLE: values}) as port:
        assert await ask(port, chips=1) is None


@pytest.mark.parametrize(
    "reply", [b"", b"HTTP/1.1 200 OK\r\n\r\n", b"\0\0\7\0\1\0\0\0\1.....\xff\xff"]
)
async def test_another_server_on_the_port_is_given_up_on(ask, reply):
    writers = []

    def serve(reader, writer):
        writers.append(writer)
        writer.write(reply)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        assert await ask(server.sockets[0].getsockname()[1], seconds=0.2) is None
        for writer in writers:
            writer.close()
