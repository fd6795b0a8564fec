import base64
import json

import pytest

from agent.protocol.errors import JobError
from agent.worker.runner.listener import Listener
from agent.worker.runner.root import config_files

LISTENING = "\n√ Connected to GitHub\n\n2026-01-02 03:04:05Z: Listening for Jobs\n"
RUNNING = LISTENING + "2026-01-02 03:04:06Z: Running job: a: b\n"
ENDED = RUNNING + "2026-01-02 03:04:07Z: Job a: b completed with result: {}\n√ Removed .runner\n"


def heard(text):
    listener = Listener("2.1.0")
    for byte in text.encode():
        listener.feed(bytes([byte]))
    return listener


@pytest.mark.parametrize("result", ["Succeeded", "SucceededWithIssues"])
def test_only_the_runners_word_makes_a_success(result):
    listener = heard(ENDED.format(result))
    assert (listener.job, listener.failure(0)) == ("a: b", None)


@pytest.mark.parametrize(
    ("text", "status", "cause", "words"),
    [
        (ENDED.format("Failed"), 0, "step", "log is on GitHub"),
        (ENDED.format("Canceled"), 0, "cancelled", "on GitHub"),
        (RUNNING, 0, "step", "in the middle"),
        (RUNNING + "this is deprecated\n", 7, "step", "in the middle"),
        (LISTENING, 0, "cancelled", "without a job"),
        (LISTENING + "The runner was removed.\n", 1, "cancelled", "was removed"),
        (LISTENING, 7, "runner", "version 2.1.0"),
        (LISTENING + "Runner version v2.1.0 is deprecated\n", 1, "runner", "too old"),
        ("sh: Runner.Listener: not found\n", 127, "runner", "glibc"),
        ("The token is not valid\n", 2, "runner", "status 2: The token is not valid"),
    ],
)
def test_each_other_ending_is_named(text, status, cause, words):
    failure = heard(text).failure(status)
    assert failure.cause == cause
    assert words in str(failure)


def encode(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def test_a_config_gets_our_work_folder_and_no_updates():
    given = {".runner": encode({"WorkFolder": "_work", "AgentId": "7"}), ".credentials": encode(1)}
    files = config_files(encode(given))
    expected = {"workfolder": "/__w", "agentid": "7", "disableupdate": True}
    assert (json.loads(files[".runner"]), files[".credentials"]) == (expected, b"1")


@pytest.mark.parametrize(
    "encoded",
    [
        "%",
        encode([]),
        encode({".credentials": ""}),
        encode({".runner": encode({}), "../record.json": ""}),
        encode({".runner": encode({}), "bin": ""}),
    ],
)
def test_a_config_of_another_shape_is_refused(encoded):
    with pytest.raises(JobError, match="config for the runner"):
        config_files(encoded)
