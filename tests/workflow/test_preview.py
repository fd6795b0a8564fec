from agent.workflow.node import RunContext
from agent.workflow.preview import preview
from tests.support.plans import load

CALLED = """
    on:
      workflow_call:
        inputs:
          runner: {type: string}
          image: {type: string, default: debian}
    jobs:
      test: {STEPS, runs-on: '${{ inputs.runner }}', container: '${{ inputs.image }}'}
"""


def rows(*jobs, **context):
    setup = "setup: {JOB, outputs: {x: '${{ steps.s.outputs.x }}'}}"
    main = "on: push\njobs:\n" + "".join(f"  {job}\n" for job in (setup, *jobs))
    found = preview(RunContext(file="ci.yml", **context), load(main, called=CALLED))
    return {row.name: row for row in found}


def test_what_is_written_out_is_known():
    found = rows(
        "t: {STEPS, needs: setup, strategy: {matrix: {gpu: [amd, nvidia]}},"
        " runs-on: '${{ matrix.gpu }}-x2', container: 'ci/${{ matrix.gpu }}'}"
    )
    assert list(found) == ["setup", "t (amd)", "t (nvidia)"]
    leg = found["t (amd)"]
    assert (leg.needs, leg.labels, leg.image) == (["setup"], ["amd-x2"], "ci/amd")
    assert (leg.outcome, leg.undecided) == ("runs", {})


def test_only_the_parts_that_reach_an_output_are_undecided():
    row = rows(
        "t: {STEPS, needs: setup, if: true || needs.setup.outputs.x, runs-on: gpu,"
        " strategy: {matrix: '${{ fromJSON(needs.setup.outputs.x) }}'},"
        " container: '${{ matrix.image }}'}"
    )["t"]
    assert (row.outcome, row.labels, row.image) == ("runs", ["gpu"], None)
    assert row.undecided == {"matrix": "setup", "container": "setup"}


def test_an_output_is_not_known_through_a_filter_or_json():
    found = rows(
        "a: {JOB, needs: setup, if: join(needs.*.outputs.*)}",
        "b: {JOB, needs: setup, if: toJSON(needs)}",
    )
    assert found["a"].undecided == found["b"].undecided == {"if": "setup"}


def test_doubts_skips_and_failures_carry_on_to_later_jobs():
    found = rows(
        "maybe: {JOB, needs: setup, if: needs.setup.outputs.x}",
        "after-maybe: {JOB, needs: maybe}",
        "never: {JOB, if: github.event_name == 'release'}",
        "after-never: {JOB, needs: [maybe, never]}",
        "broken: {STEPS, runs-on: '${{ vars.none }}'}",
        "report: {JOB, needs: [maybe, broken], if: failure()}",
    )
    assert {name: row.outcome for name, row in found.items()} == {
        "setup": "runs",
        "maybe": "may run",
        "after-maybe": "may run",
        "never": "skipped",
        "after-never": "skipped",
        "broken": "fails",
        "report": "runs",
    }
    assert found["after-maybe"].reason == "that depends on 'setup'"
    assert "'never' was skipped" in found["after-never"].reason


def test_a_call_passes_on_what_is_known_of_its_inputs():
    found = rows(
        "c: {needs: setup, uses: ./called.yml, with: {runner: '${{ needs.setup.outputs.x }}'}}"
    )
    row = found["c / test"]
    assert found["c"].callee == "called.yml"
    assert (row.depth, row.image, row.undecided) == (1, "debian", {"runs-on": "setup"})


def test_selection_and_narrowing_apply():
    found = rows("m: {JOB, strategy: {matrix: {n: [1, 2]}}}", jobs=["m"], matrix={"n": ["2"]})
    assert list(found) == ["m (2)"]
