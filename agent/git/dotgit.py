"""Builds a job's `.git` from nothing, so that only the chosen commits and refs can be in it.

The CLI does this with blocking calls and the mirrors with asyncio. So `build` runs nothing itself:
it yields each git command, and is sent that command's output.
"""

import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

# Archives a job's files as root's, readable by whichever user the image runs as.
TAR = (
    *("tar", "--create", "--file=-", "--format=gnu", "--blocking-factor=128", "--no-unquote"),
    *("--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX", "--hard-dereference"),
)
REF_FORMAT = "--format=%(objectname) %(refname)"


class Call(NamedTuple):
    arguments: tuple[str, ...]
    env: Mapping[str, str]


class Recipe(NamedTuple):
    objects: Path  # the source's object folder, which is only read
    shallow: frozenset[str]  # the commits whose parents the source lacks
    commit: str  # empty before the first commit
    branch: str  # empty for a detached HEAD
    refs: Mapping[str, str]
    depth: int  # 0 for all history
    origin: str
    submodules: bool
    object_format: str = "sha1"


def isolated_env() -> dict[str, str]:
    """An environment in which git has no configuration, credentials or terminal of the host's."""
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "HOME": os.devnull,
        "LC_ALL": "C",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "GIT_TERMINAL_PROMPT": "0",
    }


def parse_refs(listing: bytes) -> dict[str, str]:
    """Reads `OBJECT NAME` lines, as REF_FORMAT and `ls-remote` give them."""
    pairs = (line.split(maxsplit=1) for line in listing.splitlines())
    return {os.fsdecode(name): target.decode() for target, name in pairs}


def read_shallow(path: Path) -> frozenset[str]:
    return frozenset(path.read_text().split() if path.exists() else ())


def create(git_dir: Path, object_format: str = "sha1") -> None:
    """An empty repository, without the sample hooks of `git init`."""
    for folder in ("objects/pack", "objects/info", "refs/heads", "refs/tags", "hooks", "info"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    config = "[core]\n\trepositoryformatversion = 0\n"
    if object_format != "sha1":
        config = config.replace("0", "1") + f"[extensions]\n\tobjectformat = {object_format}\n"
    (git_dir / "config").write_text(config)
    (git_dir / "HEAD").write_text("ref: refs/heads/main\n")


def build(git_dir: Path, recipe: Recipe) -> Generator[Call, bytes, None]:
    """Fills a repository made by `create`. An index that is already there gets its objects too."""
    refs = dict(recipe.refs)
    if recipe.branch and recipe.commit:
        refs[f"refs/heads/{recipe.branch}"] = recipe.commit
        refs[f"refs/remotes/origin/{recipe.branch}"] = recipe.commit
    head = f"ref: refs/heads/{recipe.branch}" if recipe.branch else recipe.commit
    _write_lines(git_dir / "HEAD", [head])
    _write_lines(git_dir / "packed-refs", [f"{refs[name]} {name}" for name in sorted(refs)])
    _write_lines(git_dir / "shallow", recipe.shallow)
    with (git_dir / "config").open("a") as config:
        config.write(_config(recipe))

    env = borrowing_env(git_dir, recipe.objects)
    if recipe.depth and recipe.commit:
        _write_lines(git_dir / "shallow", (yield from _find_boundary(recipe, env)))
    # Deltas that exist are kept. Looking for more costs more time than sending the bytes does.
    # A partial clone lacks old files, and its copy may as well.
    yield Call(
        (
            *("pack-objects", "--quiet", "--all", "--indexed-objects", "--missing=allow-any"),
            *("--window=0", "--compression=1", "--delta-base-offset", "--non-empty"),
            str(git_dir / "objects/pack/pack"),
        ),
        env,
    )


def borrowing_env(git_dir: Path, objects: Path) -> dict[str, str]:
    """For a command in the new repository that may read the source's objects."""
    quoted = _quote(str(objects))  # or a colon would split the path
    return isolated_env() | {"GIT_DIR": str(git_dir), "GIT_ALTERNATE_OBJECT_DIRECTORIES": quoted}


def _find_boundary(recipe: Recipe, env: Mapping[str, str]) -> Generator[Call, bytes, set[str]]:
    """The commits at which history is cut, `depth` generations from the refs."""
    tips = {recipe.commit}
    if recipe.refs:
        tips = set((yield Call(("rev-list", "--no-walk", "--all"), env)).decode().split())
    if recipe.depth == 1:
        return tips
    # git lists commits by date, not by distance. Ask for more until all the near ones are in.
    count = recipe.depth * len(tips)
    while True:
        count *= 8
        listing = yield Call(("rev-list", "--all", "--parents", f"-{min(count, 10**9)}"), env)
        parents = {line[0]: line[1:] for line in map(str.split, listing.decode().splitlines())}
        seen, generation = set(tips), tips
        for _ in range(recipe.depth - 1):
            if not generation or not generation <= parents.keys():
                break
            generation = {parent for commit in generation for parent in parents[commit]} - seen
            seen |= generation
        if generation <= parents.keys():
            return generation | (seen & recipe.shallow)


def _config(recipe: Recipe) -> str:
    # Unpacking keeps only a file's size and time. If git compares no more than those, the index is
    # fresh in the job, and `git status` need not read every file.
    config = "[core]\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n"
    config += "[gc]\n\tauto = 0\n"
    if recipe.origin:
        config += f'[remote "origin"]\n\turl = {_quote(recipe.origin)}\n'
        config += "\tfetch = +refs/heads/*:refs/remotes/origin/*\n"
    if recipe.submodules:
        config += "[submodule]\n\tactive = .\n"
    return config


def _quote(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    """To git, even an empty `shallow` file makes a repository shallow. So none is left."""
    if text := "".join(f"{line}\n" for line in lines):
        path.write_bytes(os.fsencode(text))
    else:
        path.unlink(missing_ok=True)
