"""Images and actions whose programs only record how they are called. See stand_ins/."""

import hashlib
import io
import json
import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tests.support.fleet import DEBIAN

STAND_INS = Path(__file__).with_name("stand_ins")
# The text of any program that is replaced, in an image or in a repository.
STAND_IN = '#!/bin/sh\nexec /usr/bin/python3 -IS /opt/stand-in.py "$0" "$@"\n'


class Call(NamedTuple):
    program: str  # its path, as the shell found it
    arguments: list[str]
    cwd: str
    env: dict[str, str]
    devices: list[str]  # the nodes that it could open
    files: dict[str, str]  # the workspace, as it found it

    @property
    def name(self):
        return PurePosixPath(self.program).name

    @property
    def line(self):
        return " ".join([self.name, *self.arguments])


def run_jobs(agent, *arguments, status=0):
    """Runs to the end. Returns the jobs by name, each with its `log`."""
    outcome = json.loads(agent(*arguments, "--json", status=status).stdout)
    return {job["name"]: job | {"log": agent.log(job["id"])} for job in outcome["jobs"]}


def calls_in(log, *names):
    """In order, the calls in one job's log: of all stand-ins, or of those named."""
    calls = (Call(**json.loads(found)) for found in re.findall(r"^called: (.*)$", log, re.M))
    return [call for call in calls if not names or call.name in names]


def recording_image(engine, name, programs, files=None, setup="true"):
    """The Debian image with `programs` replaced and `files` added, after the script `setup`."""
    files = {
        "/opt/stand-in.py": (STAND_INS / "program.py").read_text(),
        **{str(PurePosixPath("/usr/local/bin", program)): STAND_IN for program in programs},
        **(files or {}),
    }
    tag = hashlib.sha256(repr((files, setup)).encode()).hexdigest()[:12]
    if not engine.images.list(image := f"fleet-test/{name}:{tag}"):
        container = engine.containers.create(DEBIAN, ["sh", "-ec", setup], network_mode="none")
        container.put_archive("/", _archive(files))
        container.start()
        assert container.wait()["StatusCode"] == 0, container.logs()
        container.commit(f"fleet-test/{name}", tag)
        container.remove()
    return image


def _archive(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(text.encode()), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


def javascript_action(name, inputs):
    """The files of an action that runs stand_ins/NAME.js. `inputs` has each one's default."""
    action = {
        "name": name,
        "inputs": {key: {"default": default} for key, default in inputs.items()},
        "runs": {"using": "node20", "main": "index.js"},
    }
    return {"action.yml": json.dumps(action), "index.js": (STAND_INS / f"{name}.js").read_text()}
