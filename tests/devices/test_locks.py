import fcntl
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent.devices import locks
from agent.protocol.errors import AgentError

BOTH = ["amd-13", "amd-23"]


def test_all_or_none(tmp_path):
    first = locks.acquire(tmp_path, ["amd-23"])
    assert locks.acquire(tmp_path, BOTH) is None
    assert locks.held_elsewhere(tmp_path, [*BOTH, "amd-33"]) == {"amd-23"}
    first.release()
    first.release()
    both = locks.acquire(tmp_path, BOTH)
    assert locks.held_elsewhere(tmp_path, BOTH) == set(BOTH)
    both.release()


def test_looking_and_an_empty_lease_write_nothing(tmp_path):
    locks.acquire(tmp_path, []).release()
    assert locks.held_elsewhere(tmp_path, BOTH) == set()
    assert list(tmp_path.iterdir()) == []


def test_a_worker_keeps_the_lease_until_it_dies(tmp_path):
    program = (
        "import sys, pathlib; from agent.devices import locks;"
        "lock = locks.join(pathlib.Path(sys.argv[1]), sys.argv[2:]); print(flush=True); input()"
    )
    daemon = locks.acquire(tmp_path, BOTH)
    command = [sys.executable, "-c", program, tmp_path, *BOTH]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"\n"
        daemon.release()
        assert locks.acquire(tmp_path, BOTH[:1]) is None
        locks.join(tmp_path, BOTH).release()  # the daemon, restarted
        assert locks.held_elsewhere(tmp_path, BOTH) == set(BOTH)
        worker.kill()
    assert locks.held_elsewhere(tmp_path, BOTH) == set()


def test_racing_agents_never_hold_a_device_together(tmp_path):
    program = """
import sys, pathlib
from agent.devices import locks
root = pathlib.Path(sys.argv[1])
for _ in range(300):
    while not (lock := locks.acquire(root, ["a", "b"])):
        pass
    (root / "inside").mkdir()  # fails if another agent is in
    (root / "inside").rmdir()
    lock.release()
"""
    agents = [subprocess.Popen([sys.executable, "-c", program, tmp_path]) for _ in range(3)]
    assert [agent.wait() for agent in agents] == [0, 0, 0]


@contextmanager
def as_user(uid):
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    umask = os.umask(0o077)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.umask(umask)


@pytest.fixture
def public_root():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


def test_agents_of_different_users(public_root):
    with as_user(20001):
        first = locks.acquire(public_root, ["amd-13"])
    with as_user(20002):
        assert locks.acquire(public_root, BOTH) is None
        first.release()
        locks.acquire(public_root, BOTH).release()


def test_an_unwritable_root_is_a_clear_error(public_root):
    public_root.chmod(0o555)
    with as_user(20001), pytest.raises(AgentError, match=r"run/lock: Permission denied\. Make"):
        locks.acquire(public_root, BOTH)


@pytest.fixture
def lock_file(tmp_path):
    (tmp_path / "run/lock").mkdir(parents=True)
    return tmp_path / "run/lock/fleet-agent-amd-13.lock"


def test_a_link_is_not_followed(tmp_path, lock_file):
    lock_file.symlink_to(tmp_path / "target")
    with pytest.raises(AgentError, match="it is a link"):
        locks.acquire(tmp_path, BOTH)
    assert not (tmp_path / "target").exists()


def test_a_fifo_does_not_block(tmp_path, lock_file):
    os.mkfifo(lock_file)
    with pytest.raises(AgentError, match="not a plain file"):
        locks.acquire(tmp_path, BOTH)


def test_join_gives_up_on_a_foreign_lock(tmp_path, lock_file, monkeypatch):
    monkeypatch.setattr(locks, "JOIN_SECONDS", 0.01)
    with lock_file.open("w") as foreign:
        fcntl.flock(foreign, fcntl.LOCK_EX)
        with pytest.raises(AgentError, match="lslocks"):
            locks.join(tmp_path, BOTH)
