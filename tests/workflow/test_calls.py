"""Reusable workflows: how they are found and checked, and how a plan runs them."""

import pytest

from agent.protocol.states import JobState
from agent.workflow.calls import called_by, check_calls, remote_workflow
from agent.workflow.problems import WorkflowError
from tests.support.plans import StoredRun, load

BUILD = """
    on:
      workflow_call:
        inputs:
          target: {type: string, required: true}
          shards: {type: number, default: 2}
          debug: {type: boolean}
          tag: {type: string, default: '${{ github.sha }}-${{ inputs.target }}'}
        outputs:
          file: {value: '${{ jobs.compile.outputs.file }}'}
    jobs:
      compile: {JOB, if: inputs.target != 'none'}
      check: {JOB, needs: compile}
"""
LEAF = "on: workflow_call\njobs: {a: {JOB}}"


def calling(*targets):
    jobs = "".join(f"  j{n}: {{uses: {target}}}\n" for n, target in enumerate(targets))
    return f"on: workflow_call\njobs:\n{jobs}"


def start(*jobs, called=BUILD, **context):
    main = "on: push\njobs:\n" + "".join(f"  {job}\n" for job in jobs)
    return StoredRun(load(main, build=called), **context)


def test_a_local_call_stays_in_the_repository_of_its_caller():
    workflow = load(calling("./x/../a.yml", "./a.yml", "o/r/b.yaml@v2"))["ci.yml"]
    assert called_by("ci.yml", workflow) == ["a.yml", "o/r/b.yaml@v2"]
    assert called_by("org/lib/w/ci.yml@feature/x", workflow)[0] == "org/lib/a.yml@feature/x"
    assert remote_workflow("org/lib/w/ci.yml@feature/x") == ("org/lib", "w/ci.yml", "feature/x")
    assert remote_workflow(".github/workflows/ci.yml") is None


def chain(length, width=1):
    called = {f"w{n}": calling(*[f"./w{n + 1}.yml"] * width) for n in range(2, length)}
    return load(calling("./w2.yml"), **called, **{f"w{length}": LEAF})


@pytest.mark.parametrize(
    ("workflows", "message"),
    [
        (load(calling("./a.yml"), a=calling("./ci.yml")), "a.yml:3:.*ci.yml -> a.yml -> ci.yml"),
        (load(calling("./gone.yml")), "'gone.yml' was not found"),
        (load(calling("./../up.yml")), "outside the repository"),
        (load(calling("./build.yml"), build=BUILD), "requires the input 'target'"),
        (chain(11), "over 10 workflows deep"),
        (chain(10, width=20), "over 10,000 jobs"),
        (
            load(
                calling(*(f"./w{n}.yml" for n in range(51))), **{f"w{n}": LEAF for n in range(51)}
            ),
            "over 50 different workflows",
        ),
    ],
)
def test_bad_calls_are_refused_up_front(workflows, message):
    with pytest.raises(WorkflowError, match=message):
        check_calls("ci.yml", workflows)


def test_calls_nest_ten_deep():
    run = StoredRun(chain(10))
    run.succeed("j0 / " * 9 + "a")
    assert run[0].state == "succeeded"


def test_inputs_go_in_and_outputs_come_out():
    run = start(
        "first: {JOB}",
        "cpu: {needs: first, uses: ./build.yml, with: {TARGET: '${{ needs.first.outputs.t }}'}}",
        "last: {JOB, needs: cpu}",
        github={"sha": "abc"},
        inputs={"outer": "x"},
    )
    assert list(run.states) == ["first", "cpu", "last"]
    run.succeed("first", {"t": "x64"})
    inputs = run.contexts("cpu / compile")["inputs"]
    assert inputs == {"target": "x64", "shards": 2, "debug": False, "tag": "abc-x64"}
    assert (run["cpu"].state, run["cpu / compile"].file) == ("running", "build.yml")
    run.succeed("cpu / compile", {"file": "a.out"})
    run.succeed("cpu / check")
    needs = run.contexts("last")["needs"]
    assert needs == {"cpu": {"result": "success", "outputs": {"file": "a.out"}}}


def test_an_input_of_the_wrong_type_fails_the_call():
    run = start("a: {uses: ./build.yml, with: {target: x, debug: '${{ 5 }}'}}")
    assert run.states == {"a": "failed"}
    assert "Expected true or false" in run["a"].reason


def test_a_call_whose_jobs_are_all_skipped_is_skipped():
    run = start("a: {uses: ./build.yml, with: {target: none}}", "b: {JOB, needs: a}")
    assert set(run.states.values()) == {"skipped"}


def matrix_call(strategy):
    return (
        "b: {uses: ./build.yml, with: {target: '${{ matrix.t }}'},"
        f" strategy: {{matrix: {{t: [none, x, y]}}, {strategy}}}}}"
    )


def test_a_matrix_of_calls_takes_outputs_from_the_last_that_succeeded():
    run = start(
        matrix_call("max-parallel: 1, fail-fast: false"), "z: {JOB, needs: b, if: always()}"
    )
    assert run.queued == ["b (x) / compile"]
    run.succeed("b (x) / compile", {"file": "x"})
    run.succeed("b (x) / check")
    run.succeed("b (y) / compile", {"file": "y"})
    run.fail("b (y) / check")
    assert run.contexts("z")["needs"]["b"] == {"result": "failure", "outputs": {"file": "x"}}
    assert run["b (y)"].reason == "'b (y) / check' failed"


def test_fail_fast_reaches_into_other_calls():
    run = start(matrix_call(""))
    run.fail("b (x) / compile")
    assert run["b (y) / compile"].state == run["b (y)"].state == "cancelled"
    assert run[0].state == "failed"


def test_a_call_that_runs_after_a_cancel_runs_its_jobs_as_usual():
    run = start("a: {JOB}", "b: {needs: a, if: always(), uses: ./build.yml, with: {target: x}}")
    run.cancel(0)
    run.begin("b / compile")
    run.cancel(0)
    assert run["b / compile"].cancel_requested
    run.end("b / compile", JobState.CANCELLED)
    assert set(run.states.values()) == {"cancelled"}


def test_the_calling_job_and_the_called_workflow_each_hold_their_group():
    run = start(
        "a: {uses: ./build.yml, with: {target: x}, concurrency: outer}",
        called=BUILD + "    concurrency: inner-${{ inputs.target }}",
    )
    run.admit(1)
    assert (run[2].group, run.queued) == ("inner-x", [])
    assert run["a / compile"].reason == "waiting for the concurrency group 'inner-x'"
    run.admit(2)
    assert run[1].holds_group
    run.succeed("a / compile", {"file": "f"})
    run.succeed("a / check")
    assert (run[1].outputs, run[0].state) == ({"file": "f"}, "succeeded")


def test_a_called_workflow_cannot_wait_for_the_group_of_its_call():
    run = start(
        "a: {uses: ./build.yml, with: {target: x}, concurrency: same}",
        called=BUILD + "    concurrency: same",
    )
    run.admit(1)
    assert set(run.states.values()) == {"failed"}
    assert "would wait forever" in run["a / compile"].reason
    assert run[0].reason == run["a / compile"].reason


def test_secrets_reach_only_the_calls_that_are_given_them():
    run = StoredRun(
        load(
            """
            on: push
            jobs:
              own: {JOB}
              none: {uses: ./leaf.yml}
              all: {uses: ./leaf.yml, secrets: inherit}
              some: {uses: ./middle.yml, secrets: {KEY: 'key-${{ secrets.pypi }}'}}
            """,
            middle="""
            on: {workflow_call: {secrets: {KEY: {required: true}}}}
            jobs: {on: {uses: ./leaf.yml, secrets: inherit}}
            """,
            leaf=LEAF,
        )
    )
    token = {"GITHUB_TOKEN": "token"}
    given = token | {"PYPI": "hunter2", "OTHER": "other"}
    assert {name: run.plan.secrets(run[name].number, given) for name in run.queued} == {
        "own": given,
        "none / a": token,
        "all / a": given,
        "some / on / a": token | {"KEY": "key-hunter2"},
    }
    assert "hunter2" not in repr(run.plan.nodes)
