"""`actions/checkout`, from the snapshot and from a server that is a folder."""

import pytest

from tests.support.fleet import DEBIAN, NONROOT, one_job
from tests.support.git import commit, git, write


def checkout(id="checkout", **inputs):
    given = {name.replace("_", "-"): value for name, value in inputs.items()}
    return {"uses": "actions/checkout@v4", "id": id, "with": given}


@pytest.fixture
def server(tmp_path):
    commit(tmp_path / "server/acme/lib", {"lib.c": "old"})
    git(tmp_path / "server/acme/lib", "tag", "v1")
    commit(tmp_path / "server/acme/lib", {"lib.c": "new", "added.c": ""})
    return tmp_path / "server"


@pytest.fixture
def agent(new_agent, server):
    agent = new_agent(actions={"base_url": server.as_uri()})
    commit(agent.project, {"README": "first", "src/a.c": "", "docs/a.md": ""})
    commit(agent.project, {"README": "committed"})
    git(agent.project, "remote", "add", "origin", "https://github.com/acme/app.git")
    return agent


def test_the_working_tree_and_other_repositories(agent, server):
    for name in ("present", "absent"):
        git(agent.project, "submodule", "add", server / "acme/lib", f"deps/{name}")
        git(agent.project, "config", "-f", ".gitmodules", f"submodule.deps/{name}.url", "../lib")
    head = commit(agent.project, {".gitmodules": (agent.project / ".gitmodules").read_text()})
    git(agent.project, "submodule", "deinit", "--force", "deps/absent")
    write(agent.project, {"src/new.c": "uncommitted", "deps/present/lib.c": "edited"})
    steps = [
        "touch stray /tmp/started",
        checkout(ref="${{ github.ref }}"),
        f"""
        test "${{{{ steps.checkout.outputs.commit }}}}" = {head}
        test "${{{{ steps.checkout.outputs.ref }}}}" = refs/heads/main
        test ! -e stray; test ! README -ot /tmp/started
        test "$(cat src/new.c)" = uncommitted
        git diff-index --quiet HEAD
        test "$(find deps | sort | xargs)" = "deps deps/absent deps/present"
        """,
        checkout("all", path="a/b", fetch_depth=0, submodules=True),
        checkout("lib", repository="acme/lib", path="lib"),
        """
        test "$(git -C a/b rev-list --count HEAD)" = 3
        test "$(cat README a/b/deps/*/lib.c lib/lib.c)" = committedneweditednew
        touch lib/built
        """,
        checkout("old", repository="acme/lib", ref="v1", path="lib", clean=False),
        'test "$(ls lib | xargs) $(cat lib/lib.c)" = "built lib.c old"',
        checkout("other", path="lib", clean=False, sparse_checkout="src"),
        """
        cd lib; test "$(ls | xargs)" = "README src workflow.yml"
        test "$(git status --porcelain | xargs)" = "?? src/new.c ?? workflow.yml"
        """,
        checkout("patterns", path="lib", sparse_checkout="*.md", sparse_checkout_cone_mode=False),
        "test -e lib/docs/a.md; test ! -e lib/README",
        checkout("again"),
        "test ! -e lib; echo \"hash ${{ hashFiles('src/new.c') != '' }}\"",
    ]
    assert "hash true" in agent.run(one_job(steps, container=DEBIAN)).splitlines()


def test_without_git_or_root_and_with_bad_inputs(agent):
    write(agent.project, {"docs/api/b.md": "", "docs/other/c.md": ""})
    bad = [
        checkout("a", path="../elsewhere"),
        checkout("b", path="link"),
        checkout("c", repository="acme/lib", lfs=True),
        checkout("d", repository="acme/lib", ref="v2"),
        checkout("e", fetch_dept=0),
    ]
    steps = [
        checkout(sparse_checkout="docs/api\n/src/", lfs=True, persist_credentials=False),
        'echo "kept $(find docs src -type f | sort | xargs)"',
        "mkdir /tmp/out; touch /tmp/out/kept; ln -s /tmp/out link",
        *(step | {"continue-on-error": True} for step in bad),
        'test -e /tmp/out/kept; echo "owners $(stat -c %u README .git/HEAD docs | xargs)"',
    ]
    out = agent.run(one_job(steps, container=NONROOT))
    for expected in (
        "kept docs/a.md docs/api/b.md src/a.c\n",
        "'../elsewhere' is outside the workspace",
        "a link leads it out of the workspace",
        "'lfs' is not supported",
        "has no ref 'v2'",
        "'fetch-dept' is not supported here. Did you mean 'fetch-depth'?",
        "owners 1234 1234 1234",
    ):
        assert expected in out
