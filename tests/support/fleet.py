"""Drives the real `agent` command, as a user would."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import tomlkit

from agent.worker.cleanup import owner_labels

AGENT = str(Path(sys.executable).with_name("agent"))
BUSYBOX, NONROOT, DEBIAN = (f"fleet-test/{name}" for name in ("busybox", "nonroot", "debian"))
FINAL = ("succeeded", "failed", "cancelled", "skipped")


def until(condition, what="the condition", seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


def write_files(folder, files):
    """A file that starts with `#!` is made executable."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text := textwrap.dedent(content).lstrip("\n"))
        path.chmod(0o755 if text.startswith("#!") else 0o644)


def make_repository(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    write_files(folder, files)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Begin")
    return folder


def one_job(steps, **keys):
    """A workflow with the job `test`. A step that is a string is a script."""
    steps = [{"run": textwrap.dedent(step)} if isinstance(step, str) else step for step in steps]
    job = {"runs-on": "self-hosted"} | {key.replace("_", "-"): v for key, v in keys.items()}
    return {"on": "push", "jobs": {"test": job | {"steps": steps}}}


class Agent:
    """A settings file, a state folder, a project folder, and at times a daemon."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.state = folder / "state"
        self.project = folder / "project"
        self.root = folder / "root"
        self.config = folder / "config.toml"
        self.metrics_port = free_port()
        self.daemon = None
        self._spawned = []
        self.project.mkdir(parents=True, exist_ok=True)
        self.root.mkdir(exist_ok=True)
        self.settings = {
            "state_dir": str(self.state),
            "host": {"name": "test-host", "root": str(self.root)},
            "containers": {"default_image": BUSYBOX, "network": "none", "pull": "never"},
            "jobs": {"interrupt_seconds": 1, "terminate_seconds": 1},
            "metrics": {"listen": f"127.0.0.1:{self.metrics_port}"},
        }
        self.configure(**settings)

    def configure(self, **settings):
        for key, value in settings.items():
            merged = isinstance(value, dict)
            self.settings[key] = self.settings.get(key, {}) | value if merged else value
        self.config.write_text(tomlkit.dumps(self.settings))

    @property
    def env(self):
        return os.environ | {"FLEET_CONFIG": str(self.config)}

    def __call__(self, *arguments, status=0, cwd=None, env=None, **options):
        """Run a command to its end, and check its exit status unless that is None."""
        done = subprocess.run(
            [AGENT, *map(str, arguments)],
            cwd=cwd or self.project,
            env=self.env | (env or {}),
            **{"capture_output": True, "text": True, "timeout": 150} | options,
            check=False,
        )
        assert status in (None, done.returncode), (
            f"{done.stdout}\n{done.stderr}\n{self.daemon_log()[-1500:]}"
        )
        return done

    def spawn(self, *arguments, **options):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        options = {"cwd": self.project, "env": self.env, **piped, **options}
        self._spawned.append(process := subprocess.Popen([AGENT, *map(str, arguments)], **options))
        return process

    def start(self, command="serve"):
        with (self.folder / "daemon.log").open("a") as log:
            self.daemon = self.spawn(command, stdout=log)

        def ready():
            assert self.daemon.poll() is None, self.daemon_log()
            return self.http("/readyz")[0] == 200

        until(ready, "the daemon to be ready")
        return self

    def stop(self, kill=False):
        (self.daemon.kill if kill else self.daemon.terminate)()
        status, self.daemon = self.daemon.wait(30), None
        assert kill or status == 0, self.daemon_log()

    def close(self):
        try:
            if self.daemon:
                self.cancel_all()
                self.stop()
        finally:
            for process in self._spawned:
                with process:
                    process.kill()
        assert "Traceback" not in self.daemon_log()

    def cancel_all(self):
        for run in {job["run"] for job in self.json("status")["jobs"]}:
            for _ in range(2):
                self("cancel", run)
        until(lambda: not list(self.state.glob("jobs/*")), "the jobs to end")

    def http(self, path):
        try:
            with urlopen(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except OSError:
            return None, ""

    def daemon_log(self):
        logs = (self.folder / "daemon.log", self.state / "standalone.log")
        return "".join(log.read_text() for log in logs if log.exists())

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def workflow(self, workflow, name="workflow.yml", cwd=None):
        """Write a workflow, given as YAML or as data."""
        text = workflow if isinstance(workflow, str) else json.dumps(workflow, indent=1)
        write_files(cwd or self.project, {name: text})
        return name

    def run(self, workflow, *arguments, cwd=None, **options):
        """The standard output of `agent run`."""
        return self("run", self.workflow(workflow, cwd=cwd), *arguments, cwd=cwd, **options).stdout

    def results(self, workflow, *arguments, **options):
        """The jobs of a run by name, each with its `log`."""
        outcome = json.loads(self.run(workflow, "--json", *arguments, **{"status": None} | options))
        return {job["name"]: job | {"log": self.log(job["id"])} for job in outcome["jobs"]}

    def submit(self, workflow, *arguments):
        """The id of the run."""
        return self.run(workflow, "--detach", *arguments).strip()

    def background(self, script, *options):
        """The id of a job that runs `script`."""
        return self("exec", "--detach", *options, "--", "sh", "-c", script).stdout.strip()

    def job(self, job):
        return self.json("jobs", "--run", job)[0]

    def log(self, job):
        return self("logs", job).stdout

    def wait_for(self, job, *states):
        states = states or FINAL

        def reached():
            seen = self.job(job)
            assert seen["state"] in states or seen["state"] not in FINAL, (seen, self.log(job))
            return seen["state"] in states and seen

        return until(reached, f"job {job} to be {' or '.join(states)}")

    def wait_for_line(self, job, line):
        until(lambda: line in self.log(job).splitlines(), f"the line {line!r} of job {job}")

    def release(self, job):
        """End a job's wait in `HOLD`."""
        (work,) = until(lambda: list(self.state.glob(f"jobs/{job}-*/mounts/work")), "its folder")
        (work / "go").touch()

    def worker(self, job):
        """The pid of a job's worker, which is who has its own log open."""
        (log,) = self.state.glob(f"jobs/{job}-*/worker.log")
        for stream in Path("/proc").glob("[0-9]*/fd/2"):
            with suppress(OSError):
                if stream.readlink() == log:
                    return int(stream.parts[2])
        raise AssertionError(f"job {job} has no worker")

    def containers(self, engine):
        return engine.containers.list(all=True, filters=self._ours, ignore_removed=True)

    def leftovers(self, engine):
        return [
            *self.containers(engine),
            *engine.networks.list(filters=self._ours),
            *engine.volumes.list(filters=self._ours),
            *self.state.glob("jobs/*"),
        ]

    @property
    def _ours(self):
        return {"label": [f"{name}={value}" for name, value in owner_labels(self.state).items()]}


HOLD = "until [ -e /__w/go ]; do sleep 0.05; done"
