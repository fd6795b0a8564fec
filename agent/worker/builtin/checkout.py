"""`actions/checkout`: from the run's snapshot, or from the host's mirrors."""

import posixpath
import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ValidationError

from agent.git.mirror import CheckoutOptions, Mirrors, Revision
from agent.git.names import is_commit
from agent.git.submodules import MANIFEST
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.builtin import refs, streams
from agent.worker.builtin.inputs import Inputs, Unused, github, lines, unsupported
from agent.worker.invocation import Invocation
from agent.worker.transfer import shell

_MAX_MANIFEST_BYTES = 4 << 20

# Each script starts in the checkout's folder, $2, once no link has led that out of the workspace.
_ENTER = """
set -e
cd -P "$1"; workspace=$PWD
[ -d "$2" ] || { rm -f "$2"; mkdir -p "$2"; }
cd -P "$2"
case $PWD/ in "$workspace"/*) ;; *) echo "a link leads it out of the workspace"; exit 1 ;; esac
shift 2
"""
_EMPTY = """
rm -rf -- * .[!.]* ..?* 2>/dev/null || { chmod -R u+w .; rm -rf -- * .[!.]* ..?*; }
"""
_REMOVE_TRACKED = """
! command -v git >/dev/null || git read-tree --reset -u "$(git hash-object -t tree /dev/null)"
rm -rf .git
"""
_REMOVE_SUBMODULES = 'for path; do rm -rf -- "$path"; mkdir -p -- "$path"; done'
# The files have new times, and until the index knows them `git diff-index` sees changes.
_REFRESH = f"""
rm -f .git/{MANIFEST}
git update-index -q --refresh >/dev/null 2>&1 || :
[ ! -f .gitmodules ] ||
    git submodule -q foreach --recursive 'git update-index -q --refresh || :' >/dev/null 2>&1 || :
"""
_KEEP_CONES = """
prune() (
    parent=$1; shift
    for path in "$parent"* "$parent".[!.]* "$parent"..?*; do
        [ -d "$path" ] && [ ! -L "$path" ] && [ "${path##*/}" != .git ] || continue
        leads_on=
        for cone; do
            case $cone in "$path") continue 2 ;; "$path"/*) leads_on=yes ;; esac
        done
        if [ "$leads_on" ]; then prune "$path/" "$@"; else rm -rf -- "$path"; fi
    done
)
prune "" "$@"
"""
_SPARSE = """
command -v git >/dev/null && [ -d .git ] || { echo "no git"; exit; }
git update-index -q --refresh >/dev/null || :
git config core.sparseCheckout true
git config core.sparseCheckoutCone "$1"
shift
printf '%s\\n' "$@" | git sparse-checkout set --stdin
"""


class CheckoutInputs(Inputs):
    repository: str = ""
    ref: str = ""
    token: str = ""
    path: str = "."
    clean: bool = True
    fetch_depth: int = 1
    fetch_tags: bool = False
    submodules: Annotated[Literal["false", "true", "recursive"], BeforeValidator(str.lower)] = (
        "false"
    )
    sparse_checkout: Annotated[tuple[str, ...], BeforeValidator(lines)] = ()
    sparse_checkout_cone_mode: bool = True
    lfs: bool = False
    ssh_key: str = ""
    github_server_url: str = ""
    allow_unsafe_pr_checkout: bool = False
    filter: Unused = ""
    persist_credentials: Unused = ""
    set_safe_directory: Unused = ""
    show_progress: Unused = ""
    ssh_known_hosts: Unused = ""
    ssh_strict: Unused = ""
    ssh_user: Unused = ""


class _Submodule(BaseModel, defer_build=True):
    path: str
    commit: str
    url: str
    parent_url: str
    is_nested: bool
    is_included: bool


class _Manifest(BaseModel, defer_build=True):
    commit: str = ""
    depth: int = 0
    submodules: list[_Submodule] = []


async def checkout(step: Invocation) -> None:
    await _Checkout(step, CheckoutInputs.parse(step.inputs)).run()


class _Checkout:
    def __init__(self, step: Invocation, inputs: CheckoutInputs) -> None:
        settings, workspace = step.site.settings, step.site.workspace
        self._step = step
        self._inputs = inputs
        self._github = github(step)
        self._repository = inputs.repository or self._github["repository"]
        self._token = inputs.token or self._github["token"] or None
        self._base_url = step.site.assignment.home(settings.actions.base_url)
        self._mirrors = Mirrors(settings.state_dir / "mirrors", self._base_url)
        self._folder = posixpath.normpath(posixpath.join(workspace, inputs.path))
        if not f"{self._folder}/".startswith(f"{workspace}/"):
            raise JobError(
                f"The path '{inputs.path}' is outside the workspace. Give one within {workspace}.",
                Cause.WORKFLOW,
            )
        self._options = CheckoutOptions(
            depth=max(inputs.fetch_depth, 0),
            tags=inputs.fetch_tags,
            submodules=inputs.submodules != "false",
            recursive=inputs.submodules == "recursive",
            sparse=inputs.sparse_checkout,
            sparse_cone=inputs.sparse_checkout_cone_mode,
        )

    async def run(self) -> None:
        step, ref, context = self._step, self._inputs.ref, self._github
        if not self._inputs.allow_unsafe_pr_checkout:
            refs.refuse_fork_code(context, self._inputs.repository, ref)
        is_own = self._repository.lower() == context["repository"].lower()
        if is_own and step.site.assignment.snapshot and (not ref or ref in refs.own_names(context)):
            revision = await self._from_snapshot()
        elif is_own and not ref:
            revision = await self._from_mirror(Revision(context["sha"], context["ref"]))
        else:
            revision = await self._from_mirror(None)
        await self._script("Cannot finish the checkout in", _REFRESH)
        step.effects.outputs["ref"] = "" if is_commit(ref) else ref or revision.ref
        step.effects.outputs["commit"] = revision.commit

    async def _from_mirror(self, revision: Revision | None) -> Revision:
        inputs, mirrors = self._inputs, self._mirrors
        if inputs.lfs:
            raise unsupported("lfs", "Run `git lfs pull` in a later step.")
        if inputs.ssh_key:
            raise unsupported("ssh-key", "Give a `token` that may read the repository.")
        if inputs.github_server_url.rstrip("/") not in ("", self._base_url):
            raise unsupported("github-server-url", f"This host fetches from {self._base_url}.")
        revision = revision or await mirrors.locate(self._repository, inputs.ref, self._token)
        self._step.site.log.note(f"Checking out {self._repository} at {revision.commit[:12]}")
        tar = mirrors.checkout(self._repository, revision, self._token, self._options)
        await self._make_room()
        await streams.place(self._step, tar, self._folder)
        return revision

    async def _from_snapshot(self) -> Revision:
        log, options = self._step.site.log, self._options
        log.note(f"Checking out {self._repository} as it was when the run was submitted")
        await self._make_room()
        # New times, as git gives: with the old ones, a cached build could pass for up to date.
        await streams.download(self._step, "snapshot", self._folder)
        manifest = self._manifest()
        if self._read(".git/shallow") and not 0 < options.depth <= (
            manifest.depth or options.depth
        ):
            log.warning(
                "There is less history than `fetch-depth` asks for. Run from a full clone, and "
                "give the depth in a checkout step of the workflow itself."
            )
        # The snapshot has the submodules that were checked out, if any step of the run wants them.
        surplus = [s.path for s in manifest.submodules if s.is_included and not self._wants(s)]
        if surplus:  # the outer ones last, so that they end up empty
            surplus.sort(reverse=True)
            await self._script("Cannot empty the submodules of", _REMOVE_SUBMODULES, *surplus)
        if options.sparse:
            await self._make_sparse()
        for submodule in manifest.submodules:
            if self._wants(submodule) and not submodule.is_included:
                await self._fetch(submodule)
        return Revision(manifest.commit or self._github["sha"], self._github["ref"])

    async def _make_sparse(self) -> None:
        """git alone would leave what is uncommitted, and the image may have no git."""
        paths, is_cone = self._options.sparse, self._options.sparse_cone
        failure = "Cannot make a sparse checkout in"
        if is_cone:
            paths = [posixpath.normpath(path.strip("/")) for path in paths]
            await self._script(failure, _KEEP_CONES, *paths)
        said = await self._script(failure, _SPARSE, str(is_cone), *paths)
        if said == "no git" and not is_cone:
            self._step.site.log.note("All files are checked out: patterns need git in the image.")

    def _wants(self, submodule: _Submodule) -> bool:
        return self._options.recursive if submodule.is_nested else self._options.submodules

    async def _fetch(self, submodule: _Submodule) -> None:
        site, folder = self._step.site, f"{self._folder}/{submodule.path}"
        if not site.folder.has(folder):
            return  # left out by a sparse checkout
        site.log.note(f"Fetching the submodule {submodule.path}")
        own_url = f"{self._base_url}/{self._repository}"
        tar = self._mirrors.submodule(
            submodule.url,
            submodule.parent_url if submodule.is_nested else own_url,
            submodule.commit,
            self._token,
            replace(self._options, submodules=self._options.recursive, tags=False, sparse=()),
        )
        await streams.place(self._step, tar, folder)

    async def _make_room(self) -> None:
        """`clean: false` keeps untracked files, but only those of the same repository."""
        keeps = not self._inputs.clean and self._holds_the_repository()
        await self._script("Cannot check out into", _REMOVE_TRACKED if keeps else _EMPTY)

    def _holds_the_repository(self) -> bool:
        if (config := self._read(".git/config")) is None:
            return False
        origin = re.search(rb'\[remote "origin"\]\s+url = .*/([^/]+/[^/]+?)(?:\.git)?"?\n', config)
        held = origin[1].decode(errors="replace") if origin else self._github["repository"]
        return bool(held.lower() == self._repository.lower())

    def _manifest(self) -> _Manifest:
        try:
            return _Manifest.model_validate_json(self._read(f".git/{MANIFEST}") or b"{}")
        except ValidationError:
            raise JobError("Cannot read the snapshot. Upgrade `agent`, and run again.") from None

    def _read(self, name: str) -> bytes | None:
        return self._step.site.folder.read(f"{self._folder}/{name}", _MAX_MANIFEST_BYTES)

    async def _script(self, failure: str, script: str, *arguments: str) -> str:
        places = (self._step.site.workspace, self._folder)
        failure = f"{failure} {self._folder}"
        return await shell(self._step.containers, failure, _ENTER + script, *places, *arguments)
