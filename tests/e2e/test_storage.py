"""Caches and artifacts, from one job's files to another's and to the user's."""

import json
import os
import random
from textwrap import dedent

import pytest

from tests.support.fleet import BUSYBOX, DEBIAN, NONROOT, one_job, until
from tests.support.git import commit, files_in, git
from tests.support.images import derived_image

SETTINGS = {"storage": {"max_upload_size": "20MB"}}


def uses(action, id=None, tolerant=False, **inputs):
    given = {name.replace("_", "-"): value for name, value in inputs.items()}
    step = {"uses": f"actions/{action}", "with": given, "continue-on-error": tolerant}
    return step | ({"id": id} if id else {})


def cache(id=None, part="", **inputs):
    return uses(f"cache{part}@v4", id, **inputs)


def upload(version=4, **inputs):
    return uses(f"upload-artifact@v{version}", **inputs)


def download(version=4, **inputs):
    return uses(f"download-artifact@v{version}", **inputs)


def in_turn(*jobs):
    """A workflow of (image, steps), where each job needs the one before it."""
    listed = {
        f"job{n}": one_job(steps, container=image, needs=[f"job{n - 1}"] * (n > 0))["jobs"]["test"]
        for n, (image, steps) in enumerate(jobs)
    }
    return {"on": "push", "jobs": listed}


def said(out, *texts):
    assert [text for text in texts if text not in out] == [], out


@pytest.fixture
def repository(agent, request):
    """With a name of its own, so that tests share no caches."""
    commit(agent.project, {"README": ""})
    url = f"https://example.test/acme/app{random.Random(request.node.name).randrange(10**9)}"
    git(agent.project, "remote", "add", "origin", url)
    return agent.project


@pytest.mark.parametrize(("saver", "restorer"), [(DEBIAN, BUSYBOX), (BUSYBOX, DEBIAN)])
def test_a_cache_keeps_files_as_they_were(agent, repository, saver, restorer):
    paths = "build\n~/.tool\n/opt/sdk\n*.o\n!skip.o\nlinked/**"
    make = """
        mkdir -p build/empty ~/.tool /opt/sdk /tmp/real; ln -s /tmp/real linked
        echo 1 >build/.run; chmod 750 build/.run; touch -t 200102030405 build/.run
        ln -s /nowhere build/link
        touch ~/.tool/a /opt/sdk/b ./-dash.o 'with space.o' skip.o linked/behind lock
    """
    check = """
        test "$(stat -c '%a %Y' build/.run) $(readlink build/link)" = "750 981173100 /nowhere"
        ls -d build/empty ~/.tool/a /opt/sdk/b ./-dash.o 'with space.o' linked/behind
        test ! -e skip.o
    """
    first = cache("c", path=paths, key="k-${{ hashFiles('lock') }}")
    hit = 'echo "hit=[${{ steps.c.outputs.cache-hit }}]"'
    out = agent.run(in_turn((saver, [first, hit, make]), (restorer, [first, hit, check])))
    said(out, "hit=[]", "hit=[true]")
    assert out.count("Saved the cache k- (") == 1


def test_keys_and_branches(agent, repository):
    def save(key):
        return [f"echo {key} >file", cache(part="/save", path="file", key=key), "rm file"]

    def restore(id, path="file", **inputs):
        outputs = f"steps.{id}.outputs"
        report = f"{id}: ${{{{ {outputs}.cache-hit }}}} ${{{{ {outputs}.cache-matched-key }}}}"
        show = f'echo "{report} [$(cat file 2>/dev/null)]"; rm -f file'
        return [cache(id, "/restore", path=path, **inputs), show]

    steps = [*save("a-1"), *save("a-2"), *save("a-1"), cache(part="/save", path="no", key="n")]
    said(agent.run(one_job(steps)), "has saved that key", "Nothing matches no.")

    git(repository, "checkout", "-b", "topic")
    steps = [
        *restore("prefix", key="b", restore_keys="z\na-"),
        *restore("lookup", key="a-1", lookup_only=True),
        *restore("paths", path="./file", key="a-1"),
        *save("a-topic"),
        *restore("own", key="a-1", restore_keys="a-"),
        cache(path="file", key="failed"),
        "touch file",
        cache(path="file", key="none", fail_on_cache_miss="True"),
    ]
    out = agent.run(one_job(steps), status=1)
    said(out, "prefix: false a-2 [a-2]", "lookup: true a-1 []", "paths:   []")
    said(out, "own: false a-topic [a-topic]", "`fail-on-cache-miss` is set")
    assert "Saved the cache failed" not in out

    git(repository, "checkout", "main")
    said(agent.run(one_job(restore("main", key="a-"))), "main: false a-2 [a-2]")


def test_a_damaged_cache_fails_once(agent, repository):
    workflow = one_job([cache(path="file", key="k"), "seq 100000 >file"])
    agent.run(workflow)
    blob = max((agent.state / "blobs/caches").iterdir(), key=lambda path: int(path.name))
    os.truncate(blob, blob.stat().st_size - 2)  # all of the tar is still there
    said(agent.run(workflow, status=1), "damaged", "has been removed")
    said(agent.run(workflow), "Saved the cache k")


def test_artifacts(agent, repository):
    make = """
        mkdir -p out/bin out/.git out/empty logs/many
        echo tool >out/bin/tool; chmod +x out/bin/tool; ln -s bin/tool out/link; ln -s no out/broken
        touch out/.git/config out/.env out/a.tmp logs/a.log; mkfifo out/pipe
        cd logs/many
        awk 'BEGIN { for (n = 1; n <= 1500; n++) printf "%0200d\\n", n }' | xargs touch
    """
    first = [
        make,
        upload(name="one", path="out\n!**/*.tmp", retention_days=1),
        upload(name="many", path="logs/many"),
        upload(name="two", path="out/bin\nlogs/*.log"),
        upload(name="file", path="logs/a.log"),
        upload(3, name="parts", path="out/bin"),
        upload(name="none", path="out/.env"),
        upload(name="none", path="no/*", if_no_files_found="error", tolerant=True),
    ]
    second = [
        "echo new >tool; mkdir -p d/e; ln -s .. d/e/loop; touch d/.h d/e/f",
        upload(name="one", path="tool", tolerant=True),
        upload(name="file", path="d", overwrite=True, include_hidden_files=True, id="up"),
        upload(3, name="parts", path="tool\nd/e/f"),
        upload(7, path="d/e/f", archive=False),
        download(name="parts", path="got/named"),
        download(pattern="{one,two}", path="got/apart"),
        download(pattern="t*", path="got/v4"),
        download(5, artifact_ids="${{ steps.up.outputs.artifact-id }}", path="got/v5"),
        download(pattern="{two,f}", merge_multiple=True, path="got/merged"),
        download(name="prats", tolerant=True),
        uses("upload-artifact/merge@v4", pattern="f*", separate_directories=1, delete_merged=1),
        "test $(cat got/named/tool) = new",
        upload(name="got", path="got", include_hidden_files=True),
    ]
    jobs = agent.results(in_turn((BUSYBOX, first), (DEBIAN, second)), status=0)
    said(jobs["job0"]["log"], "need `include-hidden-files: true`", "No files match no/*")
    said(jobs["job1"]["log"], "already uploaded an artifact named 'one'", "Did you mean 'parts'?")

    run = jobs["job0"]["run"]
    listed = {a["name"]: a for a in agent.json("artifacts", run, "--download", "saved")}
    assert list(listed) == ["got", "many", "merged-artifacts", "one", "parts", "two"]
    assert listed["one"]["expires_at"] - listed["one"]["created_at"] == pytest.approx(86400)
    saved = agent.project / "saved"
    assert len(files_in(saved / "many")) == listed["many"]["files"] == 1500
    assert files_in(saved / "merged-artifacts") == {"f/f", "file/e/f"}
    assert (saved / "one/link").read_text() == "tool\n"
    assert os.access(saved / "one/bin/tool", os.X_OK)
    expected = """
        named/tool named/d/e/f
        apart/one/bin/tool apart/one/link apart/two/out/bin/tool apart/two/logs/a.log
        v4/two/out/bin/tool v4/two/logs/a.log v5/.h v5/e/f
        merged/f merged/out/bin/tool merged/logs/a.log
    """
    assert files_in(saved / "got") == set(expected.split())
    said(agent("artifacts", run).stdout, "1,500", "merged-artifacts")
    said(agent("artifacts", run, "one", "-d", "saved", status=2).stderr, "already exists")
    said(agent("artifacts", run, "part", status=2).stderr, "Did you mean 'parts'?")

    later = one_job([download(name="parts", run_id=run), "grep new tool"])
    agent.run(later)
    git(repository, "remote", "set-url", "origin", "https://example.test/acme/another")
    said(agent.run(later, status=1), f"no run {run} with this run's repository")


def test_an_image_without_tar_can_receive_but_not_save(agent, repository, engine):
    container = engine.containers.run(DEBIAN, "sh -c 'rm /usr/bin/tar /usr/bin/find'", detach=True)
    container.wait()
    image = container.commit("fleet-test/no-tar", changes="USER 1234")
    container.remove()
    saved = cache(path="deep/build", key="k")
    first = [saved, "mkdir -p deep/build; echo kept >deep/build/file", upload(path="deep")]
    second = [
        uses("checkout@v4"),
        saved,
        download(name="artifact", path="got"),
        """
        cat deep/build/file got/build/file
        echo owners $(stat -c %u README .git/HEAD deep deep/build/file got/build got/build/file)
        """,
        upload(name="other", path="got"),
    ]
    try:
        out = agent.run(in_turn((BUSYBOX, first), ("fleet-test/no-tar", second)), status=1)
    finally:
        engine.images.remove(image.id, force=True)
    said(out, "owners" + " 1234" * 6, "needs `find` and `tar` in the job's image")


def test_a_file_that_cannot_be_read_leaves_nothing_stored(agent, repository):
    steps = [
        "mkdir -p out private; seq 300000 >out/a; touch out/z ok.log; chmod 0 out/z private",
        cache(part="/save", path="out", key="k"),
        upload(path="out", tolerant=True),
        upload(name="logs", path="*.log"),
        cache(part="/restore", path="out", key="k"),
    ]
    (job,) = agent.results(one_job(steps, container=NONROOT), status=0).values()
    said(job["log"], "The cache k was not saved", "Permission denied", "No cache was restored")
    assert [artifact["name"] for artifact in agent.json("artifacts", job["run"])] == ["logs"]
    assert len(files_in(agent.state / f"blobs/runs/{job['run']}/artifacts")) == 1


@pytest.mark.parametrize("env", [[], ["NOT-FOR-SH=1"]], ids=["launcher", "exec"])
def test_a_refusal_stops_an_upload_that_is_under_way(agent, repository, engine, env):
    steps = [
        "head -c 60000000 /dev/urandom >big; seq 300000 >small; sha256sum small >sum",
        upload(path="big", tolerant=True),
        upload(path="small"),
        upload(path="big", tolerant=True),
        "rm small",
        download(name="artifact"),
        "sha256sum -c sum",
    ]
    with derived_image(engine, "true", Env=env) as image:
        (job,) = agent.results(one_job(steps, container=image), status=0).values()
    said(job["log"], "may hold 20,000,000 bytes", "already uploaded")
    assert len(files_in(agent.state / f"blobs/runs/{job['run']}/artifacts")) == 1


def test_an_upload_starts_again_when_the_daemon_is_killed(new_agent):
    agent = new_agent().start()
    # The first `tar` stalls halfway.
    stall = dedent("""
        mv /usr/bin/tar /usr/bin/real-tar; cat >/usr/bin/tar <<'END'; chmod +x /usr/bin/tar
        #!/bin/sh
        [ "$1" = -cf ] && mkdir /tmp/once 2>/dev/null || exec real-tar "$@"
        real-tar "$@" | head -c 40000000; touch /__w/stalled; sleep 100
        END
        head -c 50000000 /dev/urandom >big; sha256sum big >sum
    """)
    steps = [
        stall,
        upload(path="big\nsum"),
        "rm big",
        download(name="artifact"),
        "sha256sum -c sum",
    ]
    run = agent.submit(one_job(steps, container=DEBIAN))
    until(lambda: list(agent.state.glob("jobs/*/mounts/work/stalled")), "tar to stall")
    agent.stop(kill=True)
    agent.start()
    assert agent.wait_for(f"{run}.1")["state"] == "succeeded", agent.log(run)
    agent.stop()
    (artifact,) = json.loads(agent("artifacts", run, "--json").stdout)
    assert (artifact["files"], len(artifact["parts"])) == (2, 1)
