"""Talks to a hub with the standard library alone, so that a command starts fast."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from agent.cli.options import config_file
from agent.protocol import places
from agent.protocol.errors import UnreachableError
from agent.protocol.http import error_for

SILENCE_SECONDS = 300


class _UnixConnection(HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("hub", blocksize=1 << 20)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(SILENCE_SECONDS)
        with places.socket_address(self._path) as address:
            self.sock.connect(address)


class Client:
    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self.socket = state_dir / places.SOCKET

    def answers(self) -> bool:
        with closing(_UnixConnection(self.socket)) as connection:
            try:
                connection.connect()
            except OSError:
                return False
        return True

    @contextmanager
    def request(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """`body` is an open file, or what to send as JSON."""
        data = body if body is None or hasattr(body, "read") else json.dumps(body).encode()
        with closing(_UnixConnection(self.socket)) as connection:
            with self._translated():
                connection.request(method, f"/v1{path}", data)
                response = connection.getresponse()
                if response.status >= 400:
                    raise error_for(response.status, response.read())
            yield response

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self.request(method, path, body) as response, self._translated():
            return json.load(response)

    def chunks(self, method: str, path: str, body: object = None) -> Iterator[bytes]:
        with self.request(method, path, body) as response:
            while True:
                with self._translated():
                    chunk = response.read1(1 << 20)
                if not chunk:
                    return
                yield chunk

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            from agent.config import load_settings

            load_settings(config_file())  # a misspelt setting may be why, and is a better answer
            raise UnreachableError(
                f"No agent answers at {self.socket}. Start one with `agent serve`, "
                "or set state_dir or hub.url to reach another."
            ) from error


def find_hub() -> Client:
    """Reads only the settings that locate the hub; validating them all would cost 0.3 s."""
    values = places.read_config(places.find_config(config_file()))
    if state_dir := os.environ.get("FLEET_STATE_DIR") or values.get("state_dir"):
        return Client(Path(str(state_dir)).expanduser().absolute())
    system = Client(places.SYSTEM_STATE)
    return system if system.answers() else Client(places.default_state_dir())
