"""The workflow language, from `agent run` through the hub to the engine and back."""

import json
import re

import pytest

from tests.support.fleet import (
    BUSYBOX,
    HOLD,
    NONROOT,
    git,
    make_repository,
    one_job,
    write_files,
)


def lines(text):
    return text.splitlines()


def rows(table):
    """The cells that are not empty, for each line."""
    return [re.split(r"  +", line.strip()) for line in lines(table)]


def closing_list(out):
    """Each job's state and reason, by name."""
    heading = re.search(r"^JOB +NAME +STATE +TIME +REASON$", out, re.MULTILINE)
    column = heading[0].index("REASON")
    listed = lines(out[heading.end() :].strip())[:-1]
    return {rows(line)[0][1]: (rows(line)[0][2], line[column:]) for line in listed}


def jobs_of(agent, run):
    return {job["name"]: job for job in agent.json("jobs", "--run", run)}


GRAPH = """
    name: Graph
    run-name: Graph for ${{ vars.WHO }}
    on: push
    jobs:
      build:
        runs-on: ubuntu-latest
        outputs:
          wheel: ${{ steps.make.outputs.wheel }}
          flaky: ${{ steps.flaky.outcome }} ${{ steps.flaky.conclusion }}
        steps:
          - {id: flaky, run: exit 1, continue-on-error: true}
          - {id: make, run: echo wheel=a.whl >> "$GITHUB_OUTPUT"}
      experiment:
        runs-on: ubuntu-latest
        continue-on-error: true
        steps: [run: exit 2]
      test:
        needs: [build, experiment]
        runs-on: gpu
        steps:
          - name: Check
            run: echo "${{ join(needs.build.outputs.*, ' ') }}"; exit 3
      publish: &echo
        needs: test
        runs-on: gpu
        steps: [run: echo published]
      mirror: *echo
      announce:
        needs: publish
        runs-on: gpu
        steps: [run: echo announced]
      nightly:
        if: github.event_name == 'schedule'
        runs-on: tpu
        steps: [run: echo nightly]
      report:
        needs: [test, publish, experiment]
        if: failure()
        runs-on: ubuntu-latest
        steps:
          - run: echo ${{ join(needs.*.result, ' ') }}
"""


def test_a_graph_runs_and_ends_with_each_result_and_its_reason(agent):
    out = agent.run(GRAPH, "--var", "WHO=Ada", status=1)

    assert re.fullmatch(r"Run \d+: Graph for Ada \(event: push\)", lines(out)[0])
    assert "[test] a.whl failure success" in lines(out)
    assert "[report] failure skipped success" in lines(out)
    after_test = ("skipped", "it needs every job before it to succeed, and 'test' failed")
    assert closing_list(out) == {
        "build": ("succeeded", ""),
        "experiment": (
            "failed",
            "allowed by 'continue-on-error': step 'Run exit 2' failed: exit status 2",
        ),
        "test": ("failed", "step 'Check' failed: exit status 3"),
        "publish": after_test,
        "mirror": after_test,
        "announce": after_test,
        "nightly": ("skipped", "its condition is false: github.event_name == 'schedule'"),
        "report": ("succeeded", ""),
    }
    assert re.fullmatch(r"Run \d+ failed: 'test' failed", lines(out)[-1])


def test_a_job_that_may_fail_does_not_fail_the_run(agent):
    outcome = json.loads(agent.run(GRAPH, "-j", "experiment", "--json"))
    assert outcome["state"] == "succeeded"
    assert [(job["name"], job["state"]) for job in outcome["jobs"]] == [("experiment", "failed")]


def test_a_run_that_skips_every_job_says_so(agent):
    assert lines(agent.run(GRAPH, "-j", "nightly"))[-1].endswith("skipped every job.")


def test_a_jobs_defaults_override_the_workflows_one_by_one(agent):
    workflow = one_job(
        ['echo "$PWD $VIA"', {"run": 'echo "$PWD $VIA."', "shell": "sh"}],
        defaults={"run": {"working-directory": "/tmp"}},
    ) | {"defaults": {"run": {"working-directory": "/bin", "shell": "env VIA=default sh {0}"}}}
    assert {"/tmp default", "/tmp ."} <= set(lines(agent.run(workflow)))


def test_a_blocked_job_holds_no_device_and_a_cancel_spares_always(agent):
    run = agent.submit(f"""
        on: push
        jobs:
          build:
            runs-on: ubuntu-latest
            steps:
              - run: {HOLD}
          test: {{needs: build, runs-on: gpu-x2, steps: [run: echo tested]}}
          tidy:
            needs: [build, test]
            if: always()
            runs-on: ubuntu-latest
            steps:
              - run: echo ${{{{ join(needs.*.result, ' ') }}}}
    """)
    agent.wait_for(f"{run}.1", "running")
    test = jobs_of(agent, run)["test"]
    assert (test["state"], test["reason"]) == ("blocked", "waiting for 'build'")
    agent("exec", "--runs-on", "gpu-x2", "--", "true")

    agent("cancel", run)
    assert "[tidy] cancelled cancelled" in lines(agent("logs", "--follow", run).stdout)
    assert agent.job(test["id"])["started_at"] is None


MATRIX = """
    on: push
    jobs:
      plan:
        runs-on: ubuntu-latest
        outputs:
          cards: ${{ steps.count.outputs.cards }}
        steps:
          - id: count
            run: echo 'cards=${{ vars.CARDS || '[1, 2]' }}' >> "$GITHUB_OUTPUT"
      test:
        needs: plan
        strategy:
          matrix:
            cards: ${{ fromJSON(needs.plan.outputs.cards) }}
            suite: [unit, model]
            exclude: [{cards: 2, suite: unit}]
            include: [{suite: model, image: fleet-test/nonroot}]
        runs-on: gpu-x${{ matrix.cards }}
        container: ${{ matrix.image || 'fleet-test/busybox' }}
        steps:
          - run: echo "$(ls /dev/dri | wc -l) cards, user $(id -u), ${{ strategy.job-index }}"
      docs:
        runs-on: ubuntu-latest
        steps: [run: echo docs]
"""


def test_a_matrix_from_an_earlier_job_picks_each_legs_devices_and_image(agent):
    out = agent.run(MATRIX)
    assert {
        "[test (1, unit)] 1 cards, user 0, 0",
        "[test (1, model)] 1 cards, user 1234, 1",
        "[test (2, model)] 2 cards, user 1234, 2",
    } <= set(lines(out))
    legs = ["test (1, unit)", "test (1, model)", "test (2, model)"]
    assert list(closing_list(out)) == ["plan", *legs, "docs"]


def test_one_job_and_one_leg_run_with_what_they_need(agent):
    out = agent.run(MATRIX, "-j", "test", "--matrix", "cards=2")
    assert set(closing_list(out)) == {"plan", "test (2, model)"}
    assert "[test (2, model)] 2 cards, user 1234, 2" in lines(out)


def test_a_leg_that_turns_out_not_to_exist_fails_the_run_by_name(agent):
    out = agent.run(MATRIX, "-j", "test", "--matrix", "cards=3", status=1)
    assert "'cards=3'" in lines(out)[-1]


@pytest.mark.parametrize(
    ("cards", "cause"),
    [("[1, 2", "bad JSON"), (str(list(range(200))), "over 256 legs")],
    ids=["not JSON", "too large"],
)
def test_a_bad_matrix_from_an_earlier_job_fails_with_its_line(agent, cards, cause):
    out = agent.run(MATRIX, "-j", "test", "--var", f"CARDS={cards}", status=1)
    state, reason = closing_list(out)["test"]
    assert state == "failed"
    assert re.match(rf"workflow.yml:1[34]:\d+: .*{cause}", reason)


@pytest.mark.parametrize(
    ("fail_fast", "others"), [(True, "cancelled"), (False, "succeeded")], ids=["on", "off"]
)
def test_fail_fast_and_max_parallel(agent, fail_fast, others):
    strategy = {"fail-fast": fail_fast, "max-parallel": 2, "matrix": {"status": [1, 0, "00"]}}
    run = agent.submit(one_job([f"{HOLD}; exit ${{{{ matrix.status }}}}"], strategy=strategy))
    failing, beside, behind = jobs_of(agent, run).values()
    assert behind["state"] == "blocked"
    assert behind["reason"] == "waiting for its turn: 'max-parallel' is 2"
    agent.wait_for(beside["id"], "running")

    agent.release(failing["id"])
    agent.wait_for(failing["id"], "failed")
    for job in (beside, behind):
        if not fail_fast:
            agent.release(job["id"])
        reason = agent.wait_for(job["id"], others)["reason"]
        assert reason == ("'test (1)' failed, and 'fail-fast' is on" if fail_fast else None)


CALLED = """
    on:
      workflow_call:
        inputs:
          cards: {type: number, default: 1}
          slow: {type: boolean, required: true}
        secrets:
          KEY: {required: true}
        outputs:
          seen:
            value: ${{ jobs.test.outputs.seen }}
    jobs:
      test:
        runs-on: gpu-x${{ inputs.cards }}
        outputs:
          seen: ${{ steps.look.outputs.seen }}
        steps:
          - id: look
            env:
              KEY: ${{ secrets.KEY }}
              OTHER: ${{ secrets.OTHER }}
            run: |
              echo "key: $KEY"
              echo seen=$(ls /dev/dri | wc -l) ${{ inputs.slow && 'slow' || 'fast' }} \\
                ${#KEY} ${#OTHER} ${CALLER-unset} >> "$GITHUB_OUTPUT"
"""
SECRETS = ("--secret", "KEY=seven77", "--secret", "OTHER=eleven11111")


def test_a_called_workflow_gets_only_what_is_passed_and_hands_outputs_back(agent):
    agent.workflow(CALLED, ".github/workflows/called.yml")
    caller = """
        on: push
        env: {CALLER: set}
        jobs:
          named:
            uses: ./.github/workflows/called.yml
            with: {cards: 2, slow: true}
            secrets:
              KEY: ${{ secrets.OTHER }}
          inherited:
            uses: ./.github/workflows/called.yml
            with:
              slow: ${{ github.event_name == 'schedule' }}
            secrets: inherit
          report:
            needs: [named, inherited]
            runs-on: ubuntu-latest
            steps:
              - run: echo "${{ join(needs.*.outputs.seen, ', ') }}"
    """
    out = agent.run(caller, *SECRETS)
    assert "[report] 2 slow 11 0 unset, 1 fast 7 11 unset" in lines(out)
    assert {"[named / test] key: ***", "[inherited / test] key: ***"} <= set(lines(out))


def test_a_remote_workflow_is_read_at_its_ref_and_calls_its_own_neighbours(new_agent, tmp_path):
    outer = """
        on:
          workflow_call:
            outputs:
              seen:
                value: ${{ jobs.inner.outputs.seen }}
        jobs:
          inner:
            uses: ./.github/workflows/called.yml
            with: {slow: true}
            secrets: inherit
    """
    on_the_cpu = CALLED.replace("gpu-x${{ inputs.cards }}", "ubuntu-latest")
    files = {".github/workflows/outer.yml": outer, ".github/workflows/called.yml": on_the_cpu}
    library = make_repository(tmp_path / "forge/acme/ci", files)
    git(library, "tag", "v1")
    git(library, "rm", "-r", ".github")
    git(library, "commit", "--message=Remove the workflows")

    def caller(ref):
        workflow = one_job(["echo ${{ needs.shared.outputs.seen }}"], needs="shared")
        uses = f"acme/ci/.github/workflows/outer.yml@{ref}"
        workflow["jobs"]["shared"] = {"uses": uses, "secrets": "inherit"}
        return workflow

    agent = new_agent(actions={"base_url": (tmp_path / "forge").as_uri()}).start()
    out = agent.run(caller("v1"), *SECRETS)
    assert "[test] 0 slow 7 11 unset" in lines(out)
    assert set(closing_list(out)) == {"shared / inner / test", "test"}
    for ref in ("main", "v2"):
        said = agent("run", agent.workflow(caller(ref)), status=2).stderr
        assert re.match(rf"workflow.yml:\d+:\d+: .*acme/ci/.github/workflows/outer.yml@{ref}", said)


DISPATCH = """
    on:
      schedule: [cron: 0 3 * * *]
      pull_request:
      workflow_dispatch:
        inputs:
          suite: {type: choice, options: [fast, full], required: true}
          cards: {type: number, default: 1}
          profile: {type: boolean}
    jobs:
      test:
        runs-on: ubuntu-latest
        steps:
          - env:
              TYPED: ${{ toJSON(inputs) }}
              TEXT: ${{ toJSON(github.event.inputs) }}
              LABELS: ${{ join(github.event.pull_request.labels.*.name) }}
            run: |
              echo typed: $TYPED; echo text: $TEXT
              echo $GITHUB_EVENT_NAME $GITHUB_REF $LABELS
              echo payload: $(cat "$GITHUB_EVENT_PATH")
"""


def printed_json(out, name):
    return json.loads(re.search(rf"^{name}: (.*)$", out, re.MULTILINE)[1])


def test_inputs_are_typed_and_the_payload_comes_from_the_checkout(agent):
    make_repository(agent.project, {})
    git(agent.project, "switch", "--create", "topic")
    git(agent.project, "remote", "add", "origin", "git@forge.example:acme/kernels.git")
    out = agent.run(DISPATCH, "--input", "suite=full", "--input", "Profile=True")

    assert lines(out)[0].endswith("(event: workflow_dispatch)")
    assert "workflow_dispatch refs/heads/topic" in lines(out)
    assert printed_json(out, "typed") == {"suite": "full", "cards": 1, "profile": True}
    assert printed_json(out, "text") == {"suite": "full", "cards": "1", "profile": "true"}
    assert printed_json(out, "payload")["repository"]["full_name"] == "acme/kernels"


def test_a_payload_from_a_file_is_used_as_it_is(agent):
    payload = {"number": 42, "pull_request": {"labels": [{"name": "gpu"}, {"name": "größe"}]}}
    (agent.project / "event.json").write_text(json.dumps(payload), "utf-8-sig")
    out = agent.run(DISPATCH, "--event", "pull_request", "--payload", "event.json")
    assert "pull_request refs/pull/42/merge gpu,größe" in lines(out)
    assert printed_json(out, "payload") == payload


@pytest.mark.parametrize(
    ("inputs", "cards"), [(None, 1), ({"Suite": "fast", "cards": "2", "profile": None}, 2)]
)
def test_the_command_line_adds_to_a_payloads_inputs(agent, inputs, cards):
    write_files(agent.project, {"event.json": json.dumps({"inputs": inputs})})
    out = agent.run(DISPATCH, "--payload", "event.json", "--input", "suite=full")
    assert printed_json(out, "typed") == {"suite": "full", "cards": cards, "profile": False}


def test_a_dry_run_shows_the_graph_with_devices_and_images_and_runs_nothing(agent):
    agent.workflow(CALLED, ".github/workflows/called.yml")
    workflow = (
        MATRIX
        + """\
      sizes:
        name: With ${{ matrix.cards }} cards
        needs: [docs, plan]
        if: needs.plan.outputs.cards
        strategy: {matrix: {cards: [2, 4]}}
        uses: ./.github/workflows/called.yml
        with: {cards: "${{ matrix.cards }}", slow: false}
        secrets: inherit
      release:
        if: github.ref_type == 'tag'
        runs-on: gpu
        steps: [run: echo released]
      small:
        runs-on: gfx1100
        container: fleet-test/nonroot
        steps: [run: echo small]
    """
    )
    before = agent.json("jobs")
    call = [["calls .github/workflows/called.yml"], ["may run: that depends on 'plan'"]]
    assert rows(agent.run(workflow, "--dry-run")) == [
        ["Dry run: workflow.yml (event: push)"],
        [""],
        ["JOB", "DEVICES", "IMAGE", "NEEDS"],
        ["plan", "none", BUSYBOX],
        ["docs", "none", BUSYBOX],
        ["release"],
        ["skipped: its condition is false: github.ref_type == 'tag'"],
        ["small", "1 x AMD Radeon PRO W7900", NONROOT],
        ["test", "?", "?", "plan"],
        ["known after 'plan': matrix, runs-on, container"],
        ["sizes (2)", "docs, plan"],
        *call,
        ["↳ test", "2 x AMD Radeon PRO W7900", BUSYBOX],
        ["may run: that depends on 'plan'"],
        ["sizes (4)", "docs, plan"],
        *call,
        ["↳ test"],
        ["may run: that depends on 'plan'"],
        [
            "no host can run it: label 'gpu-x4' needs 4 devices and the host has 2."
            " Did you mean 'gpu-x2'?"
        ],
    ]
    assert agent.json("jobs") == before


def test_a_workflow_is_found_from_any_folder_and_a_near_miss_is_named(agent, tmp_path):
    make_repository(agent.project, {".github/workflows/nightly.yml": MATRIX})
    (tmp_path / "link").symlink_to(agent.project)
    through_link = tmp_path / "link/.github/workflows/nightly.yml"
    out = agent("run", through_link, "--dry-run", cwd=agent.project / ".github").stdout
    assert lines(out)[0] == "Dry run: .github/workflows/nightly.yml (event: push)"
    said = agent("run", "nightly.yaml", status=2).stderr
    assert "Did you mean '.github/workflows/nightly.yml'?" in said


def matrix_of(legs):
    return one_job(["true"], strategy={"matrix": {"n": list(range(legs))}})


def calling(name):
    return {"on": "workflow_call", "jobs": {"call": {"uses": f"./.github/workflows/{name}.yml"}}}


def alias_bomb():
    levels = (f"  - &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(12))
    return "on: push\njobs:\n  - &l0 [x]\n" + "".join(levels)


REFUSALS = {
    "missing input": (DISPATCH, [], r"workflow.yml:6:7: .*'suite' is required.*--input suite="),
    "bad choice": (DISPATCH, ["--input", "suite=ful"], "Did you mean 'full'"),
    "other event": (DISPATCH, ["--event", "push"], "It runs on: schedule, pull_request, work"),
    "missing secret": (CALLED, ["--input", "slow=true"], "'KEY' is required.*--secret KEY"),
    "unknown job": (MATRIX, ["-j", "tset"], "no job 'tset'. Did you mean 'test'"),
    "unknown leg": (matrix_of(2), ["--matrix", "n=2"], "'n' can be: '0', '1'"),
    "bad payload": (DISPATCH, ["--payload", "workflow.yml"], "yml:1: .*not valid JSON.*at 'on:'"),
    "deep payload": (DISPATCH, ["--payload", "deep.json"], "deep.json: .*nested too deeply"),
    "missing callee": (calling("absent"), [], r"workflow.yml:5:\d+: .*no workflow .*absent.yml"),
    "call depth": (calling(1), [], r"9.yml:5:\d+: .*over 10 workflows deep"),
    "size": ("on: push\n" + "#" * (1 << 20), [], "workflow.yml:1:1: .*1 MiB"),
    "aliases": (alias_bomb(), [], r"workflow.yml:\d+:\d+: .*100,000"),
    "expression": (one_job([f"echo ${{{{ {'!' * 60}1 }}}}"]), [], r"workflow.yml:8:\d+: .*50"),
}


@pytest.mark.parametrize(("workflow", "arguments", "said"), REFUSALS.values(), ids=REFUSALS)
def test_what_is_wrong_from_the_outset_is_refused_and_starts_nothing(
    agent, workflow, arguments, said
):
    write_files(agent.project, {"deep.json": "[" * 100_000})
    for depth in range(1, 10):
        agent.workflow(calling(depth + 1), f".github/workflows/{depth}.yml")
    agent.workflow(one_job(["true"]) | {"on": "workflow_call"}, ".github/workflows/10.yml")
    done = agent("run", agent.workflow(workflow), *arguments, status=2)
    assert re.search(said, done.stderr)
    assert done.stdout == ""


def test_a_matrix_past_the_limit_runs_no_leg(agent):
    ((state, reason),) = closing_list(agent.run(matrix_of(257), status=1)).values()
    assert state == "failed"
    assert "over 256 legs" in reason
