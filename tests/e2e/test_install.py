"""Installed as a user would install it, outside the checkout, `agent run` works."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.git import commit, git

REPOSITORY = Path(__file__).resolve().parents[2]
WHEELHOUSE = REPOSITORY / ".cache" / "wheelhouse"
NOBODY = 65534

# As root in its container, the job leaves files that the user alone could not remove.
WORKFLOW = """
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - run: mkdir -m 700 private && touch private/file && echo "uid $(id -u) read $(cat greeting)"
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_user(uid):
    return {"user": uid, "group": uid, "extra_groups": [int(os.environ["TESTBED_GROUP"])]}


@pytest.fixture(scope="module")
def public(engine):
    """A folder that every user can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="fleet-install-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def python(engine):
    """An interpreter that fits the wheelhouse and that every user can run, unlike one in /root."""
    name = f"python3.{sys.version_info.minor}"
    for path in (Path("/usr/bin", name), Path(sys.executable).resolve()):
        if subprocess.run(["test", "-x", path], check=False, **as_user(NOBODY)).returncode == 0:
            return path
    pytest.skip(f"no {name} here can be run by every user")


@pytest.fixture(scope="module")
def source(public):
    """The working tree as a commit, so that uncommitted changes are tested too."""
    folder = public / "source"
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in git(REPOSITORY, "-c", f"safe.directory={REPOSITORY}", *listing).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    git(folder, "init")
    git(folder, "add", "--all")
    commit(folder, {})
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, public, python, source):
    """The `agent` command of a new environment that has only the declared dependencies."""
    assert WHEELHOUSE.is_dir(), "There is no wheelhouse. Run `make test`, which fills it."
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", public / "dist", source)
        (requirement,) = (public / "dist").glob("*.whl")
    else:
        requirement = f"git+{source.as_uri()}"
    venv = public / request.param
    run(python, "-m", "venv", "--without-pip", venv, umask=0o022)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile")
    run(*pip, "--no-index", "--find-links", WHEELHOUSE, requirement, umask=0o022)
    return venv / "bin/agent"


@pytest.mark.parametrize("uid", [0, NOBODY], ids=["root", "docker-user"])
def test_runs_a_workflow_with_no_daemon_and_no_settings(installed, public, uid):
    home = Path(tempfile.mkdtemp(dir=public))
    commit(home / "project", {"ci.yml": WORKFLOW, "greeting": "hello"})
    (home / "tmp").mkdir()
    run("chown", "--recursive", f"{uid}:{uid}", home)
    env = {
        "PATH": os.defpath,
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "DOCKER_HOST": os.environ["DOCKER_HOST"],
    }
    state = home / ".local/state/fleet-agent"
    if uid == 0:  # whose default is the machine's own folder
        env["FLEET_STATE_DIR"] = str(state)

    output = run(installed, "run", "ci.yml", cwd=home / "project", env=env, **as_user(uid))

    assert "uid 0 read hello" in output
    assert list((state / "jobs").iterdir()) == []
    assert list((home / "tmp").iterdir()) == []
    assert [path for path in home.rglob("*") if path.lstat().st_uid != uid] == []
