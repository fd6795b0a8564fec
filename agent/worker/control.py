"""The worker's end of its socket to the daemon, which may go away and come back.

Both ways it carries lines of JSON: `Instruction`s in, and `Progress` out. An empty line out means
that the spool has grown.
"""

import asyncio
import socket
from contextlib import suppress

from agent.protocol.messages import Instruction, Progress

MAX_LINE_BYTES = 64 << 20


class Control:
    def __init__(self) -> None:
        self.instructions: asyncio.Queue[Instruction | None] = asyncio.Queue()  # None: it left
        self._progress = Progress()
        self._daemon: asyncio.StreamWriter | None = None

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_unix_server(self._serve, sock=listener, limit=MAX_LINE_BYTES)

    def report(self, progress: Progress) -> None:
        self._progress = progress
        self._send_progress()

    def spool_grew(self) -> None:
        # One unread line is enough, and a stalled daemon must not make us buffer millions.
        if self._daemon and not self._daemon.transport.get_write_buffer_size():
            self._send(b"")

    def _send_progress(self) -> None:
        self._send(self._progress.model_dump_json().encode())

    def _send(self, line: bytes) -> None:
        if self._daemon and not self._daemon.is_closing():
            self._daemon.write(line + b"\n")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._daemon = writer
        self._send_progress()
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                line = await reader.readuntil()
                self.instructions.put_nowait(Instruction.model_validate_json(line))
        writer.close()
        self.instructions.put_nowait(None)
