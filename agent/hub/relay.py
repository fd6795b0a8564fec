"""Carries a session's messages between its two ends, which may have reached different hubs.

Each end has a mailbox. A message to one on another hub goes through the database, encrypted, so
hubs need no route to each other. Every message is acknowledged once it has been passed on, which
bounds what a slow reader makes us hold.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

from agent.hub.store.database import Database
from agent.hub.vault import Vault

Side = Literal["client", "worker"]

WINDOW = 16
PING_SECONDS = 5
SILENCE_SECONDS = 20  # the other end's hub has gone
_DATA, _ACK, _PING, _CLOSE = b"D", b"A", b"P", b"C"


class Line:
    """One end of a session."""

    def __init__(self, relay: "Relay", peer: bytes) -> None:
        self._relay = relay
        self._peer = peer
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._credit = asyncio.Semaphore(WINDOW)
        self._timer: asyncio.TimerHandle | None = None
        self._silent_pings = 0

    async def send(self, message: bytes) -> None:
        await self._credit.acquire()
        self._relay.deliver(self._peer, _DATA + message)

    async def messages(self) -> AsyncIterator[bytes]:
        """Until the other end closes."""
        while (message := await self._inbox.get()) is not None:
            yield message
            self._relay.deliver(self._peer, _ACK)

    def receive(self, letter: bytes) -> None:
        self._silent_pings = 0
        if letter == _ACK:
            self._credit.release()
        elif letter != _PING:
            self._inbox.put_nowait(None if letter == _CLOSE else letter[1:])

    def ping(self) -> None:
        self._silent_pings += 1
        if self._silent_pings * PING_SECONDS > SILENCE_SECONDS:
            self._inbox.put_nowait(None)
        self._relay.deliver(self._peer, _PING)
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self.ping)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._relay.deliver(self._peer, _CLOSE)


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
