import pytest

from agent.host.epilogue import blamed
from agent.protocol.health import Fault
from agent.protocol.messages import Result
from agent.protocol.states import Cause


@pytest.mark.parametrize(
    ("cause", "judged"), [(Cause.STEP, Cause.DEVICE_FAULT), (Cause.RUNNER, Cause.RUNNER)]
)
def test_a_runner_that_got_no_job_is_never_blamed_on_its_device(cause, judged):
    fault = Fault(device="amd-13", reason="amd-13 was reset")
    assert blamed(Result.failure(cause, "why"), fault).cause is judged
