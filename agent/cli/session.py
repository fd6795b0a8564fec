"""The client's end of a session: joins files, a socket or the terminal to a process in a job."""

import json
import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from agent.cli import text
from agent.cli.client import Client
from agent.cli.text import Json
from agent.protocol.errors import AgentError, UnreachableError
from agent.protocol.http import error_for
from agent.protocol.sessions import CHUNK_BYTES, Tag, tagged


def in_terminal(client: Client, job: str, request: Json) -> Json:
    """With the local terminal raw, so that every key is the job's."""
    request = request | {"size": _size(), "term": os.environ.get("TERM") or "xterm"}
    with _link(client, job, request) as link, ExitStack() as stack:
        saved = termios.tcgetattr(0)

        def started() -> None:
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, saved)
            tty.setraw(0, termios.TCSANOW)  # keeps what was typed ahead

        def resized(*_: object) -> None:
            message = tagged(Tag.RESIZE, json.dumps(_size()).encode())
            threading.Thread(target=_send, args=(link, message), daemon=True).start()

        stack.enter_context(_handling(signal.SIGWINCH, resized))
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.enter_context(_handling(number, lambda number, _: sys.exit(128 + number)))
        screen = _Screen()
        stack.callback(screen.restore)
        return _converse(link, job, 0, screen.write, started)


def with_files(client: Client, job: str, request: Json, source: int | None, sink: int) -> Json:
    with _link(client, job, request) as link:
        return _converse(link, job, source, lambda data: _write(sink, data), lambda: None)


@contextmanager
def _link(client: Client, job: str, request: Json) -> Iterator[ClientConnection]:
    text.require_utf8(request)
    tls = client.remote.tls if client.remote else None
    address = (
        f"{'wss' if tls else 'ws'}://{client.url.netloc}{client.url.path}/v1/jobs/{job}/session"
    )
    with client.translated():
        try:
            link = connect(
                address,
                sock=client.connect(),
                ssl=tls,
                additional_headers=client.headers,
                compression=None,
                close_timeout=1,
                ping_timeout=None,  # a reply can be stuck behind output that we have not yet read
            )
        except InvalidStatus as error:
            raise error_for(error.response.status_code, bytes(error.response.body)) from None
        except WebSocketException as error:
            raise ConnectionError(error) from error
    with link:
        _send(link, json.dumps(request).encode())
        yield link


def _converse(
    link: ClientConnection,
    job: str,
    source: int | None,
    output: Callable[[bytes], None],
    started: Callable[[], None],
) -> Json:
    """Returns how the session ended."""
    with ExitStack() as stack, suppress(ConnectionClosed):
        for message in link:
            assert isinstance(message, bytes)
            match message[0], message[1:]:
                case Tag.READY, _:
                    started()
                    stack.enter_context(_feeding(link, source))
                case Tag.DATA, data:
                    output(data)
                case Tag.ERRORS, data:
                    _write(2, data)
                case Tag.NOTICE, data:
                    notice = text.printable(data.decode(), keep="\n\t")
                    _write(2, f"\n{notice}\n".replace("\n", "\r\n").encode())
                case Tag.EXIT, data:
                    ending: Json = json.loads(data)
                    if "error" in ending:
                        error = AgentError(ending["error"])
                        error.exit_status = ending["status"]
                        raise error
                    return ending
    raise UnreachableError(f"The link dropped. A halt waits for your return: agent attach {job}")


@contextmanager
def _feeding(link: ClientConnection, source: int | None) -> Iterator[None]:
    """The thread is told to stop, or it would take the first keys of the next session."""
    stopped, stop = os.pipe()

    def feed() -> None:
        with suppress(OSError):
            while source is not None and stopped not in select.select([source, stopped], [], [])[0]:
                if not (data := os.read(source, CHUNK_BYTES)) or not _send(
                    link, tagged(Tag.DATA, data)
                ):
                    break
        os.close(stopped)
        _send(link, tagged(Tag.END_OF_INPUT))

    threading.Thread(target=feed, daemon=True).start()
    try:
        yield
    finally:
        os.close(stop)


def _send(link: ClientConnection, message: bytes) -> bool:
    try:
        link.send(message)
    except ConnectionClosed:
        return False
    return True


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


class _Screen:
    """Undoes what a full-screen program leaves behind when its session ends under it."""

    _ENTER, _LEAVE = b"\x1b[?1049h", b"\x1b[?1049l"
    # Plain text, a visible cursor, normal keys, and no reports of the mouse or of pastes.
    _MODES = b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000;1002;1003;1006l\x1b[?2004l"

    def __init__(self) -> None:
        self._is_alternate = False
        self._tail = b""

    def write(self, data: bytes) -> None:
        seen = self._tail + data
        if (entered := seen.rfind(self._ENTER)) != (left := seen.rfind(self._LEAVE)):
            self._is_alternate = entered > left
        self._tail = seen[-len(self._ENTER) :]
        _write(1, data)

    def restore(self) -> None:
        if self._tail:
            with suppress(OSError):
                newline = b"" if self._tail.endswith(b"\n") else b"\r\n"
                _write(1, self._LEAVE * self._is_alternate + self._MODES + newline)


@contextmanager
def _handling(number: int, handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80
