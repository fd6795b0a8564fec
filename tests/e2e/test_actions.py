"""Composite actions, and where actions come from."""

import threading
from base64 import b64encode
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.actions import CHECKOUT, action, composite, publish, said
from tests.support.fleet import NONROOT, Agent, git, make_repository, one_job, write_files


@pytest.fixture(scope="module")
def shared_agent(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    overrides = {"Acme/Tool": "any", "acme/tool@V2": "two", "actions/cache": "any", "a/gone": "no"}
    for name in ("any", "two"):
        write_files(folder / name, composite([f"echo '> override {name}'"]))
    actions = {
        "base_url": (folder / "server").as_uri(),
        "overrides": {name: str(folder / path) for name, path in overrides.items()},
    }
    with closing(Agent(folder, actions=actions)) as agent:
        yield agent.start()


def test_nested_composites_have_their_own_inputs_steps_and_outputs(agent):
    inner = composite(
        [
            {"id": "same", "run": 'echo "text=${{ inputs.word }}!" >>$GITHUB_OUTPUT'},
            'echo "> inner [${{ inputs.who }}] $OUTER $GITHUB_ACTION_PATH"',
            "echo SET=inside >>$GITHUB_ENV; echo $GITHUB_ACTION_PATH >>$GITHUB_PATH",
        ],
        folder="inner",
        inputs={"word": {}},
        outputs={"loud": {"value": "${{ steps.same.outputs.text }}"}},
    )
    outer = composite(
        [
            {"id": "same", "uses": "./inner", "with": {"WORD": "${{ inputs.who }}"}},
            'echo "> outer ${{ inputs.job }} [$INPUT_WHO] $SET ${{ github.action_path }} $PWD"',
        ],
        folder="outer",
        inputs={"who": {"required": True}, "job": {"default": "${{ github.job }}"}},
        outputs={"result": {"value": "${{ steps.same.outputs.loud }}"}},
    )
    make_repository(agent.project, inner | outer | {"inner/tool": "#!/bin/sh\necho '> tool'"})
    steps = [
        CHECKOUT,
        {"id": "a", "uses": "./outer/", "with": {"who": "you"}, "env": {"OUTER": "given"}},
        'echo "> ${{ steps.a.outputs.result }} [${{ steps.same.outcome }}$OUTER] $SET"; tool',
    ]
    defaults = {"run": {"working-directory": "inner"}}
    assert said(agent.run(one_job(steps, defaults=defaults))) == [
        "inner [] given /__w/project/project/inner",
        "outer test [] inside /__w/project/project/outer /__w/project/project",
        "you! [] inside",
        "tool",
    ]


def test_a_failure_in_a_composite_is_judged_there_and_then_by_its_caller(agent):
    steps = [
        {"run": "exit 2", "continue-on-error": True},
        "echo '> tolerated'; exit 3",
        "echo '> skipped'",
        {"run": "echo '> inner failure'", "if": "failure()"},
    ]
    files = composite(steps, folder="fails") | composite(["echo '> fresh'"], folder="passes")
    files |= composite(["sleep 100"], folder="slow") | composite([{"uses": "./me"}], folder="me")
    make_repository(agent.project, files)
    steps = [
        CHECKOUT,
        {"id": "a", "uses": "./fails", "continue-on-error": True},
        "echo '> ${{ steps.a.outcome }} ${{ steps.a.conclusion }}'",
        {"uses": "./slow", "timeout-minutes": 0.002, "continue-on-error": True},
        {"uses": "./me"},
        {"uses": "./passes"},
        {"uses": "./passes", "if": "failure()"},
    ]
    out = agent.run(one_job(steps), status=1)
    assert said(out) == ["tolerated", "inner failure", "failure success", "fresh"]
    assert "timed out" in out
    assert "nested more than 10 deep" in out


def test_a_remote_action_follows_its_ref_and_no_job_changes_it_for_another(agent):
    script = 'cd $GITHUB_ACTION_PATH; echo "> $(cat ../data) $GITHUB_ACTION_REF"; echo x >../data'
    kit = publish(agent, "acme/kit", composite([script], folder="sub") | {"data": "one"})
    first = git(kit, "rev-parse", "HEAD")
    publish(agent, "acme/outer", composite([{"uses": "acme/kit/sub@v1"}]))
    out = agent.run(one_job([{"uses": "acme/outer@main"}], container=NONROOT))
    assert said(out) == ["one v1"]
    assert out.index(f"Fetched acme/kit@v1: commit {first}") < out.index("Running on")

    publish(agent, "acme/kit", {"data": "two"})
    steps = [{"uses": f"acme/kit/sub@{ref}"} for ref in (first, "v1")]
    out = agent.run(one_job([*steps, "echo '>' $(ls /__w/_actions/acme)"]))
    assert said(out) == [f"one {first}", "two v1", "kit"]


def test_an_unknown_or_deprecated_input_is_a_warning(agent):
    publish(agent, "acme/aged", composite(["true"], inputs={"old": {"deprecationMessage": "Why."}}))
    out = agent.run(one_job([{"uses": "acme/aged@v1", "with": {"old": 1, "odl": 2}}]))
    assert "The input 'old' is deprecated: Why." in out
    assert "The action has no input 'odl'. Did you mean 'old'?" in out


def test_an_override_wins_over_the_server_and_over_a_built_in(agent):
    steps = [{"uses": uses} for uses in ("acme/tool@v1", "ACME/tool@v2", "actions/cache@v4")]
    assert said(agent.run(one_job(steps))) == ["override any", "override two", "override any"]


def test_an_action_that_cannot_be_had_fails_only_its_own_step(agent):
    publish(agent, "acme/broken", action({"using": "composite", "step": []}))
    problems = {
        "acme/absent@v1": "it does not exist, or the job's token may not read it",
        "acme/broken@v11": "has no ref 'v11'. Did you mean 'v1'?",
        "acme/broken@v1": "acme/broken@v1/action.yml:",
        "acme/broken/sub@v1": "acme/broken/sub@v1 has no action.yml",
        "a/gone@v1": "Check actions.overrides",
        "./local": "that actions/checkout runs before it",
        "./outside": "./outside has no action.yml",
        "$/local": "paths that start with '$/' are not supported",
    }
    steps = [
        f"ln -s {agent.folder}/any outside",
        {"uses": "acme/skipped@v1", "if": "false"},
        *({"uses": uses, "continue-on-error": True} for uses in problems),
        "echo '> reached'",
    ]
    out = agent.run(one_job(steps))
    assert said(out) == ["reached"]
    assert [problem for problem in problems.values() if problem not in out] == []
    assert "acme/skipped" not in out


def test_actions_are_fetched_with_the_jobs_token(new_agent):
    shown = []

    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.headers["Authorization"])
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        agent = new_agent(actions={"base_url": f"http://127.0.0.1:{server.server_port}"})
        workflow = one_job([{"uses": "acme/private@v1"}])
        agent.run(workflow, "--secret", "GITHUB_TOKEN=the-token", status=1)
        server.shutdown()
    assert shown == [f"Basic {b64encode(b'x-access-token:the-token').decode()}"]
