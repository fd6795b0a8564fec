"""A real Prometheus scrapes real hubs and daemons, with the configuration that is shipped."""

import json
import math
import re
from contextlib import ExitStack, closing

import pytest

from tests.support.cluster import together, write_certificates
from tests.support.fleet import HOLD, Agent, free_port, until
from tests.support.hosts import amd_host, pci_folder, tpu_host
from tests.support.prometheus import (
    DASHBOARDS,
    REPOSITORY,
    SHIPPED,
    promtool,
    running_prometheus,
    values,
)

VARIABLES = {"$host": "amd", "$__rate_interval": "5m", "$__range": "5m"}
QUICK = {"metrics": {"send_seconds": 0.5}, "health": {"busy_seconds": 0.2}}


@pytest.fixture
def stack(engine):
    with ExitStack() as stack:
        yield stack


def make_busy(host, percent):
    (pci_folder(host.root, "0000:13:00.0") / "gpu_busy_percent").write_text(f"{percent}\n")


def start_fleet(folder, stack):
    """A hub with TLS, a host with GPUs and one with TPUs, and what Prometheus needs to know."""
    write_certificates(folder, ["127.0.0.1"])
    address, ca_file = f"127.0.0.1:{free_port()}", folder / "ca.pem"
    tls = {"tls_cert": str(folder / "hub.pem"), "tls_key": str(folder / "hub.key")}
    hub = stack.enter_context(closing(Agent(folder / "hub", hub={"listen": address, **tls})))
    hub.start("hub")

    def token(name, role):
        (file := folder / f"{name}.token").write_text(
            hub("token", "create", name, "--role", role).stdout
        )
        return str(file)

    def start_host(name):
        link = {"url": f"https://{address}", "ca_file": str(ca_file)}
        link["token_file"] = token(name, "host")
        host = Agent(folder / name, host={"name": name}, hub=link, **QUICK)
        host.cancel_all = lambda: None  # which only the hub may do
        stack.enter_context(closing(host))
        {"amd": amd_host, "tpu": tpu_host}[name](host.root)
        return host.start()

    site = {
        "hub:8443": address,
        "/run/secrets/ca": ca_file,
        "/run/secrets/metrics_token": token("prometheus", "metrics"),
    }
    return hub, *together(start_host, ["amd", "tpu"]), site


def queries():
    for file in DASHBOARDS:
        for panel in json.loads(file.read_text())["panels"]:
            for target in panel["targets"]:
                expression = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"])
                # A fallback would hide a query that finds nothing, so it is tried apart.
                for part in expression.split(" or "):
                    yield f"{file.stem}: {panel['title']}", part


def metrics_named(text):
    return set(re.findall(r"\bfleet_\w+", text))


def test_every_panel_has_data_from_a_hub_and_two_hosts(stack, tmp_path):
    hub, amd, tpu, site = start_fleet(tmp_path, stack)
    stack.callback(hub.cancel_all)
    prometheus = stack.enter_context(running_prometheus(tmp_path / "p", "prometheus.yml", site))

    def shows(expression, expected, by="instance"):
        until(lambda: prometheus.query(expression, by) == expected, f"{expression} = {expected}")

    make_busy(amd, 75)
    held = hub.background(HOLD, "--runs-on", "gpu-x2")
    hub.background("true", "--runs-on", "gpu")
    hub.background("true", "--runs-on", "nvidia-h100")
    halted = hub.background("true", "--runs-on", "tpu", "--halt", "start")
    shows("up", {site["hub:8443"]: 1, "amd": 1, "tpu": 1})
    shows("fleet_queue_jobs", {"gpu": 1, "nvidia-h100": 1}, "request")
    shows("fleet_queue_unservable_jobs > 0", {"nvidia-h100": 1}, "request")
    shows("fleet_halt_oldest_seconds > bool 0", {"tpu": 1})
    shows("fleet_device_utilization_ratio", {"amd-13": 0.75, "amd-23": 0}, "device")
    shows("rate(fleet_device_leased_seconds_total[1m]) > bool 0", {"amd": 1, "tpu": 1})
    shows("rate(fleet_device_busy_seconds_total[1m]) > bool 0", {"amd": 1})
    assert hub.job(held)["state"] == "running"
    assert (
        hub.json("status", "--fleet")["hosts"][0]["devices"][0]["telemetry"]["utilization"] == 0.75
    )
    assert amd.json("status")["devices"][0]["telemetry"]["utilization"] == 0.75
    for agent in (hub, amd, tpu):
        promtool("check", "metrics", text=agent.http("/metrics")[1])

    hub("drain", "--host", "tpu")
    hub("continue", halted)
    hub("exec", "--", "false", status=1)
    shows('sum(fleet_jobs_total{cause="step"})', {None: 1})
    for title, expression in queries():
        until(
            lambda e=expression: any(map(math.isfinite, prometheus.query(e, "phase").values())),
            f"data in '{title}'",
            seconds=20,
        )
    shows("fleet_host_drained", {"tpu": 1}, "host")
    served = metrics_named(" ".join(prometheus.get("label/__name__/values")))
    unserved = metrics_named((SHIPPED / "alerts.yml").read_text()) - served
    # This fleet has no GitHub. GitHub's own tests read these two.
    assert unserved == {"fleet_runner_outdated_seconds", "fleet_github_mismatches_total"}
    documented = metrics_named((REPOSITORY / "docs/monitoring.md").read_text())
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in served} <= documented
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}

    hub("undrain", "--host", "tpu")
    hub.wait_for(halted)
    tpu.stop(kill=True)
    shows('ALERTS{alertname="FleetHostSilent"}', {"tpu": 1})
    assert prometheus.query("fleet_jobs_running").keys() == {"amd"}

    def backlog():
        return values(amd.http("/metrics")[1], "fleet_spool_backlog_bytes")[""]

    assert backlog() == 0
    hub.stop()
    amd.release(held)
    until(backlog, "the job's last lines to wait for the hub")
    hub.start("hub").wait_for(held)
    assert backlog() == 0


def test_a_single_host_shows_its_queue_without_a_token(stack, tmp_path):
    agent = stack.enter_context(closing(Agent(tmp_path / "agent", **QUICK)))
    amd_host(agent.root)
    agent.start()
    site = {"127.0.0.1:9464": f"127.0.0.1:{agent.metrics_port}"}
    prometheus = stack.enter_context(running_prometheus(tmp_path / "p", "single-host.yml", site))
    agent("quarantine", "amd-13")
    agent.background("true", "--runs-on", "gpu-x2")
    alerts = 'ALERTS{alertname="FleetDeviceQuarantined"}'
    until(lambda: prometheus.query(alerts, "device") == {"amd-13": 1}, "the alert")
    until(lambda: prometheus.query("fleet_queue_jobs", "request") == {"gpu-x2": 1}, "the queue")
    text = agent.http("/metrics")[1]
    promtool("check", "metrics", text=text)
    assert values(text, "fleet_hosts", state="ready") == {"": 1}
    assert values(text, "fleet_disk_size_bytes", "disk").keys() == {"state", "engine"}


def test_a_hub_leaves_the_daemons_port_alone_unless_told(stack, tmp_path):
    hub = Agent(tmp_path, hub={"listen": f"127.0.0.1:{free_port()}"})
    del hub.settings["metrics"]
    hub.configure()
    hub.metrics_port = 9464
    process = stack.enter_context(closing(hub)).spawn("hub")
    assert any("listening" in line for line in process.stdout)
    assert hub.http("/healthz")[0] is None
