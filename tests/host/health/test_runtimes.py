from contextlib import closing

from agent.containers.engine import Engine
from agent.protocol.messages import ticket
from agent.worker.cleanup import job_labels
from tests.support.fleet import BUSYBOX
from tests.support.libtpu import DUTY_CYCLE, MEMORY_USED, libtpu_server


async def test_a_tpu_jobs_runtime_is_asked_at_its_containers_address(host, engine):
    chips = list(host.has("tpu", "v5e", 4).devices)
    metrics = {DUTY_CYCLE: dict(enumerate((10.0, 20.0, 30.0, 40.0)))}
    metrics[MEMORY_USED] = dict.fromkeys(range(4), 5 << 30)
    gateway = engine.networks.get("bridge").attrs["IPAM"]["Config"][0]["Subnet"][:-4] + "1"
    with closing(Engine.connect()) as host.engine, libtpu_server(f"{gateway}:0", metrics) as port:
        monitor = await host.start(busy_seconds=0.5)
        await monitor.take("my-job", ["tpu"])
        container = engine.containers.run(
            BUSYBOX,
            ["nc", "-ll", "-p", "8431", "-e", "nc", gateway, str(port)],
            labels=job_labels(host.state, ticket("my-job", 1)),
            detach=True,
        )
        try:
            await host.until(
                lambda: all(r.telemetry.utilization for r in monitor.readings().values())
            )
            assert [monitor.readings()[c].telemetry.utilization for c in chips] == [
                0.1,
                0.2,
                0.3,
                0.4,
            ]
        finally:
            container.remove(force=True)
        assert monitor.usage("my-job").peak_memory_bytes == 5 << 30
        await monitor.finish("my-job", failed=False)
        assert monitor.readings()[chips[0]].telemetry.utilization is None
        await host.stop()
