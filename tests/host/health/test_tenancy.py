from agent.host.health.tenancy import Meter
from agent.protocol.health import Telemetry, Usage


def test_samples_are_weighed_by_their_time():
    meter = Meter(["a", "b"], now=100)
    meter.add("a", Telemetry(utilization=1, memory_used_bytes=7), now=101)
    meter.add("a", Telemetry(utilization=0, memory_used_bytes=2), now=104)
    meter.add("b", Telemetry(utilization=0.25, memory_used_bytes=5), now=104)
    assert meter.usage(now=105) == Usage(
        leased_seconds=10, busy_seconds=2, mean_utilization=0.25, peak_memory_bytes=7
    )


def test_what_was_never_measured_is_absent():
    meter = Meter(["a"], now=0)
    meter.add("a", Telemetry(), now=1)
    assert meter.usage(now=2) == Usage(leased_seconds=2)
