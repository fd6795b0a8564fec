"""Checks the names that a workflow or a repository supplies, before git sees them."""

import posixpath
import re

from agent.protocol.errors import JobError

_SEGMENT = r"(?!\.\.?(?:/|$))[A-Za-z0-9_.][A-Za-z0-9_.-]{0,99}"
_REPOSITORY = re.compile(rf"{_SEGMENT}/{_SEGMENT}")
_COMMIT = re.compile("[0-9a-fA-F]{40}")
# What `git check-ref-format` refuses, and a leading dash.
_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*[\\]|\.\.|@\{|//|^[-/.]|/\.|[/.]$|\.lock(/|$)")
_MAX_REF_LENGTH = 1024
_SERVER_URL = re.compile(r"(?:(?:https?|ssh|git)://(?:[^/@]*@)?|[^/@:]+@)([^/:]+)(:\d+(?=/))?[:/]+")
_PUBLIC_HOST = re.compile(r"([a-z0-9][a-z0-9-]*\.)+(?!localhost$)[a-z]{2,}")


def is_commit(text: str) -> bool:
    return bool(_COMMIT.fullmatch(text))


def check_commit(commit: str) -> str:
    if not is_commit(commit):
        raise JobError(f"{commit!r} is not a commit. Give all 40 digits of its SHA.")
    return commit.lower()


def repository_url(base_url: str, repository: str) -> str:
    if not _REPOSITORY.fullmatch(repository):
        raise JobError(f"{repository!r} is not a repository's name. Write it as owner/name.")
    return f"{base_url}/{repository.removesuffix('.git')}"


def ref_candidates(ref: str, *, tags_first: bool) -> list[str]:
    """The full names that `ref` may stand for, best first. An empty one is the default branch."""
    if ref in ("", "HEAD"):
        return ["HEAD"]
    if len(ref) > _MAX_REF_LENGTH or _BAD_REF.search(ref):
        raise JobError(f"{ref[:100]!r} is not a valid ref. Give a branch, a tag or a full SHA.")
    if ref.startswith("refs/"):
        return [ref]
    kinds = ("tags", "heads") if tags_first else ("heads", "tags")
    return [f"refs/{kind}/{ref}" for kind in kinds]


def check_path(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.split("/")[0] in ("", ".", "..") or not path.isprintable():
        raise JobError(f"{path!r} is not a file's path. Give it from the repository's root.")
    return normal


def submodule_url(url: str, parent_url: str, base_url: str) -> str:
    """Where to fetch a submodule: a repository under `base_url`, or HTTPS on a named host.

    The URL is built anew from checked parts, so it can name no file and no other transport.
    """
    if url.startswith(("./", "../")):
        scheme, _, location = parent_url.partition("://")
        url = f"{scheme}://{posixpath.normpath(f'{location}/{url}')}"
    url = url.rstrip("/").removesuffix(".git")
    if url.startswith(f"{base_url}/"):
        return repository_url(base_url, url.removeprefix(f"{base_url}/"))

    if server := _SERVER_URL.match(url):
        host, path = server[1].lower(), url[server.end() :]
        base = _SERVER_URL.match(f"{base_url}/")
        if base and base[1] == host and not url.startswith("http"):  # by SSH, as is common
            return repository_url(base_url, path)
        if _PUBLIC_HOST.fullmatch(host) and re.fullmatch(rf"{_SEGMENT}(/{_SEGMENT})*", path):
            port = server[2] if server[2] and url.startswith("https") else ""
            return f"https://{host}{port}/{path}"
    raise JobError(
        f"The submodule URL {url!r} is not allowed. Use a relative URL, or one that names a "
        "server which can be reached over HTTPS."
    )
