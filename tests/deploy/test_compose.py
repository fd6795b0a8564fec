"""The Compose file as Compose reads it, and its hub, built and run."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.fleet import DEBIAN, Agent, free_port
from tests.support.systemd import OFFLINE_PIP, REPOSITORY, WHEELHOUSE, copy_sources

FETCHED = REPOSITORY / ".cache/docker-compose/bin/docker-compose"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    folder = copy_sources(tmp_path_factory.mktemp("source")) / "deploy"
    run(folder / "compose-init.sh", "127.0.0.1")
    return folder


@pytest.fixture(scope="module")
def compose(deploy):
    command = [FETCHED] if FETCHED.exists() else ["docker", "compose"]
    if subprocess.run([*command, "version"], capture_output=True, check=False).returncode:
        pytest.skip("there is no Docker Compose")
    return lambda *arguments: run(*command, *arguments, cwd=deploy)


def secrets_in(site):
    return {file.name: file.read_text() for file in site.iterdir() if file.is_file()}


def test_secrets_are_private_new_for_each_site_and_kept(deploy, tmp_path):
    before = secrets_in(deploy / "site")
    run(deploy / "compose-init.sh", "127.0.0.1")
    run(shutil.copy(deploy / "compose-init.sh", tmp_path), "hub.example")

    assert secrets_in(deploy / "site") == before
    shared = dict(before.items() & secrets_in(tmp_path / "site").items())
    assert shared.keys() == {".gitignore", "metrics_token"}
    assert (deploy / "site").stat().st_mode & 0o077 == 0


def test_only_tls_is_published_and_every_mount_exists(deploy, compose):
    config = json.loads(compose("config", "--format", "json"))
    services = config["services"]

    assert {name for name, service in services.items() if "ports" in service} == {"hub", "grafana"}
    assert services["grafana"]["environment"]["GF_SERVER_PROTOCOL"] == "https"
    binds = [v["source"] for s in services.values() for v in s["volumes"] if v["type"] == "bind"]
    assert all(map(os.path.exists, [*binds, *(s["file"] for s in config["secrets"].values())]))
    for name in ("postgres_password", "grafana_password"):
        assert (deploy / "site" / name).read_text().strip() not in json.dumps(config)


@pytest.mark.timeout(400)
def test_the_hubs_image_serves_a_user_under_compose(engine, deploy, compose, tmp_path):
    """With SQLite and without the other services, whose images only a registry has."""
    settings = " ".join(f"{name}={value}" for name, value in OFFLINE_PIP.items())
    shutil.copytree(WHEELHOUSE, tmp_path / "base/wheelhouse")
    (tmp_path / "base/Dockerfile").write_text(f"FROM {DEBIAN}\nCOPY . /\nENV {settings}\n")
    base, image = "fleet-test/hub-base", "localhost/fleet-hub"
    run("docker", "build", "--tag", base, tmp_path / "base")
    recipe = ("--file", deploy / "hub.Dockerfile", "--build-arg", f"BASE={base}")
    run("docker", "build", "--tag", image, *recipe, deploy.parent)
    (deploy / "site/database").write_text("")
    port = free_port()
    override = f"services: {{hub: {{ports: !override ['127.0.0.1:{port}:8443']}}}}"
    (deploy / "compose.override.yaml").write_text(override)
    try:
        compose("up", "--no-build", "--no-deps", "--wait", "hub")
        token = compose("exec", "-T", "hub", "agent", "token", "create", "ada")
        user, url = Agent(tmp_path / "user"), f"https://127.0.0.1:{port}"
        login = user("login", url, "--ca-file", deploy / "site/hub.pem", input=token)

        assert "You are ada" in login.stdout
        assert compose("exec", "-T", "hub", "id", "-u").strip() != "0"
    finally:
        compose("down", "--volumes")
        engine.images.remove(image)
        engine.images.remove(base)
