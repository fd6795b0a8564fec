"""Remote repositories, fetched on the host and shared between jobs and processes.

Holding a commit gives nobody the right to read it. It is served only if the server has just named
it or sent it to the same token, or once sent it to a caller with no token at all.
"""

import asyncio
import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from agent.git import dotgit, names
from agent.git.process import CommandError, TooMuchOutputError, collect, stream
from agent.git.remote import MAX_LISTING_BYTES, Fetched, Remote, Revision, read_store
from agent.git.submodules import parse_submodules
from agent.protocol.errors import JobError

__all__ = ["CheckoutOptions", "Mirrors", "Revision"]

MAX_FILE_BYTES = 16 * 1024**2
MAX_TREE_BYTES = 32 * 1024**3
MAX_SUBMODULE_NESTING = 8
_PROOF_SECONDS = 60  # how long the server's word is taken that a token may read a commit
_SUBMODULES_AT_ONCE = 4
_SCRATCH_PREFIX = ".checkout-"
_ABANDONED_SECONDS = 24 * 3600
_ACCESS_DENIED = re.compile(
    "could not read Username|Authentication failed|not found|does not appear|error: 40[134]"
)


@dataclass(frozen=True, kw_only=True)
class CheckoutOptions:
    depth: int = 1  # 0 for all history, branches and tags
    tags: bool = False
    submodules: bool = False
    recursive: bool = False  # the submodules' submodules too
    sparse: Sequence[str] = ()
    sparse_cone: bool = True  # `sparse` lists folders, not .gitignore patterns


class Mirrors:
    """Failures are JobErrors. Close a stream that is not read to its end, as `aclosing` does."""

    def __init__(
        self, folder: Path, base_url: str = "https://github.com", timeout_seconds: float = 3600
    ) -> None:
        self._folder = folder.absolute()
        self._base_url = base_url.rstrip("/")
        self._timeout_seconds = timeout_seconds
        self._proofs: dict[tuple[str, str | None, str], float] = {}

    async def resolve(self, repository: str, ref: str, token: str | None) -> str:
        """The commit that `uses: repository@ref` means, if the token may read it. A tag wins over
        a branch of the same name."""
        if not names.is_commit(ref):
            return (await self.locate(repository, ref, token, tags_first=True)).commit
        url = names.repository_url(self._base_url, repository)
        async with self._explained(url):
            return await _peel(await self._hold(url, ref.lower(), token), ref.lower())

    async def locate(
        self, repository: str, ref: str, token: str | None, *, tags_first: bool = False
    ) -> Revision:
        """What to check out for a branch, a tag or a full ref; for an empty `ref`, the default
        branch. It downloads nothing, and so takes a SHA on trust."""
        url = names.repository_url(self._base_url, repository)
        if names.is_commit(ref):
            return Revision(ref.lower())
        async with self._explained(url):
            revision = await self._remote(url, token).look_up(ref, tags_first=tags_first)
        self._note_proof(url, token, revision.commit)
        return revision

    async def read(self, repository: str, commit: str, path: str, token: str | None) -> bytes:
        """One file of a commit."""
        url = names.repository_url(self._base_url, repository)
        commit, path = names.check_commit(commit), names.check_path(path)
        async with self._explained(url):
            store = await self._hold(url, commit, token)
            place = f"'{path}' in {repository} at {commit[:12]}"
            try:
                blob = read_store(store, ["cat-file", "blob", f"{commit}:{path}"])
                return await collect(blob, MAX_FILE_BYTES)
            except CommandError:
                raise JobError(f"There is no file {place}. Check the path and the ref.") from None
            except TooMuchOutputError:
                raise JobError(f"{place} is over the limit of {MAX_FILE_BYTES:,} bytes.") from None

    async def archive(
        self, repository: str, commit: str, token: str | None
    ) -> AsyncGenerator[bytes, None]:
        """A plain tar of a commit's files. Like GitHub's archives, it heeds `export-ignore`."""
        url = names.repository_url(self._base_url, repository)
        commit = names.check_commit(commit)
        async with self._explained(url):
            store = await self._hold(url, commit, token)
            await _check_size(store, commit)
        tar = read_store(store, ["-c", "tar.umask=022", "archive", "--format=tar", commit])
        async with self._explained(url, timed=False), aclosing(tar):
            async for chunk in tar:
                yield chunk

    def checkout(
        self, repository: str, revision: Revision, token: str | None, options: CheckoutOptions
    ) -> AsyncGenerator[bytes, None]:
        """A plain tar of a working tree with its `.git`. `revision` comes from `locate`."""
        url = names.repository_url(self._base_url, repository)
        if revision.ref:
            names.ref_candidates(revision.ref, tags_first=False)
        return self._tree(url, revision, token, options)

    def submodule(
        self, url: str, parent_url: str, commit: str, token: str | None, options: CheckoutOptions
    ) -> AsyncGenerator[bytes, None]:
        """Like `checkout`, for a URL from the `.gitmodules` of the repository at `parent_url`."""
        url = names.submodule_url(url, parent_url, self._base_url)
        return self._tree(url, Revision(commit), token, options)

    async def _tree(
        self, url: str, revision: Revision, token: str | None, options: CheckoutOptions
    ) -> AsyncGenerator[bytes, None]:
        revision = revision._replace(commit=names.check_commit(revision.commit))
        async with self._explained(url, timed=False), self._scratch() as tree:
            async with self._explained(url):
                await self._check_out(tree, url, revision, token, options, nesting=0)
            command = [*dotgit.TAR, f"--directory={tree}", "--null", "--files-from=-"]
            members = b"\0".join(os.listdir(bytes(tree)))
            async with aclosing(stream(command, dotgit.isolated_env(), members)) as tar:
                async for chunk in tar:
                    yield chunk

    async def _check_out(
        self,
        tree: Path,
        url: str,
        revision: Revision,
        token: str | None,
        options: CheckoutOptions,
        nesting: int,
    ) -> None:
        if options.depth == 1 and not options.tags and not revision.ref.startswith("refs/tags/"):
            fetched = Fetched(await self._hold(url, revision.commit, token), frozenset(), {})
        else:
            remote = self._remote(url, token)
            fetched = await remote.fetch(revision, options.depth, tags=options.tags)
        await _check_size(fetched.store, revision.commit)

        refs = dict(fetched.refs)
        if revision.ref.startswith("refs/pull/"):
            refs[revision.ref.replace("refs/", "refs/remotes/", 1)] = revision.commit
        on_branch = revision.ref.startswith("refs/heads/")
        recipe = dotgit.Recipe(
            objects=fetched.store / "objects",
            shallow=fetched.shallow,
            commit=await _peel(fetched.store, revision.commit),
            branch=revision.ref.removeprefix("refs/heads/") if on_branch else "",
            refs=refs,
            depth=options.depth,
            origin=url,
            submodules=options.submodules,
        )
        await _populate(tree, recipe, options)
        if options.submodules:
            await self._check_out_submodules(tree, url, token, options, nesting + 1)

    async def _check_out_submodules(
        self, tree: Path, parent_url: str, token: str | None, options: CheckoutOptions, nesting: int
    ) -> None:
        inner = replace(options, submodules=options.recursive, tags=False, sparse=())
        slots = asyncio.Semaphore(_SUBMODULES_AT_ONCE)

        async def check_out(folder: Path, given_url: str, commit: str) -> None:
            if nesting > MAX_SUBMODULE_NESTING:
                raise JobError(
                    f"Submodules nest more than {MAX_SUBMODULE_NESTING} deep in {parent_url}. "
                    "Use `submodules: true`, which takes only the first level."
                )
            url = names.submodule_url(given_url, parent_url, self._base_url)
            async with slots, self._explained(url, timed=False):
                await self._check_out(folder, url, Revision(commit), token, inner, nesting)

        submodules = await _submodules(tree, parent_url)
        try:
            async with asyncio.TaskGroup() as tasks:
                for submodule in submodules:
                    tasks.create_task(check_out(*submodule))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _hold(self, url: str, commit: str, token: str | None) -> Path:
        """A store with `commit` in it, once it is clear that the token may read the commit."""
        remote = self._remote(url, token)
        proven = self._proofs.get((url, token, commit), 0) > time.monotonic()
        store = remote.store_with(commit, public=not proven)
        if store is None:
            store = (await remote.fetch(Revision(commit), depth=1)).store
            self._note_proof(url, token, commit)
        return store

    def _note_proof(self, url: str, token: str | None, commit: str) -> None:
        now = time.monotonic()
        self._proofs = {proof: end for proof, end in self._proofs.items() if end > now}
        self._proofs[url, token, commit] = now + _PROOF_SECONDS

    def _remote(self, url: str, token: str | None) -> Remote:
        """A submodule may be on any server. Only our own is shown the token."""
        return Remote(self._folder, url, token if url.startswith(f"{self._base_url}/") else None)

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        await asyncio.to_thread(_remove_abandoned_checkouts, self._folder)
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._folder)).resolve()
        try:
            yield scratch
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch)

    @asynccontextmanager
    async def _explained(self, url: str, *, timed: bool = True) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout_seconds if timed else None):
                yield
        except TimeoutError:
            raise JobError(
                f"Fetching {url} took more than {self._timeout_seconds:g} seconds. Check this "
                "host's network, or fetch less history."
            ) from None
        except TooMuchOutputError:
            raise JobError(f"{url} has too many files or refs to list.") from None
        except (CommandError, OSError) as error:
            raise JobError(f"Cannot fetch {url}: {_advice(str(error))}") from None


def _remove_abandoned_checkouts(folder: Path) -> None:
    """A process that was killed has left its own."""
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(FileNotFoundError):
            if scratch.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def _advice(complaint: str) -> str:
    if _ACCESS_DENIED.search(complaint):
        return (
            "it does not exist, or the job's token may not read it. Check the name, and for a "
            "private repository pass a token that has access."
        )
    if "not our ref" in complaint or "unadvertised object" in complaint:
        return "the server does not have that commit. Check the SHA, and that it was pushed."
    return f"{complaint.rstrip('.')}. Check this host's network and free disk space."


async def _peel(store: Path, object_id: str) -> str:
    """People also pin to the SHA of an annotated tag."""
    try:
        answer = read_store(store, ["rev-parse", "--verify", f"{object_id}^{{commit}}"])
        return (await collect(answer, MAX_LISTING_BYTES)).decode().strip()
    except CommandError:
        raise JobError(f"{object_id} is not a commit. Give the SHA of one.") from None


async def _check_size(store: Path, commit: str) -> None:
    """A small repository can name the same objects often enough to fill any disk."""
    listing = await collect(read_store(store, ["ls-tree", "-rtl", commit]), MAX_LISTING_BYTES)
    sizes = re.finditer(rb"blob [0-9a-f]+ +([0-9]+)\t", listing)
    if sum(int(size[1]) for size in sizes) > MAX_TREE_BYTES:
        raise JobError(
            f"The files of commit {commit[:12]} are over the limit of {MAX_TREE_BYTES >> 30} GiB. "
            "Fetch them with git in a run step."
        )


async def _populate(tree: Path, recipe: dotgit.Recipe, options: CheckoutOptions) -> None:
    """The repository is new and has no filters or hooks, so no code of the remote's runs."""
    dotgit.create(tree / ".git")
    steps = dotgit.build(tree / ".git", recipe)
    with suppress(StopIteration):
        call = next(steps)
        while True:
            call = steps.send(await _git(call.arguments, call.env))
    if options.sparse:
        mode = "--cone" if options.sparse_cone else "--no-cone"
        patterns = "".join(f"{pattern}\n" for pattern in options.sparse).encode()
        try:
            await _git_in(tree, "sparse-checkout", "set", mode, "--stdin", stdin=patterns)
        except CommandError as error:
            raise JobError(f"git does not accept the sparse-checkout paths: {error}") from None
    await _git_in(tree, "-c", "checkout.workers=0", "read-tree", "--reset", "-u", "HEAD")


async def _submodules(tree: Path, url: str) -> list[tuple[Path, str, str]]:
    """The folder, URL and commit of each submodule that is due in this working tree."""
    index, config = await _git_in(tree, "ls-files", "-z", "--stage"), b""
    with suppress(CommandError):  # reported below, as the entry that is missing
        config = await _git_in(
            tree, "config", "-z", "--no-includes", "--blob=HEAD:.gitmodules", "--list"
        )
    due = []
    for submodule in parse_submodules(index, config):
        folder = tree / submodule.path
        if not (folder.is_dir() and submodule.is_updated):
            continue  # left out by a sparse checkout, or by the repository's wish
        if folder.resolve() != folder or not submodule.url:
            raise JobError(
                f"The submodule '{submodule.path}' of {url} has no usable entry in .gitmodules. "
                "Add one, or check out without submodules."
            )
        due.append((folder, submodule.url, submodule.commit))
    return due


async def _git_in(tree: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    return await _git(("-C", str(tree), *arguments), dotgit.isolated_env(), stdin)


async def _git(arguments: Sequence[str], env: Mapping[str, str], stdin: bytes = b"") -> bytes:
    return await collect(stream(["git", *arguments], env, stdin), MAX_LISTING_BYTES)
