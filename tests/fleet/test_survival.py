"""Jobs outlive their daemon, the hubs and the database, and a lost host's go elsewhere."""

import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.cluster import Machine, new_cluster, together
from tests.support.fleet import HOLD, one_job, until

pytestmark = pytest.mark.postgres

TIMEOUT = 6
COUNT = "i=0; until [ -e /__w/go ]; do i=$((i+1)); echo line $i; sleep 0.01; done; echo total $i"


@pytest.fixture(scope="module")
def shared_cluster(engine, tmp_path_factory):
    with new_cluster(tmp_path_factory.mktemp("fleet")) as cluster:
        yield cluster.start({"one": [0], "two": [1], "both": [0, 1]})


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.wait_until_ready()
    yield shared_cluster
    shared_cluster.stop_jobs()


@pytest.fixture
def impatient(cluster):
    """So that tests can outwait a host's deadline. It holds for the rest of the module."""
    if "host_timeout_seconds" not in cluster.hubs[0].settings["hub"]:
        cluster.configure_hubs(hub={"host_timeout_seconds": TIMEOUT})
        with hubs_down(cluster):
            pass
    return cluster


@pytest.fixture(scope="module")
def ada(shared_cluster):
    return shared_cluster.user("ada", 0)


@contextmanager
def hubs_down(cluster):
    for hub in cluster.hubs:
        hub.stop(kill=True)
    try:
        yield
    finally:
        together(Machine.start, cluster.hubs)


@contextmanager
def database_down(cluster):
    cluster.postgres.crash()
    try:
        yield
    finally:
        cluster.postgres.start()


@contextmanager
def database_silent(cluster):
    def firewall(verb):
        rule = ["INPUT", "-p", "tcp", "--sport", str(cluster.postgres.port), "-j", "DROP"]
        for hub in cluster.hubs:
            subprocess.run(hub.inside("iptables", "-w", verb, *rule), check=True)

    firewall("-I")
    try:
        yield
    finally:
        firewall("-D")


def assert_each_line_once(log):
    *counted, total = (line for line in log.splitlines() if line.startswith(("line ", "total ")))
    assert counted == [f"line {i + 1}" for i in range(int(total.split()[1]))]


def test_running_and_halted_jobs_outlive_a_restart_of_everything(cluster, ada):
    host = cluster.hosts["two"]
    running = ada.background(COUNT, "--runs-on", "two,gpu")
    steps = ["echo before; test -e /tmp/fix", "echo after"]
    halted = ada.submit(one_job(steps, runs_on=["two", "gpu"]), "--halt", "failure") + ".1"
    deadline = ada.wait_for(halted, "halted")["halted_until"]
    follower = ada.spawn("logs", "-f", running)
    assert "line 1\n" in iter(follower.stdout.readline, "")

    def goes_on():
        size = f"SELECT log_size FROM jobs WHERE id = '{running}'"
        before = cluster.sql(size)
        until(lambda: cluster.sql(size) != before, "more of the log")

    host.stop(kill=True)
    host.start()
    goes_on()
    with hubs_down(cluster):
        view = host.json("status")  # which the daemon answers by itself
        assert view["host"]["state"] == "offline"
        assert [job["state"] for job in view["jobs"]] == ["running", "halted"]
    goes_on()
    with database_down(cluster):
        assert "database" in ada("jobs", status=3).stderr
    goes_on()

    cluster.wait_until_ready()
    assert ada.job(halted)["halted_until"] == pytest.approx(deadline, abs=1)
    assert {device["job"] for device in host.json("status")["devices"]} == {running, halted}
    ada("attach", halted, "--", "touch", "/tmp/fix")
    ada("retry", halted)
    host.release(running)
    assert_each_line_once("line 1\n" + follower.stdout.read())
    assert_each_line_once(ada.log(running))
    assert [ada.wait_for(job, "succeeded")["attempt"] for job in (running, halted)] == [1, 1]
    said = [line for line in ada.log(halted).splitlines() if line in ("before", "after")]
    assert said == ["before", "before", "after"]


def test_a_host_turns_to_another_hub(cluster, ada):
    job = ada.background(COUNT, "--runs-on", "both")
    ada.wait_for_line(job, "line 1")
    for stopped, other in (cluster.hubs, reversed(cluster.hubs)):
        stopped.stop()
        other("attach", job, "--", "true")
        stopped.start()
    cluster.hosts["both"].release(job)
    ada.wait_for(job, "succeeded")
    assert_each_line_once(ada.log(job))


def test_a_drain_is_kept_across_restarts(cluster, ada):
    one, hub = cluster.hosts["one"], cluster.hubs[1]
    running = ada.background(f"echo up; {HOLD}", "--runs-on", "one")
    ada.wait_for_line(running, "up")
    drain = one.spawn("drain", "--wait", "--reason", "new driver")
    assert f"Waiting for {running}.\n" in iter(drain.stdout.readline, "")
    hub("drain", "--host", "two")
    assert "not 'two'" in one("undrain", "--host", "two", status=2).stderr
    assert "not user" in ada("undrain", "--host", "two", status=2).stderr
    one.release(running)
    assert (drain.stdout.read(), drain.wait()) == ("one has no jobs.\n", 0)

    one.stop()
    with hubs_down(cluster):
        pass
    one.start()
    waiting = ada.background("true", "--runs-on", "one")
    until(lambda: ada.job(waiting)["reason"] == "one is drained: new driver", "the reason")
    assert cluster.states()["two"] == "drained"
    one("undrain")
    hub("undrain", "--host", "two")
    ada.wait_for(waiting, "succeeded")


@pytest.mark.parametrize("outage", [hubs_down, database_down, database_silent])
def test_an_outage_does_not_count_against_a_host(impatient, ada, outage):
    host = impatient.hosts["one"]
    ending, lasting = (ada.background(COUNT, "--runs-on", "one") for _ in range(2))
    for job in (ending, lasting):
        ada.wait_for_line(job, "line 1")
    with outage(impatient):
        past_the_deadline = time.monotonic() + TIMEOUT + 1
        host.release(ending)
        until(lambda: list(host.state.glob(f"jobs/{ending}-*/result.json")), "its result")
        until(lambda: time.monotonic() > past_the_deadline)
    impatient.wait_until_ready()
    ada.wait_for(ending, "succeeded")
    host.release(lasting)
    ada.wait_for(lasting, "succeeded")
    assert_each_line_once(ada.log(ending))


def test_a_lost_hosts_jobs_go_elsewhere_if_they_may_and_it_stops_them_on_its_return(
    impatient, ada, engine
):
    lost, hub = impatient.hosts["one"], impatient.hubs[0]
    for name in ("two", "both"):
        hub("drain", "--host", name)
    script = f'echo "on $RUNNER_NAME"; [ "$RUNNER_NAME" != one ] || {{ {HOLD}; echo late; }}'
    plain = ada.background(script, "--runs-on", "gpu")
    rerun, late = (ada.background(script, "--reruns", "1") for _ in range(2))
    for job in (plain, rerun, late):
        ada.wait_for_line(job, "on one")

    lost.cut()
    try:
        unbegun = ada.background(script)
        lost.release(late)
        hub("undrain", "--host", "two")
        assert ada.wait_for(plain, "failed")["reason"] == "one was silent for 6.0s"
        for job in (unbegun, rerun, late):
            assert ada.wait_for(job, "succeeded")["host"] == "two"
        assert len(lost.containers(engine)) == 2
    finally:
        lost.mend()
    until(lambda: not lost.leftovers(engine), "the superseded work to stop")

    assert "on one" not in ada.log(unbegun)
    for job in (rerun, late):
        assert [line for line in ada.log(job).splitlines() if not line.startswith(("▶", "·"))] == [
            "on one",
            "warning: Attempt 1 failed: one was silent for 6.0s. The job is queued again.",
            "on two",
        ]
    assert ada.job(plain)["cause"] == "host_lost"
    hub("undrain", "--host", "both")
    ada("exec", "--runs-on", "one,gpu-x2", "--", "true")
