"""Addresses, credentials and rate limits, and what the doctor says of them."""

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from pydantic import ValidationError
from yarl import URL

from agent.config import GitHub, Settings
from agent.forges.github.client import connect, service_url
from agent.forges.github.diagnosis import diagnose
from agent.forges.github.login import Scope
from agent.forges.github.transport import GitHubError, rate_limit
from agent.protocol.errors import AgentError
from tests.support.github_server import SCOPES, TOKEN, app_key, pem


async def findings(section, **profiles):
    return [found async for found in diagnose(Settings(github=section, profiles=profiles))]


@pytest.mark.parametrize(
    ("address", "api"),
    [
        ("https://github.com/acme/", "https://api.github.com/orgs/acme"),
        ("https://WWW.GitHub.com/acme/iree.git", "https://api.github.com/repos/acme/iree"),
        ("https://github.com/Enterprises/big", "https://api.github.com/enterprises/big"),
        ("https://big.ghe.com/acme", "https://api.big.ghe.com/orgs/acme"),
        ("https://www.git.example:8443/acme", "https://www.git.example:8443/api/v3/orgs/acme"),
    ],
)
def test_the_address_gives_the_api_and_the_scope(address, api):
    assert str(Scope.of(GitHub(url=address, token_file="t").url).url) == api


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"url": "https://github.com", "token_file": "t"}, "must be https://HOST/ORG"),
        ({"url": "https://github.com/a/b/c", "token_file": "t"}, "must be https://HOST/ORG"),
        ({"url": "http://git.example/acme", "token_file": "t"}, "must be https://HOST/ORG"),
        ({"url": "https://git.example:99999/acme", "token_file": "t"}, "out of range"),
        ({"url": "https://github.com/acme"}, "either app_id and key_file, or token_file"),
        ({"token_file": "t"}, "needs url"),
        ({"url": "https://github.com/acme", "app_id": 12}, "both app_id and key_file"),
        ({"url": "https://github.com/enterprises/e", "app_id": 1, "key_file": "k"}, "no App"),
    ],
)
def test_wrong_settings_are_named(section, problem):
    with pytest.raises(ValidationError, match=problem):
        GitHub(**section)


@pytest.mark.parametrize(
    ("status", "headers", "cause", "seconds"),
    [
        (429, {"Retry-After": "7"}, "", 7),
        (429, {}, "", 60),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1090"}, "", 90),
        (403, {}, "You have exceeded a secondary rate limit", 60),
        (403, {"X-RateLimit-Remaining": "4", "X-RateLimit-Reset": "1090"}, "Forbidden", None),
        (404, {"Retry-After": "7"}, "", None),
    ],
)
def test_a_rate_limit_is_told_from_a_refusal(status, headers, cause, seconds):
    assert rate_limit(status, headers, cause, now=1000) == seconds


@pytest.mark.parametrize(
    ("scope", "app"), [*((scope, False) for scope in SCOPES), ("acme", True), ("acme/iree", True)]
)
async def test_each_scope_logs_in_with_a_file_as_windows_saves_it(github, tmp_path, scope, app):
    section = github.settings(tmp_path, scope, app)
    secret = pem(app_key()) if app else TOKEN.encode() + b"\n"
    (tmp_path / "github-secret").write_bytes(b"\xef\xbb\xbf" + secret.replace(b"\n", b"\r\n"))
    github.faults["admin_token"].append(web.Response(status=401))  # not yet known everywhere
    (message, remedy), _ = await findings(section)
    assert (remedy, "may manage the runners" in message) == (None, True)


@pytest.mark.parametrize(("lifetime", "logins"), [(3600, 1), (50, 2)])
async def test_the_services_token_is_renewed_before_it_expires(github, tmp_path, lifetime, logins):
    github.admin_seconds = lifetime
    async with connect(GitHub(**github.settings(tmp_path))) as client:
        for _ in range(2):
            assert await client.find_set(1, "a&name=b") is None
    assert github.count("admin_token") == logins


async def test_the_stand_in_rejects_a_wrong_path_header_or_token(github, tmp_path):
    async with connect(GitHub(**github.settings(tmp_path))) as client:
        session = await client.open_session(github.add_set("s").id, "test")
        access, queue = await client.access(), URL(session.opened.message_queue_url)
        admin, own = f"Bearer {access.token}", f"Bearer {session.opened.message_queue_access_token}"
        sets = service_url(access.url, "_apis/runtime/runnerscalesets")
        for url, token, complaint in (
            (sets.with_path("/_apis/runtime/runnerscalesets"), admin, "there is no GET"),
            (sets.with_query(None), admin, "no api-version"),
            (sets, own, "wrong token"),
            (queue, admin, "wrong token"),
            (queue, own, "Accept"),
        ):
            with pytest.raises(GitHubError):
                await client.transport.send("GET", url, token)
            assert complaint in github.complaints.pop()


async def test_the_doctor_names_what_is_wrong_and_changes_nothing(github, tmp_path):
    async def problem(app=True, secret=None, **changes):
        section = github.settings(tmp_path, app=app) | changes
        if secret is not None:
            (tmp_path / "github-secret").write_bytes(secret)
        with pytest.raises(AgentError) as raised:
            await findings(section)
        return str(raised.value)

    assert "Cannot read github.key_file" in await problem(key_file=tmp_path / "none")
    assert "Cannot use github.ca_file" in await problem(ca_file=tmp_path / "none")
    assert "is not an App's private key" in await problem(secret=TOKEN.encode())
    assert "and nothing else" in await problem(app=False, secret=pem(app_key()))
    assert "is that App's" in await problem(secret=pem(rsa.generate_private_key(65537, 2048)))
    assert "Check github.app_id" in await problem(app_id=5)
    assert "Bad credentials (request R1). Put a token" in await problem(app=False, secret=b"old")
    assert "installed on other" in await problem(url=f"{github.url}/other")
    assert "no runner group 'typo'" in await problem(runner_group="typo")
    github.has_rights = False
    assert "'Self-hosted runners: Read and write'" in await problem()
    assert "'admin:org'" in await problem(app=False)

    github.has_rights = True
    github.add_set("same", "same", "self-hosted", "linux", "x64")
    github.add_set("fewer", "fewer")
    _, same, fewer, new = await findings(github.settings(tmp_path), same={}, fewer={}, new={})
    assert (same[1], new[1]) == (None, None)
    assert "has the labels fewer, not fewer, self-hosted, Linux, X64" in fewer[0]
    assert "rename the profile" in fewer[1]
    assert github.count("create_set") == github.count("open_session") == 0
