"""Packs a working tree, as it is now, for a job to check out."""

import json
import os
import shutil
import stat
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from agent.git import dotgit
from agent.git.facts import Checkout, ask_git, describe
from agent.git.submodules import MANIFEST, parse_submodules
from agent.protocol.errors import UsageError

__all__ = ["MAX_BYTES", "MAX_FILES", "Checkout", "describe", "write_snapshot"]

MAX_BYTES = 8 * 1024**3  # before compression, history included
MAX_FILES = 1_000_000


def write_snapshot(checkout: Checkout, out: BinaryIO, depth: int, submodules: bool = False) -> None:
    """Writes a zstd-compressed tar of the files that git does not ignore, and of a fresh `.git`.

    That has `depth` commits of history or, for 0, all of it with the branches and tags.
    """
    root = Path(checkout.root)
    try:
        with tempfile.TemporaryDirectory(prefix="fleet-snapshot-") as scratch:
            contents = _Contents(root, Path(scratch), depth, submodules)
            if checkout.is_repository:
                contents.add_repository(checkout, b"")
                contents.add_manifest(checkout)
            else:
                contents.add_plain_folder()
            contents.archive(out)
    except OSError as error:
        raise UsageError(f"Cannot take a snapshot of {root}: {error}") from None


class _Contents:
    """Gathers the archive's members. Their paths are bytes, relative to the root."""

    def __init__(self, root: Path, scratch: Path, depth: int, submodules: bool) -> None:
        self._root = root
        self._root_prefix = os.path.join(bytes(root), b"")
        self._scratch = scratch
        self._built = scratch / "built"  # each new `.git`, at its place in the tree
        self._built.mkdir()
        self._depth = depth
        self._submodules = submodules
        self._files: list[bytes] = []
        self._git_dirs: list[bytes] = []
        self._declared: list[dict[str, object]] = []
        self._is_folder = {b"": True}
        self._bytes = 0
        self._bytes_by_top: Counter[bytes] = Counter()

    def add_repository(self, checkout: Checkout, prefix: bytes) -> None:
        folder = Path(checkout.root)
        listing = ask_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        self._add_listing(listing, prefix)

        git_dir = self._built / os.fsdecode(prefix) / ".git"
        _copy_repository(checkout, git_dir, self._depth, self._submodules)
        self._git_dirs.append(prefix + b".git")
        self._count(b".git", sum(pack.stat().st_size for pack in git_dir.glob("objects/pack/*")))
        if (folder / ".gitmodules").is_file():
            self._declare_submodules(checkout, prefix)

    def add_manifest(self, checkout: Checkout) -> None:
        manifest = {"commit": checkout.sha, "depth": self._depth, "submodules": self._declared}
        (self._built / ".git" / MANIFEST).write_text(json.dumps(manifest))

    def add_plain_folder(self) -> None:
        if not shutil.which("git"):
            for path in _walk(self._root):
                self._add(path)
            return
        # With an empty repository to hold on to, git applies .gitignore here too.
        dotgit.create(self._scratch / "empty")
        place = (f"--git-dir={self._scratch / 'empty'}", "--work-tree=.")
        listing = ask_git(self._root, *place, "ls-files", "-z", "--others", "--exclude-standard")
        self._add_listing(listing, b"")

    def archive(self, out: BinaryIO) -> None:
        import zstandard  # a run with no checkout step does not pay for it

        files, git_dirs, errors = (self._scratch / name for name in ("files", "gits", "errors"))
        files.write_bytes(b"".join(path + b"\0" for path in self._files))
        git_dirs.write_bytes(b"".join(path + b"\0" for path in self._git_dirs))
        command = [*dotgit.TAR, "--null"]
        command += ["--no-recursion", f"--directory={self._root}", f"--files-from={files}"]
        if self._git_dirs:
            command += ["--recursion", f"--directory={self._built}", f"--files-from={git_dirs}"]
        with (
            errors.open("wb") as stderr,
            subprocess.Popen(
                command, env=dotgit.isolated_env(), stdout=subprocess.PIPE, stderr=stderr
            ) as tar,
        ):
            assert tar.stdout
            zstandard.ZstdCompressor(level=1, write_checksum=True).copy_stream(tar.stdout, out)
        if tar.returncode not in (0, 1):  # 1: a file changed while it was read
            complaint = errors.read_text(errors="replace").partition("\n")[0]
            raise UsageError(
                f"Cannot take a snapshot of {self._root}: {complaint}. "
                "Make the file readable, or add it to .gitignore."
            )

    def _declare_submodules(self, checkout: Checkout, prefix: bytes) -> None:
        folder, config = Path(checkout.root), b""
        with suppress(UsageError):  # then none of them has a URL, which a job that needs it is told
            config = ask_git(
                folder, "config", "-z", "--no-includes", "--file=.gitmodules", "--list"
            )
        for submodule in parse_submodules(ask_git(folder, "ls-files", "-z", "--stage"), config):
            path = prefix + os.fsencode(submodule.path)
            is_included = path + b"/.git" in self._git_dirs
            if is_included or submodule.is_updated:
                self._declared.append(
                    {
                        "path": os.fsdecode(path),
                        "commit": submodule.commit,
                        "url": submodule.url,
                        "parent_url": checkout.origin,
                        "is_nested": bool(prefix),
                        "is_included": is_included,
                    }
                )

    def _add_listing(self, listing: bytes, prefix: bytes) -> None:
        # A path in conflict is listed once for each side. An untracked repository ends in a slash.
        for name in dict.fromkeys(listing.split(b"\0")[:-1]):
            path = prefix + name.removesuffix(b"/")
            if self._add(path) and (self._submodules or name.endswith(b"/")):
                folder = self._root / os.fsdecode(path)
                if (folder / ".git").exists() and (inner := describe(folder)).root == str(folder):
                    self.add_repository(inner, path + b"/")

    def _add(self, path: bytes) -> bool:
        """Adds what is at `path` now, after its parents. Returns whether that is a folder."""
        if path in self._is_folder:
            return self._is_folder[path]
        # Where a link has replaced a tracked folder, the files behind it are not in the tree.
        if not self._add(path.rpartition(b"/")[0]):
            return False
        try:
            status = os.lstat(self._root_prefix + path)
        except FileNotFoundError:
            return False
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        self._files.append(path)
        self._count(path, status.st_size)
        self._is_folder[path] = stat.S_ISDIR(status.st_mode)
        return self._is_folder[path]

    def _count(self, path: bytes, size: int) -> None:
        self._bytes += size
        self._bytes_by_top[path.partition(b"/")[0]] += size
        if self._bytes > MAX_BYTES or len(self._files) > MAX_FILES:
            ((largest, _),) = self._bytes_by_top.most_common(1)
            remedy = (
                "Lower the checkout's fetch-depth."
                if largest == b".git"
                else "Add what the job does not need to .gitignore."
            )
            raise UsageError(
                f"{self._root} is too large to send to a job: the limit is "
                f"{MAX_BYTES / 1024**3:g} GiB and {MAX_FILES:,} files, and its largest part is "
                f"'{largest.decode(errors='replace')}'. {remedy}"
            )


def _walk(root: Path) -> Iterator[bytes]:
    for parent, folders, files in os.walk(bytes(root)):
        if b".gitignore" in files or b".git" in (*folders, *files):
            raise UsageError(
                f"git is needed to tell which files in {os.fsdecode(parent)} are ignored, and it "
                "is not installed. Install git."
            )
        for name in (*folders, *files):
            yield os.path.relpath(os.path.join(parent, name), bytes(root))


def _copy_repository(checkout: Checkout, git_dir: Path, depth: int, submodules: bool) -> None:
    root = Path(checkout.root)
    wanted = ("--git-path", "objects", "--git-path", "shallow", "--git-path", "index")
    answer = os.fsdecode(ask_git(root, "rev-parse", "--show-object-format", *wanted))
    object_format, *paths = answer.removesuffix("\n").split("\n")
    objects, shallow, index = (root / path for path in paths)

    dotgit.create(git_dir, object_format)
    if index.exists():
        env = dotgit.borrowing_env(git_dir, objects) | {"GIT_WORK_TREE": str(root)}
        _copy_index(index, git_dir, env)
    recipe = dotgit.Recipe(
        objects=objects,
        shallow=dotgit.read_shallow(shallow),
        commit=checkout.sha,
        branch=checkout.branch,
        refs=_refs(checkout, depth),
        depth=depth,
        origin=checkout.origin,
        submodules=submodules,
        object_format=object_format,
    )
    steps = dotgit.build(git_dir, recipe)
    with suppress(StopIteration):
        call = next(steps)
        while True:
            call = steps.send(_run(call))


def _copy_index(index: Path, git_dir: Path, env: dict[str, str]) -> None:
    """Keeps what is staged, and drops the extensions that tie an index to its machine."""
    parts = [index, *index.parent.glob("sharedindex.*")]
    copies = [Path(shutil.copy2(part, git_dir)) for part in parts]
    plain = ("--no-split-index", "--no-untracked-cache", "--no-fsmonitor", "--force-write-index")
    _run(dotgit.Call(("update-index", *plain), env))
    for shared in copies[1:]:
        shared.unlink()


def _refs(checkout: Checkout, depth: int) -> dict[str, str]:
    wanted: Iterable[str] = ("refs/heads", "refs/tags", "refs/remotes/origin")
    if depth:
        if not checkout.ref.startswith("refs/tags/"):
            return {}
        wanted = [checkout.ref]
    listing = ask_git(Path(checkout.root), "for-each-ref", dotgit.REF_FORMAT, *wanted)
    refs = dotgit.parse_refs(listing)
    refs.pop("refs/remotes/origin/HEAD", None)
    # Workflows compare against origin/main, also in a repository that was never pushed.
    default = checkout.default_branch
    if f"refs/heads/{default}" in refs:
        refs.setdefault(f"refs/remotes/origin/{default}", refs[f"refs/heads/{default}"])
    return refs


def _run(call: dotgit.Call) -> bytes:
    done = subprocess.run(
        ["git", *call.arguments], env=call.env, input=b"", capture_output=True, check=False
    )
    if done.returncode:
        raise UsageError(
            f"git {call.arguments[0]} failed while copying the repository: "
            f"{done.stderr.decode(errors='replace').strip()}. Check it with `git fsck`."
        )
    return done.stdout
