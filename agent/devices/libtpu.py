"""Duty cycle and HBM use, which a TPU gives only through the gRPC server in the job's libtpu.

grpcio is a large native library with threads of its own, and we make one call. So this speaks the
little of HTTP/2 and protobuf that the call takes. The server is the job's, and is not trusted.
"""

import asyncio
import struct
from collections.abc import Iterator
from math import isfinite
from statistics import fmean

from agent.protocol.health import Telemetry

PORT = 8431

_DUTY_CYCLE = b"tpu.runtime.tensorcore.dutycycle.percent"
_MEMORY_USED = b"tpu.runtime.hbm.memory.usage.bytes"
_HEADERS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric",
    b":authority": b"localhost",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADER_BLOCK, _RESET, _SETTINGS, _GO_AWAY = 0, 1, 3, 4, 7
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_MAX_BYTES = 1 << 15  # a hundred times what eight chips need, and within HTTP/2's first window
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


async def chip_telemetry(host: str, chips: int, seconds: float) -> list[Telemetry] | None:
    """In the order of libtpu's device ids. None if nothing that makes sense answers in time."""
    try:
        async with asyncio.timeout(seconds):
            duty = _per_chip(await _call(host, _DUTY_CYCLE), chips)
            memory = _per_chip(await _call(host, _MEMORY_USED), chips)
    except (OSError, EOFError, ValueError, struct.error):
        return None
    return [
        Telemetry(
            utilization=min(fmean(percents) / 100, 1) if percents else None,
            memory_used_bytes=int(sum(used)) if used else None,
        )
        for percents, used in zip(duty, memory, strict=True)
    ]


def _per_chip(response: bytes, chips: int) -> list[list[float]]:
    """A chip that is two devices has two values."""
    by_device = {}
    for number, metric in _fields(_field(response, 1)):
        if number == 3:
            gauge = dict(_fields(_field(metric, 3)))
            value = struct.unpack("<d", gauge[1])[0] if 1 in gauge else _integer(gauge.get(2, b""))
            if not (isfinite(value) and 0 <= value < 1 << 50):
                raise ValueError("not a measurement")
            by_device[_integer(_field(_field(_field(metric, 1), 2), 3))] = value
    values = [by_device[device] for device in sorted(by_device)]
    each = 0 if len(values) % chips else len(values) // chips
    return [values[chip * each : (chip + 1) * each] for chip in range(chips)]


async def _call(host: str, metric: bytes) -> bytes:
    request = b"\x0a" + _prefixed(metric)
    headers = b"".join(b"\0" + _prefixed(k) + _prefixed(v) for k, v in _HEADERS.items())
    reader, writer = await asyncio.open_connection(host, PORT)
    try:
        writer.write(
            _PREFACE
            + _frame(_SETTINGS, 0, 0)
            + _frame(_HEADER_BLOCK, _END_HEADERS, 1, headers)
            + _frame(_DATA, _END_STREAM, 1, struct.pack(">?I", False, len(request)) + request)
        )
        body, received = b"", 0
        while True:
            head = await reader.readexactly(9)
            size, kind, flags = int.from_bytes(head[:3]), head[3], head[4]
            if (received := received + len(head) + size) > _MAX_BYTES or kind in (_RESET, _GO_AWAY):
                raise ValueError("no answer")
            payload = await reader.readexactly(size)
            if kind == _SETTINGS and not flags & _ACK:
                writer.write(_frame(_SETTINGS, _ACK, 0))
            if kind == _DATA:
                body += payload
            if kind in (_DATA, _HEADER_BLOCK) and flags & _END_STREAM:
                return body[5:]  # a call that failed has no body, so its status need not be read
    finally:
        writer.transport.abort()


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _prefixed(text: bytes) -> bytes:
    """Below 127 bytes, HPACK and protobuf write a length alike."""
    return bytes([len(text)]) + text


def _field(message: bytes, number: int) -> bytes:
    return dict(_fields(message)).get(number, b"")


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        start = _varint_end(message, at)
        number, kind = divmod(_integer(message[at:start]), 8)
        if kind == _VARINT:
            at = _varint_end(message, start)
        elif kind == _BYTES:
            end = _varint_end(message, start)
            start, at = end, end + _integer(message[start:end])
        elif kind in (_FIXED64, _FIXED32):
            at = start + (8 if kind == _FIXED64 else 4)
        else:
            raise ValueError("not protobuf")
        yield number, message[start:at]


def _varint_end(message: bytes, start: int) -> int:
    for end, byte in enumerate(message[start : start + 10], start + 1):
        if byte < 0x80:
            return end
    raise ValueError("not protobuf")


def _integer(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint[:10]))
