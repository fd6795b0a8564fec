"""Carries a session's messages between its two ends, which may have reached different hubs.

Each end has a mailbox. A message to one on another hub goes through the database, encrypted, so
hubs need no route to each other. Every message is acknowledged once it has been passed on, which
bounds what a slow reader makes us hold.

The database loses what is on its way when it restarts. So each letter counts the messages that its
sender has sent and has passed on, and a session that misses a message ends there.
"""

import asyncio
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

from agent.hub.store.database import Database
from agent.hub.vault import Vault

Side = Literal["client", "worker"]

WINDOW = 16
PING_SECONDS = 5
SILENCE_SECONDS = 20  # the other end's hub has gone
_DATA, _PING, _CLOSE = range(3)
_HEADER = struct.Struct("!BQQ")  # kind, messages sent before this, messages passed on


class Line:
    """One end of a session."""

    def __init__(self, relay: "Relay", peer: bytes) -> None:
        self._relay = relay
        self._peer = peer
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._credit = asyncio.Semaphore(WINDOW)
        self._timer: asyncio.TimerHandle | None = None
        self._silent_pings = 0
        self._sent = self._acknowledged = self._received = self._passed_on = 0

    async def send(self, message: bytes) -> None:
        await self._credit.acquire()
        self._post(_DATA, message)
        self._sent += 1

    async def messages(self) -> AsyncIterator[bytes]:
        """Until the other end closes, or is lost."""
        while (message := await self._inbox.get()) is not None:
            yield message
            self._passed_on += 1
            self._post(_PING)

    def receive(self, letter: bytes) -> None:
        kind, sent, passed_on = _HEADER.unpack_from(letter)
        self._silent_pings = 0
        while self._acknowledged < passed_on:
            self._acknowledged += 1
            self._credit.release()
        if kind == _CLOSE or sent != self._received:
            self._inbox.put_nowait(None)
        elif kind == _DATA:
            self._received += 1
            self._inbox.put_nowait(letter[_HEADER.size :])

    def ping(self) -> None:
        self._silent_pings += 1
        if self._silent_pings * PING_SECONDS > SILENCE_SECONDS:
            self._inbox.put_nowait(None)
        self._post(_PING)
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self.ping)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._post(_CLOSE)

    def _post(self, kind: int, message: bytes = b"") -> None:
        self._relay.deliver(self._peer, _HEADER.pack(kind, self._sent, self._passed_on) + message)


class Relay:
    def __init__(self, db: Database, vault: Vault) -> None:
        self._db = db
        self._vault = vault
        self._lines: dict[bytes, Line] = {}
        db.on_letter = self._on_letter

    @contextmanager
    def line(self, session: str, side: Side) -> Iterator[Line]:
        other = "worker" if side == "client" else "client"
        address = f"{session}:{side}".encode()
        self._lines[address] = line = Line(self, f"{session}:{other}".encode())
        try:
            line.ping()
            yield line
        finally:
            del self._lines[address]
            line.close()

    def deliver(self, address: bytes, letter: bytes) -> None:
        if line := self._lines.get(address):
            line.receive(letter)
        else:
            self._db.post(address + b" " + self._vault.encrypt(letter))

    def _on_letter(self, posted: bytes) -> None:
        address, _, sealed = posted.partition(b" ")
        if line := self._lines.get(address):
            line.receive(self._vault.decrypt(sealed))
