"""`agent cp`: a `tar` at each end of a session."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import click

from agent.cli import session
from agent.cli.client import Client, find_hub
from agent.cli.options import config_option
from agent.cli.unpack import unpack
from agent.protocol.errors import AgentError, UsageError

_IN_JOB = re.compile(r"([0-9]+(?:\.[0-9]+)?):(.*)", re.DOTALL)
# Naming a link to a file, such as libfoo.so, copies the file: the link alone would dangle.
_PACK = """
[ -f "$1" ] && follow=-h || follow=
cd -- "$(dirname -- "$1")" && exec tar $follow -cf - "./$(basename -- "$1")"
"""
# Unpacks beside the target and then renames, so that half a copy never replaces a file.
_UNPACK = """
[ ! -d "$1" ] || exec tar -xof - -C "$1"
draft=$(dirname -- "$1")/.agent-cp-$$
mkdir -- "$draft" || exit
trap 'rm -rf -- "$draft"' EXIT
tar -xof - -C "$draft" && mv -f -- "$draft/$2" "$1"
"""


@click.command("cp")
@click.argument("source")
@click.argument("target")
@config_option
def copy(source: str, target: str) -> None:
    """Copy a file or a folder to or from a halted or running job.

    Write a path in the job as JOB:PATH. A relative one starts at the current step's folder.

    \b
    Examples:
      agent cp 7.1:build/core.dump .
      agent cp kernel.py 7.1:src/
    """
    match _IN_JOB.fullmatch(source), _IN_JOB.fullmatch(target):
        case re.Match() as inside, None:
            status = _download(find_hub(), inside[1], inside[2] or ".", target)
        case None, re.Match() as inside:
            status = _upload(find_hub(), Path(source), inside[1], inside[2] or ".")
        case _:
            raise UsageError("Exactly one of the two paths must be in a job, as in 7.1:PATH.")
    if status:
        raise AgentError(f"Could not copy {source} to {target}.")


def _upload(client: Client, source: Path, job: str, target: str) -> int:
    if not os.path.lexists(source := Path(os.path.abspath(source))):
        raise UsageError(f"There is no {source}.")
    request = {"argv": ["sh", "-c", _UNPACK, "sh", target, source.name], "purpose": "copy"}
    pack = [
        "tar",
        *["-h"] * source.is_file(),
        "-cf",
        "-",
        "-C",
        str(source.parent),
        f"./{source.name}",
    ]
    with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
        assert tar.stdout
        status = session.with_files(client, job, request, tar.stdout.fileno(), 1)["status"]
    return int(status or tar.returncode)


def _download(client: Client, job: str, source: str, to: str) -> int:
    target = Path(to)
    folder = target if target.is_dir() or to.endswith("/") else target.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Cannot write to {folder}. Make it, or choose another folder.")
    if os.path.basename(source.rstrip("/")) == "..":  # tar would strip it from the names
        source += "/."
    request = {"argv": ["sh", "-c", _PACK, "sh", source], "purpose": "copy"}
    with tempfile.TemporaryFile(dir=folder) as archive:
        if status := session.with_files(client, job, request, None, archive.fileno())["status"]:
            return int(status)
        archive.seek(0)
        name = os.path.basename(source.rstrip("/"))
        unpack(archive, name, target.resolve() / name if target.is_dir() else target)
    return 0
