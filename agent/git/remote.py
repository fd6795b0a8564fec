"""One remote repository as one token sees it, and the local stores of what was fetched from it.

There are two stores, because a shallow fetch into a complete repository would cut its history.
Once somebody has needed all history, the complete store serves every depth.
"""

import hashlib
import os
from base64 import b64encode
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.git import dotgit, names
from agent.git.process import collect, locked, stream
from agent.protocol.errors import JobError, did_you_mean

MAX_LISTING_BYTES = 256 * 1024**2
_UNLIMITED_DEPTH = 2**31 - 1
_SETTINGS = {
    "http.lowSpeedLimit": "1",  # give up on a server that is silent for two minutes
    "http.lowSpeedTime": "120",
    "gc.autoDetach": "false",  # housekeeping stays under the lock
    "maintenance.autoDetach": "false",
    "fetch.unpackLimit": "1",  # a pack arrives whole or not at all, and is copied without work
}
_NETWORK_VARIABLES = {
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("git_ssl_cainfo", "git_ssl_capath", "ssl_cert_file", "ssl_cert_dir"),
}


class Revision(NamedTuple):
    commit: str
    ref: str = ""  # the full name that led to it, if any


class Fetched(NamedTuple):
    store: Path
    shallow: frozenset[str]
    refs: dict[str, str]  # as a clone would name them


class Remote:
    def __init__(self, folder: Path, url: str, token: str | None) -> None:
        self.url = url
        self._token = token
        digest = hashlib.sha256(url.encode()).hexdigest()[:24]
        self._folder = folder / f"{url.rpartition('/')[2]}-{digest}"
        self._complete = self._folder / "complete.git"
        self._shallow = self._folder / "shallow.git"

    async def look_up(self, ref: str, *, tags_first: bool) -> Revision:
        """Asks the server what a name stands for, and downloads no content."""
        candidates = names.ref_candidates(ref, tags_first=tags_first)
        # These two options spare the server from listing every pull request.
        named = candidates[0].startswith(("refs/heads/", "refs/tags/"))
        arguments = ["--heads", "--tags", self.url] if named else [self.url, *candidates]
        listing = await self._git(Path(os.devnull), "ls-remote", "--symref", *arguments)
        default_ref = ""
        if listing.startswith(b"ref: "):
            symbolic, _, listing = listing.partition(b"\n")
            default_ref = os.fsdecode(symbolic.split()[1])
        refs = dotgit.parse_refs(listing)
        for name in candidates:
            if commit := refs.get(f"{name}^{{}}") or refs.get(name):
                return Revision(names.check_commit(commit), default_ref if name == "HEAD" else name)
        known = (name.split("/", 2)[-1] for name in refs if not name.endswith("^{}"))
        raise JobError(
            f"{self.url} has no ref '{ref or 'HEAD'}'."
            + (did_you_mean(ref, known) or " Give a branch, a tag or a commit's full SHA.")
        )

    def store_with(self, commit: str, *, public: bool) -> Path | None:
        """The store that holds `commit`; if `public`, only where it was fetched without a token."""
        for store in (self._complete, self._shallow):
            for audience in ("public",) if public else ("public", "private"):
                if (store / "held" / f"{audience}-{commit}").exists():
                    return store
        return None

    async def fetch(self, revision: Revision, depth: int, *, tags: bool = False) -> Fetched:
        """Asks the server for the commit, which proves that the token may have it. Only what is
        not yet held is downloaded. Depth 0 brings all history, branches and tags."""
        wanted = {"refs/heads/*": "refs/remotes/origin/*"} if depth == 0 else {}
        if tags or depth == 0:
            wanted["refs/tags/*"] = "refs/tags/*"
        elif revision.ref.startswith("refs/tags/"):
            wanted[revision.ref] = revision.ref
        refspecs = [f"+{source}:{target}" for source, target in wanted.items()]
        refspecs.append(f"+{revision.commit}:refs/held/{revision.commit}")

        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        async with locked(self._folder / "lock") as lock:
            complete = depth == 0 or (self._complete / "held").exists()
            store = self._complete if complete else self._shallow
            _prepare(store)
            # Without --depth, git would not ask the server for a commit that it already has.
            await self._git(
                store,
                *("fetch", "--quiet", "--no-tags", "--prune", "--no-recurse-submodules"),
                *("--update-shallow", f"--depth={_UNLIMITED_DEPTH if complete else depth}"),
                *(self.url, *refspecs),
                lock=lock,
            )
            (store / "held").mkdir(exist_ok=True)
            (store / "held" / f"{'private' if self._token else 'public'}-{revision.commit}").touch()
            refs = {}
            if wanted:
                patterns = [target.removesuffix("*") for target in wanted.values()]
                listing = await self._git(store, "for-each-ref", dotgit.REF_FORMAT, *patterns)
                refs = dotgit.parse_refs(listing)
            return Fetched(store, dotgit.read_shallow(store / "shallow"), refs)

    async def _git(self, store: Path, *arguments: str, lock: int | None = None) -> bytes:
        command = ["git", f"--git-dir={store}", *arguments]
        return await collect(stream(command, self._env(), lock=lock), MAX_LISTING_BYTES)

    def _env(self) -> dict[str, str]:
        """The token travels here, where other users cannot read it and nothing stores it."""
        settings = dict(_SETTINGS)
        if self._token:
            credentials = b64encode(f"x-access-token:{self._token}".encode()).decode()
            settings["http.extraHeader"] = f"Authorization: Basic {credentials}"
        env = dotgit.isolated_env()
        env |= {
            name: text for name, text in os.environ.items() if name.lower() in _NETWORK_VARIABLES
        }
        env["GIT_ALLOW_PROTOCOL"] = self.url.partition(":")[0]  # also after a redirect
        env["GIT_CONFIG_COUNT"] = str(len(settings))
        for number, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return env


def read_store(store: Path, arguments: Sequence[str]) -> AsyncGenerator[bytes, None]:
    """The output of a git command that only reads objects, and so needs no lock."""
    return stream(["git", f"--git-dir={store}", *arguments], dotgit.isolated_env())


def _prepare(store: Path) -> None:
    """Call it under the lock: any file that git is still working on is then a killed fetch's."""
    if not (store / "held").exists():
        dotgit.create(store)
    for pattern in ("*.lock", "refs/**/*.lock", "objects/pack/tmp_*", "objects/pack/*.keep"):
        for leftover in store.glob(pattern):
            leftover.unlink()
