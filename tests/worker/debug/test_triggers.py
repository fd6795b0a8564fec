import pytest

from agent.worker.builtin.ci_connection import (
    ALWAYS,
    ON_ERROR,
    ON_RETRY,
    pull_request_labels,
    trigger,
)

FIRST_TRY = {"GITHUB_RUN_ATTEMPT": "1", "GITHUB_EVENT_NAME": "push"}


@pytest.mark.parametrize("given", ["", "0", "false", "N", "No", "none", "NULL", "n/a"])
def test_these_inputs_are_false(given):
    assert trigger(given, FIRST_TRY, set(), failed=True) is None


@pytest.mark.parametrize("given", ["yes", "1", "off", " no"])
def test_any_other_is_true(given):
    assert "halt-dispatch-input" in trigger(given, FIRST_TRY, set(), failed=False)


@pytest.mark.parametrize(
    ("env", "labels", "failed", "halts"),
    [
        ({"RUNNER_DEBUG": "1"}, set(), False, False),
        ({"RUNNER_DEBUG": "1", "GITHUB_EVENT_NAME": "schedule"}, set(), False, True),
        ({"RUNNER_DEBUG": "1", "GITHUB_EVENT_NAME": "workflow_dispatch"}, set(), False, True),
        ({}, {ALWAYS}, False, True),
        ({}, {ON_ERROR}, False, False),
        ({}, {ON_ERROR}, True, True),
        ({}, {ON_RETRY}, False, False),
        ({"GITHUB_RUN_ATTEMPT": "2"}, {ON_RETRY}, False, True),
        ({"MLCI_WAIT_AFTER_HALT_CHECK": "1"}, set(), False, True),
    ],
)
def test_the_other_triggers(env, labels, failed, halts):
    assert bool(trigger("no", FIRST_TRY | env, labels, failed)) is halts


def test_labels_count_only_on_a_pull_requests_ref():
    event = {"pull_request": {"labels": [{"name": ALWAYS}]}}
    assert pull_request_labels({"ref": "refs/pull/3/merge", "event": event}) == {ALWAYS}
    assert pull_request_labels({"ref": "refs/heads/main", "event": event}) == set()
