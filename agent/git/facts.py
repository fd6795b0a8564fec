"""What git says about the folder that a run starts from. Nothing here writes to it."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from agent.protocol.errors import UsageError

DEFAULT_SERVER = "https://github.com"
# GitHub has no run without a ref, and the default branch's would switch on release steps.
DETACHED_REF = "refs/heads/detached"

_ORIGIN_HEAD = "refs/remotes/origin/HEAD"
_REMOTE_URL = re.compile(
    r"(?:(?P<scheme>https?|ssh|git)://(?:.*@)?(?P<host>[\w.-]+|\[[\w:]+\])(?P<port>:\d+)?/"
    r"|(?:[^/]*@)?(?P<ssh_host>[\w.-]+):(?!//)/?)"
    r"(?P<path>[\w.~/-]+?)(?:\.git)?/*(?:[?#].*)?"
)
# A git hook has these set, and they would point git at the same repository from any folder.
_LOCATING_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}


class Checkout(NamedTuple):
    root: str
    repository: str  # owner/name
    server_url: str = DEFAULT_SERVER
    origin: str = ""  # without credentials; empty unless it is on a server
    is_repository: bool = False
    sha: str = ""  # empty before the first commit
    parent_sha: str = ""
    branch: str = ""  # empty when HEAD is detached
    ref: str = "refs/heads/main"
    default_branch: str = "main"
    actor: str = ""
    message: str = ""
    author_name: str = ""
    author_email: str = ""
    timestamp: str = ""  # ISO 8601


def describe(folder: Path) -> Checkout:
    """The facts of the working tree that holds `folder`, or of the plain folder itself."""
    try:
        # These run side by side. --revs-only leaves out the names that do not exist.
        queries = [
            _start(
                folder,
                *("rev-parse", "--show-toplevel", "--revs-only", "--symbolic-full-name"),
                *("--glob=refs/remotes/origin/mai[n]", "--glob=refs/remotes/origin/maste[r]"),
                *("--glob=refs/heads/mai[n]", "--glob=refs/heads/maste[r]"),
            ),
            _start(
                folder, "rev-parse", "--revs-only", "--symbolic-full-name", "HEAD", _ORIGIN_HEAD
            ),
            _start(
                folder, "rev-list", "-1", "--format=%P%x00%an%x00%ae%x00%cI%x00%B", "HEAD", "--"
            ),
            _start(folder, "config", "-z", "--get-regexp", r"^(remote\.origin\.url|github\.user)$"),
        ]
    except FileNotFoundError:  # git is not installed
        return _plain_folder(folder)
    (place, complaint), (heads, _), (commit, _), (config, _) = (q.communicate() for q in queries)
    if not place:
        if b"not a git repository" in complaint:
            return _plain_folder(folder)
        raise _unreadable(folder, complaint)

    root, *usual_defaults = os.fsdecode(place).removesuffix("\n").split("\nrefs/")
    settings = dict(entry.partition("\n")[::2] for entry in reversed(_text(config).split("\0")))
    checkout = _plain_folder(Path(root))._replace(is_repository=True)
    checkout = _with_origin(checkout, settings.get("remote.origin.url", ""))
    if commit:
        sha, _, details = _text(commit).removeprefix("commit ").partition("\n")
        parents, name, email, timestamp, message = details.split("\0", 4)
        checkout = checkout._replace(
            sha=sha,
            parent_sha=parents.partition(" ")[0],
            message=message.rstrip("\n"),
            author_name=name,
            author_email=email,
            timestamp=timestamp,
        )

    head, *origin_head = _text(heads or ask_git(folder, "symbolic-ref", "HEAD")).split()
    branch = "" if head == "HEAD" else head.removeprefix("refs/heads/")
    defaults = [name.removeprefix("refs/remotes/origin/") for name in origin_head]
    defaults += [name.rpartition("/")[2] for name in usual_defaults]
    return checkout._replace(
        branch=branch,
        ref=head if branch else _detached_ref(folder),
        default_branch=defaults[0] if defaults else branch or checkout.default_branch,
        actor=settings.get("github.user", checkout.actor),
    )


def ask_git(folder: Path, *arguments: str) -> bytes:
    """The output of a git command that only reads. The user's own settings apply."""
    process = _start(folder, *arguments)
    output, complaint = process.communicate()
    if process.returncode:
        raise _unreadable(folder, complaint)
    return output


def _start(folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in _LOCATING_VARIABLES}
    return subprocess.Popen(
        ["git", "-C", folder, "-c", "core.fsmonitor=false", *arguments],
        env=env | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _plain_folder(folder: Path) -> Checkout:
    root = folder.resolve()
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", root.name) or "root"
    actor = os.environ.get("USER") or os.environ.get("LOGNAME") or "local"
    return Checkout(root=str(root), repository=f"local/{name}", actor=actor)


def _with_origin(checkout: Checkout, url: str) -> Checkout:
    match = _REMOTE_URL.fullmatch(url)
    if not match or "/" not in match["path"]:
        return checkout
    if match["scheme"] in ("http", "https"):
        server = f"{match['scheme']}://{match['host']}{match['port'] or ''}"
    else:
        server = f"https://{match['host'] or match['ssh_host']}"
    return checkout._replace(
        repository="/".join(match["path"].split("/")[-2:]),
        server_url=server,
        origin=f"{server}/{match['path']}",
    )


def _detached_ref(folder: Path) -> str:
    tags = ask_git(folder, "for-each-ref", "--points-at=HEAD", "--format=%(refname)", "refs/tags")
    return _text(tags).partition("\n")[0] or DETACHED_REF


def _unreadable(folder: Path, complaint: bytes) -> UsageError:
    return UsageError(f"git cannot read {folder}: {_text(complaint).strip()}")


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
