"""Talks to a hub with the standard library alone, so that a command starts fast."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from agent.cli.options import config_file
from agent.protocol import places
from agent.protocol.endpoint import Endpoint, endpoint, read_token
from agent.protocol.errors import UnreachableError
from agent.protocol.http import error_for

CONNECT_SECONDS = 10
SILENCE_SECONDS = 300


class Client:
    """Reaches `remote` if there is one, and otherwise the socket in `state_dir`."""

    def __init__(self, state_dir: Path, remote: Endpoint | None = None) -> None:
        self.state_dir = state_dir
        self.socket = state_dir / places.SOCKET
        self.remote = remote
        self.url = urlsplit(remote.url if remote else "http://hub")
        self.headers = remote.headers if remote else {}

    def connect(self) -> "socket.socket":
        """With no TLS on it yet."""
        if self.remote:
            port = self.url.port or (443 if self.remote.tls else 80)
            link = socket.create_connection((self.url.hostname, port), CONNECT_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        else:
            with (
                places.socket_address(self.socket) as address,
                socket.socket(socket.AF_UNIX) as new,
            ):
                new.connect(address)
                link = new.dup()
        link.settimeout(SILENCE_SECONDS)
        return link

    def answers(self) -> bool:
        try:
            self.connect().close()
        except OSError:
            return False
        return True

    @contextmanager
    def request(self, method: str, path: str, body: Any = None) -> Iterator[HTTPResponse]:
        """`body` is an open file, or what to send as JSON."""
        data = body if body is None or hasattr(body, "read") else json.dumps(body).encode()
        with closing(HTTPConnection(self.url.netloc, blocksize=1 << 20)) as connection:
            with self.translated():
                connection.sock = self.connect()
                if tls := self.remote and self.remote.tls:
                    connection.sock = tls.wrap_socket(
                        connection.sock, server_hostname=self.url.hostname
                    )
                connection.request(method, f"{self.url.path}/v1{path}", data, self.headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise error_for(response.status, response.read())
            yield response

    def call(self, method: str, path: str, body: Any = None) -> Any:
        with self.request(method, path, body) as response, self.translated():
            try:
                return json.load(response)
            except ValueError:
                raise error_for(response.status, b"") from None

    def chunks(self, method: str, path: str, body: Any = None) -> Iterator[bytes]:
        with self.request(method, path, body) as response:
            while True:
                with self.translated():
                    chunk = response.read1(1 << 20)
                if not chunk:
                    return
                yield chunk

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            _check_settings()  # a misspelt one may be why, and is the better answer
            if not self.remote:
                raise UnreachableError(
                    f"No agent answers at {self.socket}. Start one with `agent serve`, "
                    "or set state_dir or hub.url to reach another."
                ) from error
            hint = "hub.ca_file" if "CERTIFICATE" in str(error) else "hub.url"
            raise UnreachableError(
                f"Cannot reach the hub at {self.remote.url}: {error}. Check {hint}."
            ) from error


def find_hub(*, prefer_daemon: bool = False) -> Client:
    """Reads only the settings that locate the hub; validating them all would cost 0.3 s.

    `prefer_daemon` is for what this machine's daemon can answer even if it has joined a hub.
    """
    values = places.read_config(places.find_config(config_file()))
    table = values.get("hub")

    def hub(key: str) -> str:
        in_file = table.get(key, "") if isinstance(table, dict) else ""
        return os.environ.get(f"FLEET_HUB__{key.upper()}", str(in_file))

    if state_dir := os.environ.get("FLEET_STATE_DIR") or values.get("state_dir"):
        local = Client(_path(str(state_dir)))
    elif not (local := Client(places.SYSTEM_STATE)).answers():
        local = Client(places.default_state_dir())
    # A machine whose settings have a hub listen is the hub's own, where the socket needs no token.
    if not hub("url") or ((prefer_daemon or hub("listen")) and local.answers()):
        return local
    token_file = _path(hub("token_file")) if hub("token_file") else local.state_dir / places.TOKEN
    ca_file = _path(hub("ca_file")) if hub("ca_file") else None
    proxied = hub("tls_proxy").lower() in ("true", "1")
    return Client(local.state_dir, endpoint(hub("url"), read_token(token_file), ca_file, proxied))


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _check_settings() -> None:
    if not click.get_current_context(silent=True):  # only the command's own thread knows --config
        return
    from agent.config import load_settings

    if (file := places.find_config(config_file())) and file.exists():
        load_settings(file)
