"""What an operator gets wrong while setting a fleet up, with a hub on loopback."""

import shutil
import sqlite3
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.fleet import Agent, free_port, until
from tests.support.prometheus import values


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    listen = f"127.0.0.1:{free_port()}"
    with closing(Agent(tmp_path_factory.mktemp("hub"), hub={"listen": listen})) as hub:
        hub.url = f"http://{listen}"
        yield hub.start("hub")


def test_a_token_of_the_other_kind_is_named_and_leaves_no_settings_file(hub, tmp_path):
    stranger, file = Agent(tmp_path), tmp_path / "new" / "config.toml"
    tokens = {"join": hub("token", "join").stdout, "login": hub("token", "create", "ada").stdout}
    for command, other in (("login", "join"), ("join", "login")):
        said = stranger(command, hub.url, "--config", file, input=tokens[other], status=2).stderr
        assert f"That token is for `agent {other}`" in said
        assert list(file.parent.iterdir()) == []
    stranger("login", hub.url, "--config", file, input=tokens["login"])
    assert hub.url in file.read_text()


def test_a_web_server_is_not_taken_for_a_hub(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/whoami").write_text("<html>")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        said = Agent(tmp_path)("login", f"http://127.0.0.1:{web.server_port}", "token", status=3)
    assert "not from a hub" in said.stderr


def test_a_quarantine_on_the_hub_points_to_the_host(hub):
    assert "Run this on the device's host" in hub("quarantine", "amd-13", status=3).stderr


def test_a_damaged_database_is_named(tmp_path):
    (hub := Agent(tmp_path)).state.mkdir()
    (hub.state / "hub.db").write_text("This is no database. " * 10)
    assert "hub.db: file is not a database. Restore it" in hub("hub", status=3).stderr


def test_a_daemon_with_an_admins_token_outlives_the_loss_of_its_record(hub, engine, tmp_path):
    (token := tmp_path / "token").write_text(hub("token", "create", "x", "--role", "admin").stdout)
    link = {"url": hub.url, "token_file": str(token)}
    quick = {"metrics": {"send_seconds": 0.1}, "disk": {"engine_dir": "/run/lock"}}
    with closing(Agent(tmp_path, hub=link, **quick)) as host:
        host.start()
        assert host("drain").stdout == "test-host is drained.\n"
        assert host.json("status")["host"]["state"] == "drained"

        def engines_disk():
            return values(host.http("/metrics")[1], "fleet_disk_size_bytes", "disk").get("engine")

        assert until(engines_disk) == shutil.disk_usage("/run/lock").total

        hub.stop()
        with closing(sqlite3.connect(hub.state / "hub.db")) as database:
            database.executescript("PRAGMA foreign_keys = ON; DELETE FROM hosts")
        hub.start("hub")
        assert "again" in hub("exec", "--", "echo", "again").stdout
        assert host.daemon.poll() is None
