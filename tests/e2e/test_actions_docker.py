"""Docker actions, and the tool cache."""

import json
from contextlib import closing

import pytest

from agent.worker.cleanup import owner_labels
from tests.support.actions import CHECKOUT, action, publish, said
from tests.support.fleet import (
    BUSYBOX,
    HOLD,
    NONROOT,
    Agent,
    make_repository,
    one_job,
    until,
    write_files,
)
from tests.support.hosts import amd_host
from tests.support.images import derived_image

SECRET = "hunter2-hunter2"
STAGE = """
    #!/bin/sh
    echo "> ${0#/} $# $1 $GREETING [$STATE_last] $INPUT_WHO"
    echo "last=${0#/}" >>$GITHUB_STATE
"""


@pytest.fixture(scope="module")
def shared_agent(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    write_files(folder / "tools,v:1", {"Python/3.12.1/x64/marker": "operator's"})
    actions = {"base_url": (folder / "server").as_uri(), "tool_cache": str(folder / "tools,v:1")}
    with closing(Agent(folder, actions=actions, containers={"network": "bridge"})) as agent:
        amd_host(agent.root)
        yield agent.start()


@pytest.fixture(autouse=True)
def nothing_is_left(agent, engine):
    yield
    until(lambda: not agent.leftovers(engine), "the clean-up")
    assert not engine.images.list(all=True, filters={"label": labels_of(agent)})


def labels_of(agent):
    return [f"{name}={value}" for name, value in owner_labels(agent.state).items()]


def shell(script, image=BUSYBOX, **keys):
    inputs = {"entrypoint": "sh", "args": f'-c "{script}"', **keys.pop("inputs", {})}
    return {"uses": f"docker://{image}", "with": inputs, **keys}


def test_an_image_gets_the_jobs_workspace_files_network_and_lease(agent):
    script = (
        "echo '>' $(cat note /github/workspace/note) $(ls /dev/kfd) $HOME [$OWN] $PATH;"
        "echo '>' $(wget -qO- $(cat address)/note); echo out=7 >>$GITHUB_OUTPUT"
    )
    steps = [
        "echo hello >note; hostname -i >address; httpd; echo /job/bin >>$GITHUB_PATH",
        shell(script, id="a"),
        shell("exit 5", id="b", **{"continue-on-error": True}),
        "echo '> ${{ steps.a.outputs.out }} ${{ steps.b.outcome }}'",
    ]
    container = {"image": BUSYBOX, "env": {"OWN": "the job's"}}
    out = agent.run(one_job(steps, runs_on="gpu", container=container))
    assert said(out)[0].startswith("hello hello /dev/kfd /github/home [] /")
    assert said(out)[1:] == ["hello", "7 failure"]
    assert "/job/bin" not in said(out)[0]


def test_a_dockerfile_is_built_ahead_and_runs_each_stage(agent):
    runs = {
        "using": "docker",
        "image": "image/Dockerfile",
        "args": ["${{ inputs.who }} there", ""],
        "env": {"GREETING": "hi-${{ inputs.who }}"},
        "pre-entrypoint": "/pre",
        "post-entrypoint": "/post",
    }
    dockerfile = f"""
        ARG BASE={BUSYBOX}
        FROM $BASE AS first
        ENV NVIDIA_VISIBLE_DEVICES=all
        RUN test $NVIDIA_VISIBLE_DEVICES = void && test ! -e /dev/kfd
        FROM {BUSYBOX}
        COPY . /
        RUN test ! -e /ignored -a ! -e /action.yml -a ! -e /.fleet.Dockerfile
        ENTRYPOINT ["/main"]
    """
    files = {"Dockerfile": dockerfile, ".dockerignore": "ignored", "ignored": ""}
    files |= dict.fromkeys(("pre", "main", "post"), STAGE)
    files = {f"sub/image/{name}": text for name, text in files.items()}
    publish(agent, "acme/built", files | action(runs, "sub", inputs={"who": {"default": "you"}}))
    out = agent.run(one_job([{"uses": "acme/built/sub@v1"}], runs_on="gpu"))
    assert said(out) == [
        "pre 2 you there hi-you [] you",
        "main 2 you there hi-you [pre] you",
        "post 2 you there hi-you [main] you",
    ]
    assert out.index("Building the image") < out.index("Running on")


def test_a_local_dockerfile_is_built_once_and_its_links_stay_links(agent):
    files = {
        "good/Dockerfile": f"FROM {BUSYBOX}\nCOPY . /in\nCMD echo '>' $(readlink /in/link)",
        "bad/Dockerfile": f"FROM {BUSYBOX}\nRUN echo the $((6 * 7))nd line; false",
    }
    make_repository(agent.project, files)
    steps = [
        CHECKOUT,
        f"ln -s {agent.config} good/link",
        *({"uses": "./good"},) * 2,
        {"uses": "./bad"},
    ]
    out = agent.run(one_job(steps), status=1)
    assert said(out) == [str(agent.config)] * 2
    assert out.count("Building the image of ./good") == 1
    assert "the 42nd line" in out
    assert "Cannot build the image of ./bad" in out


@pytest.mark.parametrize(
    "name", [None, "token", "the-token"], ids=["first", "launched", "executed"]
)
def test_cancel_stops_an_action_whose_secrets_the_engine_never_shows(agent, engine, name):
    script = f"trap 'echo got INT; exit' INT; strings /proc/$$/environ; echo up; {HOLD}"
    step = shell(script, inputs={name: "${{ secrets.KEY }}"} if name else {})
    job = agent.submit(one_job([step]), "--secret", f"KEY={SECRET}") + ".1"
    agent.wait_for_line(job, "up")
    assert len(shown := [container.attrs for container in agent.containers(engine)]) == 2
    assert SECRET not in json.dumps(shown)
    agent("cancel", job)
    assert agent.wait_for(job)["state"] == "cancelled"
    assert "got INT" in (lines := agent.log(job).splitlines())
    assert not name or f"INPUT_{name.upper()}=***" in lines


def test_a_timeout_stops_an_action_and_a_build(agent, engine):
    write_files(agent.project, {"Dockerfile": f"FROM {BUSYBOX}\nRUN sleep 1000"})
    limited = {"timeout-minutes": 0.03, "continue-on-error": True}
    steps = [
        CHECKOUT,
        shell("sleep 1000", **limited),
        {"uses": "./", **limited},
        f"echo up; {HOLD}",
    ]
    job = agent.submit(one_job(steps)) + ".1"
    agent.wait_for_line(job, "up")
    until(lambda: len(agent.containers(engine)) == 1, "only the job's container to be left")
    agent.release(job)
    agent.wait_for(job, "succeeded")
    assert agent.log(job).count("timed out") == 2


def test_an_image_without_sh_runs_unless_it_would_have_to_show_a_secret(agent, engine):
    with derived_image(engine, "rm /bin/sh", Entrypoint=["echo", ">"]) as image:
        step = {"uses": f"docker://{image}", "with": {"args": 'a  "b  c"'}}
        secret = step | {"env": {"KEY": "${{ secrets.KEY }}"}}
        out = agent.run(one_job([step, secret]), "--secret", f"KEY={SECRET}", status=1)
    assert said(out) == ["a b  c"]
    assert f"There is a secret in KEY, and {image} has no `sh`" in out


def test_each_job_writes_to_a_tool_cache_of_its_own(agent):
    read = "cd $RUNNER_TOOL_CACHE; echo '>' $(ls) $(cat Python/*/x64/marker); mkdir added"
    first = agent.run(
        one_job([f"{read}; echo changed >Python/3.12.1/x64/marker; cat Python/*/*/*"])
    )
    second = agent.run(one_job([read], container=NONROOT))
    assert "changed" in first.splitlines()
    assert said(first) == said(second) == ["Python operator's"]
    assert [path.name for path in (agent.folder / "tools,v:1").iterdir()] == ["Python"]
