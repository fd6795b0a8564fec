"""From an App's key or a token to the scale-set service's address and its own token."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, Self

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from yarl import URL

from agent.config import GitHub
from agent.forges.errors import ForgeAwayError, ForgeError
from agent.forges.github import wire
from agent.forges.github.transport import GitHubError, Transport
from agent.protocol.errors import UsageError

_TURNED_AWAY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_APP_RIGHTS = {
    "repos": "the repository permission 'Administration: Read and write'",
    "orgs": "the organisation permission 'Self-hosted runners: Read and write'",
}
_TOKEN_RIGHTS = {
    "repos": "the scope 'repo', or if it is fine-grained, 'Administration: Read and write'",
    "orgs": "the scope 'admin:org', or if it is fine-grained, 'Self-hosted runners: Read and "
    "write' and 'Administration: Read'",
    "enterprises": "the scope 'manage_runners:enterprise', which only a classic one can have",
}


class Scope(NamedTuple):
    """The repository, organisation or enterprise that the runners belong to."""

    api: URL
    kind: str  # as in the API's paths
    name: str

    @classmethod
    def of(cls, address: str) -> Self:
        url = URL(address)
        host = (url.host or "").removeprefix("www.")
        is_hosted = host == "github.com" or host.endswith(".ghe.com")
        api = url.origin().with_host(f"api.{host}") if is_hosted else url.origin() / "api/v3"
        owner, _, rest = (path := url.path.strip("/")).partition("/")
        if rest and owner.lower() == "enterprises":
            return cls(api, "enterprises", rest)
        return cls(api, "repos" if rest else "orgs", path)

    @property
    def url(self) -> URL:
        return self.api / self.kind / self.name


class Access(NamedTuple):
    url: URL
    token: str
    expires_at: float


def read_credential(settings: GitHub) -> str | RSAPrivateKey:
    """Read at each login, so that it can be replaced without a restart."""
    if not settings.key_file:
        assert settings.token_file
        token = _text("token_file", settings.token_file)
        if not (token.isascii() and token.isprintable() and token):
            raise UsageError(f"{settings.token_file} must hold a GitHub token, and nothing else.")
        return token
    try:
        key = load_pem_private_key(_text("key_file", settings.key_file).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise UsageError(
            f"github.key_file {settings.key_file} is not an App's private key. "
            "Use the .pem file from 'Generate a private key' on the App's page."
        )
    return key


def _text(setting: str, file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise UsageError(
            f"Cannot read github.{setting} {file}: {error.strerror}. "
            "Check the path, and that the hub's user may read it."
        ) from None


async def log_in(transport: Transport, settings: GitHub) -> Access:
    scope, token = Scope.of(settings.url or ""), read_credential(settings)
    if not isinstance(token, str):
        token = await _installation_token(transport, scope, str(settings.app_id), token)
    try:
        path = scope.url / "actions/runners/registration-token"
        pass_ = wire.read(wire.Token, await transport.send("POST", path, f"Bearer {token}")).token
    except GitHubError as error:
        raise ForgeError(f"{error} {_remedy(error.status, scope, settings)}") from None
    try:
        path = scope.api / "actions/runner-registration"
        body = {"url": settings.url, "runner_event": "register"}
        reply = await transport.send("POST", path, f"RemoteAuth {pass_}", body)
    except GitHubError as error:
        # A new registration token takes a moment to be known everywhere.
        raise ForgeAwayError(str(error)) if error.status in _TURNED_AWAY else error from None
    service = wire.read(wire.Service, reply)
    try:
        expiry = float(jwt.decode(service.token, options={"verify_signature": False})["exp"])
    except (jwt.InvalidTokenError, KeyError, TypeError, ValueError):
        raise ForgeAwayError("GitHub's token for its scale sets has no expiry.") from None
    return Access(URL(service.url), service.token, expiry)


async def _installation_token(
    transport: Transport, scope: Scope, app: str, key: RSAPrivateKey
) -> str:
    issued = int(time.time()) - 60  # in case our clock is ahead
    signed = "Bearer " + jwt.encode({"iss": app, "iat": issued, "exp": issued + 540}, key, "RS256")
    try:
        found = await transport.send("GET", scope.url / "installation", signed)
        path = scope.api / f"app/installations/{wire.read(wire.Named, found).id}/access_tokens"
        return wire.read(wire.Token, await transport.send("POST", path, signed)).token
    except GitHubError as error:
        remedy = f"Check github.url, and that the App is installed on {scope.name}."
        if error.status == HTTPStatus.UNAUTHORIZED:
            remedy = "Check github.app_id, that the key is that App's, and this machine's clock."
        raise ForgeError(f"{error} {remedy}") from None


def _remedy(status: int, scope: Scope, settings: GitHub) -> str:
    if settings.key_file:
        return f"Give the App {_APP_RIGHTS[scope.kind]}, and accept that in its installation."
    if status == HTTPStatus.UNAUTHORIZED:
        return "Put a token that has not expired in github.token_file."
    return f"Check github.url, and give the token {_TOKEN_RIGHTS[scope.kind]}."
