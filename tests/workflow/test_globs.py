import pytest

from agent.protocol.errors import JobError
from agent.workflow.globs import Globs, matching_names

FILES = ["a.txt", ".b.txt", "[x]", "out/a.txt", "out/c.log", "out/deep/d.log", "outer/e.txt"]


def globs(text, descendants=True):
    return Globs(text, "/w[1]", "/home/me", descendants=descendants)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*.txt", "a.txt .b.txt"),
        ("**/*.log", "out/c.log out/deep/d.log"),
        ("out", "out/a.txt out/c.log out/deep/d.log"),
        ("./out//deep/", "out/deep/d.log"),
        ("a.txt/", ""),
        ("out\r\n# a comment\r\n\r\n! **/*.log\r\n", "out/a.txt"),
        ("out\n!out/deep\n!!**/d.*", "out/a.txt out/c.log out/deep/d.log"),
        ("!out/deep\nout/deep", "out/deep/d.log"),
        ("out/[^a-b].???", "out/c.log"),
        ("[[]x]", "[x]"),
        ("\\[x]", "[x]"),
        ("{a,b}.txt", ""),
        ("A.TXT", ""),
        ("**.txt", "a.txt .b.txt"),
    ],
)
def test_matches(text, expected):
    matcher = globs(text)
    assert [f for f in FILES if matcher.matches(f"/w[1]/{f}", is_folder=False)] == expected.split()


def test_without_descendants_a_folder_matches_alone():
    matcher = globs("out/\nlib/**", descendants=False)
    assert matcher.matches("/w[1]/out", is_folder=True)
    assert not matcher.matches("/w[1]/out/a", is_folder=False)
    assert matcher.matches("/w[1]/lib", is_folder=True)
    assert matcher.matches("/w[1]/lib/a/b", is_folder=False)


def test_roots_keep_their_order_and_leave_out_those_within_others():
    text = "z/a/*.c\n~/.cache\nz/*/x\n!/etc\n/opt/x[1]\nz"
    assert globs(text).roots == ["/home/me/.cache", "/w[1]/z", "/opt/x1"]


def test_a_search_is_kept_from_where_nothing_can_match():
    matcher = globs("/a/b?/lib\n/a/c\n/a/*.d", descendants=False)
    assert matcher.outlines("/a") == ["/a", "/a/b*", "/a/b*/lib", "/a/c", "/a/*.d"]
    assert matcher.depth("/a") == 2
    assert matcher.reach_into("/a/b1")
    assert not matcher.reach_into("/a/c")
    assert globs("/a").depth("/a") is None


def test_many_stars_do_not_backtrack():
    matcher = globs("/" + "**/a/" * 30 + "*a" * 30 + "b")
    assert not matcher.matches("/a" * 200 + "a" * 200, is_folder=False)


@pytest.mark.parametrize("text", ["../x", "a/../b", "a/./b", "!", "/./a"])
def test_relative_steps_are_refused(text):
    with pytest.raises(JobError, match="does not allow"):
        globs(text)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("wheel-*", "wheel-1 wheel-2"),
        ("!wheel-*", "docs log"),
        ("{docs,{l,x}og}", "docs log"),
        ("wheel-{2..9}", "wheel-2"),
        ("**", "wheel-1 wheel-2 docs log"),
        ("wheel", ""),
    ],
)
def test_names(pattern, expected):
    assert matching_names(pattern, ["wheel-1", "wheel-2", "docs", "log"]) == expected.split()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("@(a|b)", "extended glob"), ("{a,b}" * 40, "choices"), ("{0..999999999}", "choices")],
)
def test_name_patterns_that_are_refused(pattern, cause):
    with pytest.raises(JobError, match=cause):
        matching_names(pattern, [])
