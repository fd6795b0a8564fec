"""A real Gitea in a temporary folder, driven through its API and, where that ends, its pages."""

import base64
import itertools
import json
import os
import pwd
import re
import shutil
import sqlite3
import subprocess
import tempfile
import textwrap
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, Request, build_opener, urlopen

from tests.support.fleet import free_port, until

GITEA = shutil.which("gitea") or shutil.which(Path(__file__).parents[2] / ".cache/gitea/bin/gitea")
OWNER, PASSWORD = "ada", "correct-horse-battery"
STATUSES = {1: "success", 2: "failure", 3: "cancelled", 4: "skipped", 5: "waiting", 6: "running"}

_SETTINGS = """
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {folder}/gitea.db
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 10000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[queue]
TYPE = channel
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
logger.router.MODE =
[cron.update_checker]
ENABLED = false
"""


class Gitea:
    def __init__(self, folder):
        self.folder = folder
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self._process = None
        self._numbers = itertools.count(1)
        self._program = shutil.copy(GITEA, folder)  # its user may not reach the checkout
        (config := folder / "custom/conf/app.ini").parent.mkdir(parents=True)
        config.write_text(_SETTINGS.format(port=port, folder=folder))
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GITEA_WORK_DIR": str(folder)}
        self._as_owner = {"cwd": folder, "env": env}
        if os.geteuid() == 0:  # which the server refuses to be
            nobody = pwd.getpwnam("nobody")
            for path in (folder, *folder.rglob("*")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._command("migrate")
        self._command(
            *("admin", "user", "create", "--admin", "--must-change-password=false"),
            *("--username", OWNER, "--password", PASSWORD, "--email", "ada@example.invalid"),
        )
        self._token = self._command(
            *(
                "admin",
                "user",
                "generate-access-token",
                "--username",
                OWNER,
                "--scopes=all",
                "--raw",
            )
        ).split()[-1]

    def _command(self, *arguments):
        return subprocess.check_output([self._program, *arguments], text=True, **self._as_owner)

    def configure(self, text):
        with (self.folder / "custom/conf/app.ini").open("a") as config:
            config.write(f"\n{text}\n")

    def start(self):
        with (self.folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [self._program, "web"], stdout=log, stderr=log, **self._as_owner
            )

        def ready():
            assert self._process.poll() is None, (self.folder / "server.log").read_text()
            try:
                return self.api("GET", "/version")
            except OSError:
                return False

        until(ready, "Gitea to start")

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def api(self, method, path, body=None):
        headers = {"Authorization": f"token {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.url}/api/v1{path}", data, headers, method=method)
        try:
            with urlopen(request, timeout=60) as response:
                is_json = response.headers.get_content_type() == "application/json"
                content = response.read()
                return json.loads(content) if is_json and content else content
        except HTTPError as error:
            with error:
                raise AssertionError(f"{path}: HTTP {error.code} {error.read()}") from None

    def press(self, path):
        """Cancel and rerun are buttons, which the API lacks."""
        cookies = HTTPCookieProcessor()
        browser = build_opener(cookies)
        login = urlencode({"user_name": OWNER, "password": PASSWORD}).encode()
        browser.open(f"{self.url}/user/login", login).close()
        token = next((cookie.value for cookie in cookies.cookiejar if cookie.name == "_csrf"), "")
        browser.open(Request(self.url + path, b"", {"X-Csrf-Token": token})).close()

    def sql(self, statement, *values):
        uri = f"file:{self.folder}/gitea.db?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return database.execute(statement, values).fetchall()

    def settings(self, folder):
        """An agent's `[gitea]`."""
        token = self.api("POST", "/admin/actions/runners/registration-token")["token"]
        (file := folder / "gitea-token").write_text(f"\ufeff{token}\r\n")
        return {"url": self.url, "token_file": str(file)}

    def runners(self):
        return {r["name"]: r for r in self.api("GET", "/admin/actions/runners")["runners"]}

    def repository(self, private=True):
        name = f"app{next(self._numbers)}"
        self.api("POST", "/user/repos", {"name": name, "private": private, "auto_init": True})
        return Repository(self, f"{OWNER}/{name}")


class Repository:
    def __init__(self, gitea, name):
        self.name = name
        self._gitea = gitea

    def api(self, method, path, body=None):
        return self._gitea.api(method, f"/repos/{self.name}{path}", body)

    def push(self, files={}, branch="main", **workflows):  # noqa: B006
        """Returns the commit."""
        files = files | {f".gitea/workflows/{name}.yml": text for name, text in workflows.items()}
        changes = [
            {"operation": "create", "path": path, "content": _base64(textwrap.dedent(text))}
            for path, text in files.items()
        ]
        body = {"files": changes} | ({} if branch == "main" else {"new_branch": branch})
        return self.api("POST", "/contents", body)["commit"]["sha"]

    def dispatch(self, workflow, **inputs):
        body = {"ref": "main", "inputs": inputs}
        self.api("POST", f"/actions/workflows/{workflow}.yml/dispatches", body)

    def press(self, button, run=1):
        self._gitea.press(f"/{self.name}/actions/runs/{run}/{button}")

    def jobs(self):
        return {job["name"]: job for job in self.api("GET", "/actions/jobs")["jobs"]}

    def conclusions(self):
        """By the name of each job, once all have ended."""

        def ended():
            jobs = self.jobs()
            is_done = all(job["status"] == "completed" for job in jobs.values())
            return is_done and {name: job["conclusion"] for name, job in jobs.items()}

        return _patiently(ended, f"the jobs of {self.name} to end")

    def timed_log(self, job):
        """Each row's time, and its text without colours."""
        try:
            text = self.api("GET", f"/actions/jobs/{self.jobs()[job]['id']}/logs").decode()
        except (KeyError, AssertionError):  # a job that has not begun has no log
            return []
        return [row.split(" ", 1) for row in re.sub(r"\x1b\[[0-9;]*m", "", text).split("\n")[:-1]]

    def log(self, job):
        return [text for _, text in self.timed_log(job)]

    def wait_for_row(self, job, pattern):
        def found():
            return re.search(pattern, "\n".join(self.log(job)), re.MULTILINE)

        return _patiently(found, f"{pattern!r} in the log of {job}")

    def steps(self, job):
        """Each one's status and rows. The API leaves steps out, so these are from the database."""
        steps = self._gitea.sql(
            "SELECT s.status, log_index, log_length FROM action_task_step s"
            " JOIN action_run_job j ON j.task_id = s.task_id WHERE j.id = ? ORDER BY s.`index`",
            self.jobs()[job]["id"],
        )
        rows = self.log(job)
        return [(STATUSES[status], rows[start : start + size]) for status, start, size in steps]


def _patiently(condition, what):
    """Listing jobs is slow there, and asking without a pause would starve the jobs themselves."""
    return until(lambda: condition() or time.sleep(0.15), what)


def _base64(text):
    return base64.b64encode(text.encode()).decode()


@contextmanager
def running_gitea():
    with tempfile.TemporaryDirectory(prefix="fleet-gitea-") as folder:
        server = Gitea(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.kill()
