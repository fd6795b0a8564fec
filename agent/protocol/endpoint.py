"""How a host or a client reaches a hub on another machine."""

import ssl
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agent.protocol.errors import UsageError


class Endpoint(NamedTuple):
    url: str  # with no trailing slash
    token: str
    tls: ssl.SSLContext | None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"}


def endpoint(url: str, token: str, ca_file: Path | None, tls_proxy: bool) -> Endpoint:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or parts.username:
        raise UsageError(f"hub.url is '{url}'. It must be like https://hub.example:8443.")
    if not (token.isascii() and token.isprintable() and token):
        raise UsageError("The token is empty or garbled. Get one with `agent token create`.")
    if parts.scheme == "https":
        try:
            return Endpoint(url.rstrip("/"), token, ssl.create_default_context(cafile=ca_file))
        except OSError as error:
            raise UsageError(f"Cannot use hub.ca_file {ca_file}: {error.strerror}.") from None
    if not (is_loopback(host) or tls_proxy):
        raise UsageError(
            f"hub.url is {url}, and tokens and secrets would cross the network in the clear. "
            "Use https, or set hub.tls_proxy if something else encrypts the way."
        )
    return Endpoint(url.rstrip("/"), token, None)


@cache  # a worker then has it from the daemon, even if systemd has since removed the file
def read_token(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise UsageError(
            f"Cannot read the hub's token from {file}: {error.strerror}. "
            "Run `agent join` or `agent login`, or set hub.token_file."
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
