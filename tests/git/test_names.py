import pytest

from agent.git import names
from agent.protocol.errors import JobError

BASE = "https://git.test"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("../lib.git", "https://git.test/acme/lib"),
        ("../../other/lib/", "https://git.test/other/lib"),
        ("https://git.test/other/lib.git", "https://git.test/other/lib"),
        ("git@git.test:other/lib.git", "https://git.test/other/lib"),
        ("ssh://git@git.test:22/other/lib", "https://git.test/other/lib"),
        ("http://me@far.test/a/b/c.git", "https://far.test/a/b/c"),
        ("https://git.test.far.test:8443/lib", "https://git.test.far.test:8443/lib"),
    ],
)
def test_submodule_urls(given, expected):
    assert names.submodule_url(given, f"{BASE}/acme/app", BASE) == expected


@pytest.mark.parametrize(
    "given",
    [
        *("/srv/private", "file:///srv/private", "../../../../srv/private", "lib", "-u", ""),
        *("ext::helper", "https://localhost/a/b", "https://127.0.0.1/a/b", "https://[::1]/a/b"),
        *("https://git.test/a/../b", "https://far.test/a?b", "https://a.localhost/a/b"),
    ],
)
def test_submodule_urls_that_are_refused(given):
    with pytest.raises(JobError):
        names.submodule_url(given, f"{BASE}/acme/app", BASE)


@pytest.mark.parametrize("name", ["a", "a/b/c", "../b", "a/..", "-a/b", "a/b\n", "a/b?c", "/a"])
def test_bad_repositories(name):
    with pytest.raises(JobError, match="owner/name"):
        names.repository_url(BASE, name)


@pytest.mark.parametrize(
    "ref", ["--all", "a:b", "a b", "a..b", "v*", "a\nb", "a/", "a^", "x" * 2000]
)
def test_bad_refs(ref):
    with pytest.raises(JobError, match="not a valid ref"):
        names.ref_candidates(ref, tags_first=True)


@pytest.mark.parametrize("path", ["", "/a", "../a", "a/../..", "a\0"])
def test_bad_paths(path):
    with pytest.raises(JobError, match="not a file's path"):
        names.check_path(path)
