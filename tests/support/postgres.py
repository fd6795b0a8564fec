"""A real PostgreSQL server in a temporary folder, for tests and benchmarks."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

START_SECONDS = 60


def _program(name: str) -> str:
    """Debian keeps the server's programs off PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := str(installed[-1]) if installed else shutil.which(name):
        return found
    raise FileNotFoundError(f"PostgreSQL's {name} is not installed. Run `scripts/setup tools`.")


class PostgresServer:
    def __init__(self, folder: Path, host: str, settings: dict[str, object]) -> None:
        with socket.create_server((host, 0)) as listener:
            self.host, self.port = listener.getsockname()
        self.data = folder / "data"
        self._log = folder / "server.log"
        self._settings = {"listen_addresses": host, "port": self.port} | settings
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count(1)
        self._as_owner: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:  # which the server refuses to be
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        options = [
            "--username=fleet",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(
            [_program("initdb"), *options, self.data],
            check=True,
            stdout=subprocess.DEVNULL,
            **self._as_owner,
        )
        (self.data / "pg_hba.conf").write_text("host all all samenet trust\n")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://fleet@{self.host}:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty database."""
        name = f"fleet_{next(self._numbers)}"
        self.sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def sql(self, url: str, statement: str) -> list[str]:
        """The rows of the answer, with | between columns."""
        command = [_program("psql"), "--no-psqlrc", "-qAt", "--command", statement, url]
        return subprocess.check_output(command, text=True).splitlines()

    def start(self) -> None:
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [_program("postgres"), "-D", str(self.data), "-k", "", *options]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(command, stderr=log, **self._as_owner)
        deadline = time.monotonic() + START_SECONDS
        while subprocess.call([_program("pg_isready"), "--quiet", "--dbname", self.url()]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log()}")
            time.sleep(0.05)

    def crash(self) -> None:
        """Ends all its processes with no checkpoint, so the next start recovers from the WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def log(self) -> str:
        return self._log.read_text()


@contextmanager
def running_postgres(host: str = "127.0.0.1", **settings: object) -> Iterator[PostgresServer]:
    """`settings` are the server's own, such as `max_connections=200`."""
    with tempfile.TemporaryDirectory(prefix="fleet-postgres-") as folder:
        server = PostgresServer(Path(folder), host, settings)
        try:
            server.start()
            yield server
        finally:
            server.crash()


@pytest.fixture(scope="session")
def postgres() -> Iterator[PostgresServer]:
    """Shared, so take a `new_database()` of it and leave it running."""
    with running_postgres(fsync="off") as server:
        yield server
