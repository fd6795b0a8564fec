"""Pulling images from a real registry."""

import json
import re
import secrets
from base64 import b64encode
from contextlib import closing

import pytest

from tests.support.actions import said
from tests.support.fleet import Agent, one_job, until
from tests.support.hosts import amd_host
from tests.support.images import derived_image
from tests.support.registry import LOGIN, registry, throttled

SHOW = "echo '>' $(cat /edition)"


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    with registry(tmp_path_factory.mktemp("public")) as port:
        yield port


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with registry(tmp_path_factory.mktemp("private"), private=True) as port:
        yield port


@pytest.fixture(scope="module")
def shared_agent(engine, tmp_path_factory, public):
    aliases = {"127.0.0.1:1/original": f"127.0.0.1:{public}/app"}
    containers = {"pull": "missing", "image_aliases": aliases}
    with closing(Agent(tmp_path_factory.mktemp("agent"), containers=containers)) as agent:
        amd_host(agent.root)
        with pytest.MonkeyPatch.context() as patch:
            (login := agent.folder / "docker").mkdir()
            patch.setenv("DOCKER_CONFIG", str(login))
            agent.start()
        yield agent


@pytest.fixture
def push(engine):
    """Puts an image in a registry, and leaves none of it on the host."""

    def push(port, edition, tag=None, size=0):
        name = f"127.0.0.1:{port}/app:{tag or secrets.token_hex(4)}"
        script = f"echo {edition} >/edition; head -c {size} /dev/urandom >/padding"
        with derived_image(engine, script, name):
            assert "error" not in engine.images.push(name, auth_config=LOGIN)
        return name

    return push


def test_a_missing_image_is_pulled_once_also_through_an_alias(agent, push, public):
    name = push(public, "first", "v1")
    out = agent.run(one_job([SHOW], container="127.0.0.1:1/original:v1"))
    assert re.search(rf"Pulled {name}: (\d) of \1 layers", out)
    assert said(out) == ["first"]
    assert "Pulling" not in agent.run(one_job([SHOW], container=name))


def test_an_image_that_is_not_in_the_registry_says_what_to_do(agent, public):
    name = f"127.0.0.1:{public}/absent"
    (job,) = agent.results(one_job([SHOW], container=name)).values()
    assert job["state"] == "failed"
    assert job["reason"].startswith(f"Cannot pull {name}: ")
    assert "Check its name" in job["log"]


def test_the_policy_says_whether_the_registry_is_asked(new_agent, engine, push, public):
    name = push(public, "new")
    workflow = one_job([SHOW], container=name)
    assert f"Run `docker pull {name}`" in new_agent().run(workflow, status=1)
    with derived_image(engine, "echo old >/edition", name):
        assert said(new_agent(containers={"pull": "always"}).run(workflow)) == ["new"]


def test_what_a_jobs_credentials_pulled_is_for_those_who_can_pull_it(agent, engine, push, private):
    name = push(private, "private")

    def run(image, password=None, status=1):
        container = {"image": image}
        if password:
            container["credentials"] = LOGIN | {"password": "${{ secrets.KEY }}"}
        workflow = one_job([SHOW], container=container)
        return agent.run(workflow, "--secret", f"KEY={password}", status=status)

    assert said(run(name, LOGIN["password"], status=0)) == ["private"]
    assert "Cannot pull" in run(name, "a-wrong-password")
    assert "`credentials`" in run(name)
    assert "Cannot pull" in run(engine.images.get(name).attrs["RepoDigests"][0])

    login = b64encode(":".join(LOGIN.values()).encode()).decode()
    auths = {f"127.0.0.1:{private}": {"auth": login}}
    (agent.folder / "docker/config.json").write_text(json.dumps({"auths": auths}))
    assert said(run(name, status=0)) == ["private"]
    assert "Pulling" not in run(name, status=0)


def test_a_slow_pull_shows_progress_and_holds_no_device(agent, push, public):
    name = push(public, "slow", size=20_000_000)
    with throttled(public) as (port, released):
        name = name.replace(str(public), str(port), 1)
        job = agent.submit(one_job([SHOW], runs_on="gpu-x2", container=name)) + ".1"
        until(lambda: re.search(r"layers, \d+ of 20 MB", agent.log(job)), "a line of progress")
        agent("exec", "--runs-on", "gpu-x2", "--", "true")
        assert "Pulled" not in agent.log(job)
        released.set()
        agent.wait_for(job, "succeeded")
    assert said(agent.log(job)) == ["slow"]
