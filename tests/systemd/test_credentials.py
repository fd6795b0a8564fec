import pytest

from agent.config import Settings
from agent.protocol.errors import UsageError
from agent.systemd.credentials import with_credentials


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    return tmp_path


def test_they_replace_settings_and_blank_ones_do_not(folder):
    (folder / "database").write_bytes(b"\xef\xbb\xbfpostgresql://u:p@db/fleet\r\n")
    (folder / "token").write_text("fleet_host_x\n")
    (folder / "tls.key").write_text("\n")
    given = {"token_file": "/etc/token", "tls_key": "/etc/key", "url": "https://hub"}

    hub = with_credentials(Settings(hub=given)).hub

    assert hub.database == "postgresql://u:p@db/fleet"
    assert hub.token_file == folder / "token"
    assert (str(hub.tls_key), hub.key_file, hub.url) == ("/etc/key", None, "https://hub")


def test_a_bad_one_is_named_and_not_shown(folder):
    (folder / "database").write_text("mysql://u:hunter2@db/fleet")
    with pytest.raises(UsageError, match="'database' is wrong: it must start with") as caught:
        with_credentials(Settings())
    assert "hunter2" not in str(caught.value)
