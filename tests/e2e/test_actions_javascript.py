"""JavaScript actions, and the Node that they get."""

from contextlib import closing

import pytest

from agent.worker.actions.releases import RELEASES
from tests.support.actions import CHECKOUT, action, composite, publish, said
from tests.support.fleet import DEBIAN, Agent, free_port, make_repository, one_job, write_files

STAGE = """
    const {cwd, env} = process, stage = require("path").basename(__filename, ".js");
    const write = (file, text) => require("fs").appendFileSync(env[file], text + "\\n");
    console.log(">", stage, env["INPUT_THE-NAME"], env.STATE_last);
    write("GITHUB_STATE", `last=${stage}`);
    write("GITHUB_OUTPUT", `seen=${env.INPUT_TWO_WORDS} ${env.GITHUB_ACTION_PATH} ${cwd()}`);
    process.exitCode = env.INPUT_FAIL == stage ? 1 : 0;
"""


def staged(folder=".", **runs):
    scripts = {stage: f"{stage}.js" for stage in ("pre", "main", "post")}
    inputs = {"the-name": {"default": "nobody"}, "two words": {"default": "two"}, "fail": {}}
    files = action({"using": "node20", **scripts, **runs}, folder, inputs=inputs)
    return files | {f"{folder}/{script}": STAGE for script in scripts.values()}


def stand_in(name):
    return f'#!/bin/sh\necho "> {name} $(touch $0 2>&1 | grep -o Read-only)"'


@pytest.fixture(scope="module")
def shared_agent(engine, tmp_path_factory):
    """Node 20 cannot be downloaded, 24 was, and the configured 12 needs a loader that is absent."""
    folder = tmp_path_factory.mktemp("agent")
    nodes = {
        "12/bin/node": "#!/lib/absent-loader",
        "16/bin/node": stand_in("configured"),
        f"state/node/ready/{RELEASES[24].version}/node": stand_in("downloaded"),
    }
    write_files(folder, nodes)
    actions = {
        "base_url": (folder / "server").as_uri(),
        "node": {major: str(folder / major) for major in ("12", "16", "18")},
        "node_url": f"http://127.0.0.1:{free_port()}",
    }
    with closing(Agent(folder, actions=actions)) as agent:
        yield agent.start()


def test_stages_run_in_order_with_their_inputs_and_state(agent):
    publish(agent, "acme/staged", staged() | staged("picky", **{"post-if": "success()"}))
    nested = {"uses": "acme/staged@v1", "with": {"the-name": "${{ inputs.who }}"}}
    publish(agent, "acme/wrapper", composite([nested], inputs={"who": {}}))
    make_repository(agent.project, staged("local"))
    steps = [
        CHECKOUT,
        {"id": "a", "uses": "acme/staged@v1", "with": {"The-Name": "first"}},
        "echo '> ${{ steps.a.outputs.seen }}'",
        {"uses": "acme/wrapper@v1", "with": {"who": "nested"}},
        {"uses": "./local"},
        {"uses": "acme/staged/picky@v1", "with": {"the-name": "picky", "fail": "main"}},
    ]
    out = agent.run(one_job(steps, container=DEBIAN), status=1)
    assert said(out) == [
        *(f"pre {name} undefined" for name in ("first", "nested", "picky")),
        "main first pre",
        "two /__w/_actions/acme/staged/v1 /__w/project/project",
        "main nested pre",
        "main nobody undefined",
        "main picky pre",
        *(f"post {name} main" for name in ("nobody", "nested", "first")),
    ]
    assert "The `pre` stage of ./local is not run" in out
    assert out.count("actions.node_url cannot be reached") == 1
    assert "Using the image's v" in out


def test_the_host_supplies_node_or_says_why_it_cannot(agent):
    majors = (12, 16, 18, 22, 24, 30)
    files = {}
    for major in majors:
        files |= action({"using": f"node{major}", "main": "main.js"}, str(major))
    make_repository(agent.project, files)
    steps = [{"uses": f"./{major}", "continue-on-error": True} for major in majors]
    out = agent.run(one_job([CHECKOUT, *steps]))
    assert said(out) == ["configured Read-only", "downloaded Read-only", "downloaded Read-only"]
    assert "Node 12: its build does not run on this image's C library" in out
    assert "18, which has no bin/node" in out
    assert "Install it in the image, or set actions.node.30" in out
