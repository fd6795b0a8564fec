"""Needs, conditions, matrices, cancels and concurrency within one workflow."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.protocol.errors import UsageError
from agent.protocol.states import Cause, JobState
from agent.workflow.node import RunContext
from agent.workflow.plan import Plan
from tests.support.plans import StoredRun, load


def start(*jobs, top="", **context):
    lines = "".join(f"  {job}\n" for job in jobs)
    return StoredRun(load(f"on: push\n{top}\njobs:\n{lines}"), **context)


def test_jobs_are_numbered_in_file_order_and_wait_for_their_needs():
    run = start("test: {JOB, needs: [build, lint]}", "build: {JOB}", "lint: {JOB}")
    assert [run[number].key for number in (1, 2, 3)] == ["test", "build", "lint"]
    assert run.queued == ["build", "lint"]
    assert run["test"].reason == "waiting for 'build', 'lint'"
    run.succeed("build", {"wheel": "a.whl"})
    assert run["test"].reason == "waiting for 'lint'"
    run.succeed("lint")
    assert run.contexts("test")["needs"] == {
        "build": {"result": "success", "outputs": {"wheel": "a.whl"}},
        "lint": {"result": "success", "outputs": {}},
    }
    assert (run.queued, run["test"].reason, run[0].state) == (["test"], None, "running")
    run.succeed("test")
    assert run[0].state == "succeeded"


def test_a_job_is_evaluated_before_it_is_queued():
    run = start(
        """a:
            name: On ${{ inputs.chip }}
            runs-on: [self-hosted, '${{ inputs.chip }}']
            container: {image: '${{ vars.IMAGE }}', env: {KEY: '${{ secrets.KEY }}'}}
            timeout-minutes: ${{ github.event_name == 'push' && 20 || 210 }}
            STEPS""",
        top="run-name: Try ${{ inputs.chip }}",
        github={"event_name": "push"},
        inputs={"chip": "tpu"},
        vars={"IMAGE": "jax"},
    )
    job = run["On tpu"]
    assert (job.labels, job.image, job.timeout_minutes) == (["self-hosted", "tpu"], "jax", 20)
    assert run.contexts(1)["github"] == {"event_name": "push", "job": "a"}
    assert run[0].name == "Try tpu"


@pytest.mark.parametrize(
    ("condition", "after_success", "after_failure", "after_cancel"),
    [
        ("''", True, False, False),
        ("needs.b.result == 'success'", True, False, False),
        ("always()", True, True, True),
        ("failure()", False, True, False),
        ("'!cancelled()'", True, True, True),
        ("success('b')", True, True, True),
        ("failure('b')", False, False, False),
    ],
)
def test_status_functions_see_past_the_direct_needs(
    condition, after_success, after_failure, after_cancel
):
    ran = []
    for state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED):
        run = start(
            "a: {JOB}", "b: {JOB, needs: a, if: always()}", f"c: {{JOB, needs: b, if: {condition}}}"
        )
        run.end("a", state)
        run.succeed("b")
        ran.append(run["c"].state == "queued")
    assert ran == [after_success, after_failure, after_cancel]


def test_a_skip_names_its_first_cause_and_the_run_names_the_failure():
    run = start(
        "a: {JOB}", "off: {JOB, if: 1 == 2}", "b: {JOB, needs: [off, a]}", "c: {JOB, needs: b}"
    )
    run.fail("a")
    assert run["off"].reason == "its condition is false: 1 == 2"
    assert run["c"].state == "skipped"
    assert run["c"].reason == "it needs every job before it to succeed, and 'a' failed"
    assert (run[0].state, run[0].reason, run[0].cause) == ("failed", "'a' failed", Cause.STEP)


def test_a_run_of_skipped_jobs_succeeds():
    run = start("a: {JOB, if: false}", "b: {JOB, needs: a}")
    assert "'a' was skipped" in run["b"].reason
    assert run[0].state == "succeeded"


def test_continue_on_error_counts_as_success():
    run = start("a: {JOB, continue-on-error: true}", "b: {JOB, needs: a}")
    run.fail("a")
    assert run.contexts("b")["needs"]["a"]["result"] == "success"
    run.succeed("b")
    assert (run["a"].state, run[0].state) == ("failed", "succeeded")
    assert run["a"].reason.startswith("allowed by 'continue-on-error': ")


def test_the_first_result_stands():
    run = start("a: {JOB}")
    run.fail("a")
    run.plan.finish(1, JobState.SUCCEEDED)
    run.plan.cancel(1, "Too late.")
    assert (run["a"].state, run.plan.changed) == ("failed", set())


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        ("JOB, if: fromJSON('')", "empty text"),
        ("JOB, strategy: {matrix: '${{ vars.none }}'}", "The matrix is empty"),
        ("STEPS, runs-on: '${{ vars.none }}'", "names no label"),
        ("JOB, timeout-minutes: '${{ vars }}'", "gives a mapping"),
        ("JOB, snapshot: image", "'snapshot' is not supported"),
    ],
)
def test_a_job_that_cannot_be_evaluated_fails_alone(broken, problem):
    run = start(f"bad: {{{broken}}}", "good: {JOB}")
    assert run.states == {"bad": "failed", "good": "queued"}
    assert run["bad"].cause is Cause.WORKFLOW
    assert run["bad"].reason.startswith("ci.yml:4:")
    assert problem in run["bad"].reason


def test_selection_keeps_a_job_and_what_it_needs():
    jobs = ("docs: {JOB}", "build: {JOB}", "test: {JOB, needs: build}", "ship: {JOB, needs: test}")
    run = start(*jobs, jobs=["TEST"])
    assert [(node.number, node.key) for node in run.plan.nodes.values()][1:] == [
        (1, "build"),
        (2, "test"),
    ]
    with pytest.raises(UsageError, match=r"no job 'tset'\. Did you mean 'test'\?"):
        start(*jobs, jobs=["tset"])


def matrix_job(strategy="", rest=""):
    return f"m: {{JOB, strategy: {{matrix: {{n: [1, 2, 3]}}, {strategy}}}, {rest}}}"


def test_a_matrix_from_an_earlier_job():
    run = start(
        "a: {JOB}",
        "m: {JOB, needs: a, strategy: {matrix: '${{ fromJSON(needs.a.outputs.matrix) }}'}}",
        "z: {JOB, needs: m}",
    )
    run.succeed("a", {"matrix": '{"py": ["3.11", "3.12"]}'})
    assert (run["m (3.11)"].number, run["m (3.12)"].number) == (2, 4)
    contexts = run.contexts("m (3.12)")
    assert contexts["matrix"] == {"py": "3.12"}
    assert contexts["strategy"] == {
        "fail-fast": True,
        "job-index": 1,
        "job-total": 2,
        "max-parallel": 2,
    }


@pytest.mark.parametrize(
    ("name", "first"),
    [("Test", "Test (1)"), ("Shard ${{ matrix.n }}", "Shard 1"), ("${{ vars.x }}!", "! (1)")],
)
def test_leg_names(name, first):
    assert start(matrix_job(rest=f"name: '{name}'")).queued[0] == first


def test_a_matrix_with_everything_excluded_runs_once_without_it():
    run = start("m: {JOB, strategy: {matrix: {n: [1], exclude: [{n: 1}]}}}")
    assert (run.queued, run["m"].matrix) == (["m"], None)


def test_the_last_leg_to_give_an_output_a_value_decides():
    run = start(matrix_job(), "z: {JOB, needs: m}")
    run.succeed("m (3)", {"last": "3", "three": "3"})
    run.succeed("m (1)", {"last": "1", "three": ""})
    run.succeed("m (2)", {"last": "", "three": ""})
    assert run.contexts("z")["needs"]["m"]["outputs"] == {"last": "1", "three": "3"}


def test_max_parallel_starts_legs_in_order():
    run = start(matrix_job("max-parallel: 2, fail-fast: false"))
    assert run.queued == ["m (1)", "m (2)"]
    assert "'max-parallel' is 2" in run["m (3)"].reason
    run.fail("m (2)")
    assert run.queued == ["m (1)", "m (3)"]


def test_fail_fast_stops_the_other_legs_once():
    run = start(matrix_job("max-parallel: 2"), "z: {JOB, needs: m, if: failure()}", "x: {JOB}")
    run.begin("m (1)", "m (2)")
    run.fail("m (1)")
    run.succeed("x")
    assert (run["m (2)"].state, run["m (2)"].cancels) == ("running", 1)
    assert run["m (3)"].state == "cancelled"
    run.end("m (2)", JobState.CANCELLED)
    assert run["m (2)"].reason == "'m (1)' failed, and 'fail-fast' is on"
    assert run.contexts("z")["needs"]["m"]["result"] == "failure"
    assert run.queued == ["z"]


def test_a_leg_that_may_fail_does_not_stop_the_others():
    run = start(matrix_job(rest="continue-on-error: '${{ matrix.n == 1 }}'"))
    run.fail("m (1)")
    assert run.queued == ["m (2)", "m (3)"]


def test_narrowing_keeps_the_index_of_a_leg():
    run = start(matrix_job(), "plain: {JOB}", matrix={"n": ["3"]})
    assert run.queued == ["m (3)", "plain"]
    assert run["m (3)"].strategy["job-index"] == 2


def test_a_job_that_narrowing_leaves_no_leg_runs_only_if_it_is_needed():
    other = "{JOB, strategy: {matrix: {n: [9]}}}"
    run = start(
        f"build: {other}", f"other: {other}", matrix_job(rest="needs: build"), matrix={"n": ["2"]}
    )
    assert run.states == {"build (9)": "queued", "other": "skipped", "m": "blocked"}


@pytest.mark.parametrize(
    ("narrowing", "message"),
    [
        ({"py": ["2", "7"]}, r"'py=7'.* 'py' can be: '1', '2'"),
        ({"pyy": ["1"]}, "Did you mean 'py'"),
        ({"py": ["1"], "os": ["b"]}, "No leg with 'py=1'"),
    ],
)
def test_narrowing_that_matches_nothing_is_refused(narrowing, message):
    job = "m: {JOB, strategy: {matrix: {include: [{py: 1, os: a}, {py: 2, os: b}]}}}"
    with pytest.raises(UsageError, match=message):
        start(job, "z: {JOB, needs: m}", matrix=narrowing)


def test_narrowing_that_a_computed_matrix_does_not_meet_fails_the_run():
    run = start(
        "a: {JOB}",
        "m: {JOB, needs: a, strategy: {matrix: {n: '${{ fromJSON(needs.a.outputs.n) }}'}}}",
        matrix={"n": ["7"]},
    )
    run.succeed("a", {"n": "[1]"})
    assert (run[0].state, run[0].reason) == ("failed", "No leg with 'n=7' is left to run.")


def test_a_cancelled_run_still_cleans_up_until_it_is_cancelled_again():
    run = start(
        "running: {JOB}",
        "queued: {JOB}",
        "stubborn: {JOB, if: always()}",
        "next: {JOB, needs: running, if: '!cancelled()'}",
        "clean: {JOB, needs: running, if: cancelled()}",
        "last: {JOB, needs: clean, if: always()}",
    )
    run.begin("running", "stubborn")
    run.cancel(0)
    assert (run["running"].state, run["running"].cancel_requested) == ("running", True)
    assert (run["queued"].state, run["queued"].reason) == ("cancelled", "Asked to.")
    assert not run["stubborn"].cancel_requested
    run.end("running", JobState.CANCELLED)
    assert (run["next"].state, run.queued) == ("cancelled", ["clean"])
    run.cancel(0)
    assert run["clean"].state == run["last"].state == "cancelled"
    assert (run["stubborn"].cancels, run[0].state) == (2, "running")
    run.end("stubborn", JobState.CANCELLED)
    assert (run[0].state, run[0].cause) == ("cancelled", Cause.CANCELLED)


def test_cancelling_one_job_leaves_the_others():
    run = start("a: {JOB, if: always()}", "b: {JOB, needs: a}", "c: {JOB}")
    run.cancel("a")
    assert run.states == {"a": "cancelled", "b": "skipped", "c": "queued"}
    run.succeed("c")
    assert (run[0].state, run[0].reason) == ("cancelled", "'a' was cancelled")


def test_groups_wait_to_be_admitted():
    run = start(
        "a: {JOB, concurrency: Card}",
        top="concurrency: {group: 'ci-${{ github.ref }}', cancel-in-progress: true}",
        github={"ref": "main"},
    )
    assert (run[0].group, run[0].cancel_in_progress, run[0].state) == ("ci-main", True, "blocked")
    assert "'ci-main'" in run["a"].reason
    assert not run["a"].awaits_group
    run.admit(0)
    assert (run["a"].group, run["a"].state) == ("card", "blocked")
    run.admit("a")
    assert (run.queued, run["a"].holds_group, run[0].holds_group) == (["a"], True, True)
    run.succeed("a")
    assert (run["a"].holds_group, run[0].holds_group) == (False, False)


def test_a_run_cancelled_before_it_is_admitted_runs_nothing():
    run = start("a: {JOB, if: always()}", top="concurrency: ci")
    run.cancel(0)
    assert run[0].state == run["a"].state == "cancelled"


def test_a_job_in_the_group_of_its_run_fails_instead_of_waiting_forever():
    run = start("a: {JOB, concurrency: CI}", top="concurrency: ci")
    run.admit(0)
    assert run["a"].state == "failed"
    assert "wait forever" in run["a"].reason


def test_a_long_chain_written_backwards_is_skipped_in_one_advance():
    links = "".join(f"  j{n}: {{JOB, needs: j{n - 1}}}\n" for n in range(1500, 0, -1))
    workflows = load(f"on: push\njobs:\n{links}  j0: {{JOB, if: false}}")
    plan = Plan.start(RunContext(file="ci.yml"), workflows)
    assert [node.state for node in plan.nodes.values()] == ["succeeded"] + ["skipped"] * 1501


def test_matrices_cannot_grow_a_run_past_its_limit():
    job = f"{{JOB, strategy: {{matrix: {{n: {list(range(256))}}}}}}}"
    workflows = load("on: push\njobs:\n" + "".join(f"  j{n}: {job}\n" for n in range(40)))
    plan = Plan.start(RunContext(file="ci.yml"), workflows)
    assert len(plan.nodes) == 1 + 39 * 256 + 1
    assert "over 10,000 jobs" in plan.nodes[40].reason


@st.composite
def random_workflows(draw):
    def jobs(bodies):
        lines = []
        for index in range(draw(st.integers(1, 4))):
            earlier = [f"j{n}" for n in range(index) if draw(st.booleans())]
            condition = draw(st.sampled_from(["true", "true", "false", "always()", "failure()"]))
            extra = draw(
                st.sampled_from(
                    [
                        "",
                        "concurrency: job",
                        "strategy: {matrix: {n: [1, 2]}}",
                        "strategy: {matrix: {n: [1, 2]}, max-parallel: 1}",
                    ]
                )
            )
            needs = f"needs: {earlier}, " if earlier else ""
            body = draw(st.sampled_from(bodies))
            lines.append(f"  j{index}: {{{body}, {needs}if: {condition}, {extra}}}\n")
        return draw(st.sampled_from(["", "concurrency: flow\n"])) + "jobs:\n" + "".join(lines)

    main = jobs(["JOB", "uses: ./inner.yml"])
    return load(f"on: push\n{main}", inner=f"on: workflow_call\n{jobs(['JOB'])}")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(random_workflows(), st.data())
def test_whatever_happens_every_node_ends_and_stays_ended(workflows, data):
    run = StoredRun(workflows)
    while not run[0].state.is_final:
        nodes = list(run.plan.nodes.values())
        ended = {node.number: node.state for node in nodes if node.state.is_final}
        assert all(node.reason for node in nodes if node.state == "blocked")
        movable = [
            node.number
            for node in nodes
            if node.awaits_group or (not node.is_call and node.state in ("queued", "running"))
        ]
        assert movable, "the run is stuck"
        node = run[data.draw(st.sampled_from(movable))]
        if data.draw(st.integers(0, 9)) == 9:
            run.cancel(data.draw(st.sampled_from(sorted(run.rows))))
        elif node.awaits_group:
            run.admit(node.number)
        elif node.state == "queued":
            run.begin(node.number)
        else:
            run.end(node.number, data.draw(st.sampled_from([JobState.SUCCEEDED, JobState.FAILED])))
        assert ended == {number: run[number].state for number in ended}
    assert all(node.state.is_final and not node.holds_group for node in run.plan.nodes.values())
