"""A host's metrics on their way to the hub, which serves them because the host has no open port."""

import gzip
import zlib
from typing import Self

from pydantic import ConfigDict, Field, field_validator

from agent.protocol.health import Telemetry
from agent.protocol.messages import Message

MAX_REPORT_BYTES = 256 << 10
MAX_TEXT_BYTES = 2 << 20
MAX_SEND_SECONDS = 300

_GZIP = 16 + zlib.MAX_WBITS


class MetricsReport(Message):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False)

    packed: bytes  # Prometheus's text, gzipped, which is how the hub stores and serves it
    telemetry: dict[str, Telemetry]  # by device, for `agent status`
    next_in_seconds: float = Field(gt=0, le=MAX_SEND_SECONDS)

    @classmethod
    def of(cls, text: bytes, telemetry: dict[str, Telemetry], next_in_seconds: float) -> Self:
        packed = gzip.compress(text, compresslevel=6)
        return cls(packed=packed, telemetry=telemetry, next_in_seconds=next_in_seconds)

    @field_validator("packed")
    @classmethod
    def _unpacks(cls, packed: bytes) -> bytes:
        stream = zlib.decompressobj(_GZIP)
        try:
            stream.decompress(packed, MAX_TEXT_BYTES)
        except zlib.error:
            raise ValueError("it is not gzip") from None
        if not stream.eof or stream.unused_data:
            raise ValueError(f"it must be one gzip stream, of at most {MAX_TEXT_BYTES:,} bytes")
        return packed
