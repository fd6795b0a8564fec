"""install.sh and the units, under a real systemd, with real jobs.

Installing is slow, so these share one machine and run in order: a single host, which then gets a
hub of its own to join, is shut down, and has the agent removed.
"""

import re

import pytest

from tests.support.cluster import write_certificates
from tests.support.fleet import BUSYBOX, HOLD, one_job, until
from tests.support.git import commit, git
from tests.support.postgres import running_postgres
from tests.support.systemd import booted_machine, copy_sources

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(400)]

INSTALL = "/source/deploy/install.sh"
CONFIG = "/etc/fleet-agent/config.toml"
AT_HUB = "--config /etc/fleet-hub/config.toml"
HUB_URL = "https://127.0.0.1:8443"
ROOT = "/srv/simulated"
WATCHDOG_SECONDS = 8


def held_job(*after, **keys):
    return one_job([f"echo up; {HOLD}", *after], container=BUSYBOX, **keys)


def start_held_job(machine, *after, options="", **keys):
    job = machine.submit(held_job(*after, **keys), options)
    machine.wait_for_line(job, "up", options)
    return job


def assert_succeeds(machine, job, options=""):
    outcome = machine.outcome(job, options)
    assert outcome["state"] == "succeeded", outcome
    return outcome["log"]


def wait_for_status(machine, text, unit="fleet-agent"):
    until(lambda: text in machine.show("StatusText", unit), f"{unit} to say {text!r}")


def outlast_watchdog(machine, *units):
    """Until each has been fed for longer than its watchdog would have waited."""

    def fed_at(unit):
        return int(machine.show("WatchdogTimestampMonotonic", unit)) / 1e6

    due = max(map(fed_at, units)) + WATCHDOG_SECONDS + 1
    until(lambda: min(map(fed_at, units)) > due, "the watchdogs to be fed")


@pytest.fixture(scope="module")
def machine(engine, tmp_path_factory):
    """With two simulated W7900s, and otherwise its real /proc, /run and kernel log."""
    with booted_machine(engine, copy_sources(tmp_path_factory.mktemp("source"))) as machine:
        machine(f"""
            PYTHONPATH=/source python3 -Bm agent.devices.simulated amd-w7900-x2 {ROOT}
            ln -s /proc /run {ROOT}; mknod -m 600 {ROOT}/dev/kmsg c 1 11
        """)
        machine.write(CONFIG, f'# Mine\n[host]\nroot = "{ROOT}"\n')
        machine(f"{INSTALL} --job-base base --job-packages ''")
        yield machine


def test_a_single_host_runs_its_groups_jobs_in_the_job_image(machine):
    machine("useradd --groups fleet-agent ada; useradd bob")
    script = "git --version; sudo python -m pip install --user /none || pip --version"
    output = machine(f"cd /tmp; agent exec --runs-on ubuntu-latest -- sh -c '{script}'", user="ada")

    assert "git version" in output
    assert "externally-managed" not in output
    assert re.search(r"^pip \d", output, re.MULTILINE)
    assert "amd-13" in machine("agent status", user="bob")
    assert "join the group" in machine("cd /tmp; agent exec -- true", status=None, user="bob")
    assert machine("systemctl is-enabled fleet-agent") == "enabled"


def test_installing_again_changes_nothing(machine):
    before = machine.show("MainPID"), machine(f"cat {CONFIG}")
    output = machine(INSTALL)

    assert "Errors: 0." in output
    assert (machine.show("MainPID"), machine(f"cat {CONFIG}")) == before
    assert before[1].startswith("# Mine")


def test_the_sandbox_lets_the_daemon_see_the_host(machine):
    pid = machine.show("MainPID")
    # A simulated node cannot be opened for use, but a descriptor for its path counts as holding it.
    hold = f"import os, time; os.open('{ROOT}/dev/dri/renderD128', os.O_PATH); time.sleep(600)"
    machine(f'systemd-run --unit holder --uid bob python3 -c "{hold}"')
    until(lambda: "python3" in machine("agent status --json"), "another user's process to be seen")
    machine("systemctl stop holder")
    until(lambda: {device["state"] for device in machine.json("status")["devices"]} == {"free"})

    assert f"{ROOT}/dev/kmsg" in machine(f"ls -l /proc/{pid}/fd")
    assert "-j fleet" in machine("iptables -S DOCKER-USER")
    assert "Read-only" in machine(f"nsenter --mount --target {pid} touch /etc/x", status=1)


def test_jobs_outlive_a_restart_and_a_stop(machine):
    later = [{"uses": "actions/checkout@v4"}, "cat greeting; ls /dev/dri"]
    later.append({"uses": "actions/upload-artifact@v4", "with": {"path": "greeting"}})
    job = start_held_job(machine, *later, runs_on="gpu")
    wait_for_status(machine, "Jobs: 1; devices: 1 free, 1 leased")
    assert machine("systemctl status fleet-agent | grep -c 'bin/agent serve'") == "1"

    machine("systemctl restart fleet-agent; systemctl stop fleet-agent")
    assert machine.show("Result") == "success"
    # A command waits for the service, and does not start a daemon that would lock it out.
    output = machine(f"""
        cd /tmp; agent exec --image {BUSYBOX} -- echo patient &
        until pgrep --parent $! --runstates Z --exact agent; do kill -0 $!; sleep 0.05; done
        systemctl start fleet-agent; wait $!
    """)
    assert "patient" in output
    machine.release(job)

    assert {"hello", "renderD128"} <= set(assert_succeeds(machine, job).split())
    assert machine.json("status")["host"]["state"] == "ready"
    until(lambda: machine("systemctl --no-legend list-units '*-jobs-*' | wc -l") == "1")


def test_a_restart_loses_no_job_that_is_starting(machine):
    matrix = {"matrix": {"leg": list(range(6))}}
    run = machine.submit(one_job(["true"], container=BUSYBOX, strategy=matrix)).split(".")[0]
    machine("systemctl restart fleet-agent")

    for job in machine.json(f"jobs --run {run}"):
        assert_succeeds(machine, job["id"])


def test_a_reload_takes_labels_and_profiles_and_survives_a_bad_file(machine):
    pid = machine.show("MainPID")
    machine(f"""
        sed -i 's/^\\[host\\]/&\\nlabels = ["fresh"]/' {CONFIG}; cp {CONFIG} /tmp/good
        printf '[profiles.small]\\nimage = "{BUSYBOX}"\\n[halt]\\nmax_jobs = 1\\n' >>{CONFIG}
        systemctl reload fleet-agent
    """)
    wait_for_status(machine, "restart to apply halt.max_jobs")
    machine(f"echo 'max_jbos = 1' >>{CONFIG}; systemctl reload fleet-agent")
    wait_for_status(machine, "not reloaded")
    machine(f"cp /tmp/good {CONFIG}")

    assert_succeeds(
        machine, machine.submit(one_job(["ls /bin/busybox"], runs_on=["small", "fresh"]))
    )
    assert machine.show("MainPID") == pid
    assert re.match(r"reload_failed error=.*config.toml:\d+", machine.journal("--priority 3..3"))
    assert "restart_needed settings=halt.max_jobs" in machine.journal("--priority 4..4")
    assert "job_started" in machine.journal("--priority 6..6")


def test_a_job_that_fills_the_hosts_memory_takes_nothing_with_it(machine):
    """Each of its processes is smaller than a worker, so by size alone they would be the last."""
    bystander = start_held_job(machine)
    pid = machine.show("MainPID")
    # Where the kernel lets nobody here lower a score, the job raises its own by as much.
    score = int(machine(f"cat /proc/{pid}/oom_score_adj")) - int(machine.show("OOMScoreAdjust"))
    hog = f"""
        echo {score} >/proc/self/oom_score_adj
        count=0
        while [ $(pidof dd | wc -w) = $count ]; do
          count=$((count + 1))
          dd if=/dev/zero bs=40M | {{ head -c1 >/dev/null; touch full$count; sleep 600; }} &
          until [ -e full$count ]; do sleep 0.01; done
        done
        exit 137
    """
    outcome = machine.outcome(machine.submit(one_job([hog], container=BUSYBOX)))
    machine.release(bystander)

    assert outcome["cause"] == "out_of_memory", outcome
    assert_succeeds(machine, bystander)
    assert machine.show("MainPID") == pid


def test_an_upgrade_can_go_back_and_leaves_a_running_job_its_release(machine):
    job = start_held_job(machine, {"uses": "actions/checkout@v4"})
    old = machine("readlink /opt/fleet-agent/current")
    version = (machine.source / "agent/__init__.py").read_text()
    commit(machine.source, {"agent/__init__.py": re.sub(r'= ".*"', '= "99.0"', version)})
    git(machine.source, "tag", "v99")
    upgrade = f"{INSTALL} --from file:///source#v99"

    only_old = "/run/systemd/system/fleet-agent.service.d/only-old.conf"
    machine.write(only_old, f"[Service]\nExecStartPre=test /opt/fleet-agent/current -ef {old}\n")
    assert "the earlier release is running again" in machine(upgrade, status=2)
    machine(f"systemctl is-active fleet-agent; rm {only_old}")

    machine(upgrade)
    assert "99.0" in machine("agent --version")
    until(lambda: machine.json("status")["host"]["version"] == "99.0")
    machine(f"test -d {old}")
    assert "jobs are running" in machine(f"{INSTALL} uninstall", status=2)
    machine.release(job)
    assert_succeeds(machine, job)

    machine(f"{INSTALL}; test ! -e {old}")


def test_bad_settings_stop_an_install_before_it_touches_the_daemon(machine):
    pid = machine.show("MainPID")
    output = machine(f"cp {CONFIG} /tmp/good; echo '[hots]' >>{CONFIG}; {INSTALL}", status=2)
    machine(f"cp /tmp/good {CONFIG}")

    assert "there is no setting 'hots'" in output
    assert machine.show("MainPID") == pid


@pytest.fixture(scope="module")
def database(engine):
    gateway = engine.networks.get("bridge").attrs["IPAM"]["Config"][0]["Subnet"][:-4] + "1"
    with running_postgres(gateway, fsync="off") as server:
        yield server


@pytest.fixture(scope="module")
def fleet(machine, database, tmp_path_factory):
    """The machine has a hub alone too, and has joined it by the playbook. Gives the spent token."""
    write_certificates(folder := tmp_path_factory.mktemp("tls"), ["127.0.0.1"])
    files = {
        "config.toml": 'state_dir = "/var/lib/fleet-hub"\nhub.tls_cert = "/etc/fleet-hub/tls.pem"',
        "tls.pem": (folder / "hub.pem").read_text(),
        "tls.key": (folder / "hub.key").read_text(),
        "ca.pem": (folder / "ca.pem").read_text(),
        "database": database.new_database() + "\n",
    }
    for name, text in files.items():
        machine.write(f"/etc/fleet-hub/{name}", text)
    machine(f"chmod 600 /etc/fleet-hub/{{tls.key,database}}; {INSTALL} hub")
    token = machine(f"agent token join {AT_HUB} 2>/dev/null")
    machine.write(
        "/tmp/inventory",
        f"[fleet]\nlocalhost ansible_connection=local fleet_hub={HUB_URL} "
        'fleet_ca_file=/etc/fleet-hub/ca.pem fleet_labels=\'["a", "b"]\'',
    )
    output = machine(
        "export LANG=C.UTF-8 FLEET_JOIN_TOKEN=$(cat)\n"
        "ansible-playbook -v -i /tmp/inventory /source/deploy/playbook.yml",
        input=token,
    )
    assert "changed=1 " in output
    assert token not in output + machine("journalctl")
    return token


def test_a_host_joins_a_hub_that_is_not_root(machine, database, fleet):
    assert_succeeds(machine, machine.submit(one_job(["true"], runs_on=["a", "b"]), AT_HUB), AT_HUB)
    assert machine(f"ps -o uid= {machine.show('MainPID', 'fleet-hub')}") != "0"
    assert database.sql(database.url("fleet_1"), "SELECT name FROM hosts") == ["machine"]

    pid = machine.show("MainPID")
    again = machine(f"{INSTALL} --join {HUB_URL} --token-file -", input=fleet)
    assert "Already a host" in again
    assert machine.show("MainPID") == pid
    other = machine(f"{INSTALL} --join https://127.0.0.1:1 --token-file -", 2, input=fleet)
    assert "cannot join" in other


def test_a_hubs_reload_frees_a_job_that_waits_for_a_profile(machine, fleet):
    job = machine.submit(one_job(["true"], runs_on="later"), AT_HUB)
    until(lambda: "no host can" in (machine.job(job, AT_HUB)["reason"] or ""))
    machine("printf '\\n[profiles.later]' >>/etc/fleet-hub/config.toml; systemctl reload fleet-hub")

    assert_succeeds(machine, job, AT_HUB)
    wait_for_status(machine, "profiles: 1", "fleet-hub")


@pytest.fixture
def short_watchdogs(machine, fleet):
    drop_in = "/run/systemd/system/fleet-.service.d/watchdog.conf"  # for both
    settings = f"WatchdogSec={WATCHDOG_SECONDS}\nTimeoutAbortSec=1\nRestartSec=0"
    machine.write(drop_in, f"[Service]\n{settings}\n")
    machine("systemctl daemon-reload; systemctl restart fleet-hub")
    yield
    machine(f"rm {drop_in}; systemctl daemon-reload; systemctl restart fleet-hub fleet-agent")


def test_the_watchdog_bites_a_hung_daemon_and_not_one_in_an_outage(
    machine, database, short_watchdogs
):
    job = start_held_job(machine, options=AT_HUB)
    hub = machine.show("MainPID", "fleet-hub")
    database.crash()
    machine("systemctl restart fleet-agent")
    wait_for_status(machine, "waiting for the hub")
    daemon = machine.show("MainPID")
    machine("pkill -STOP --pidfile /run/docker.pid")
    try:
        outlast_watchdog(machine, "fleet-agent", "fleet-hub")
        assert (machine.show("MainPID"), machine.show("MainPID", "fleet-hub")) == (daemon, hub)
        machine("systemctl stop fleet-agent")  # with a thread that waits for the engine
        assert machine.show("Result") == "success"
    finally:
        machine("pkill -CONT --pidfile /run/docker.pid")
        database.start()
    machine("systemctl start fleet-agent")

    machine(f"kill -STOP {(hung := machine.show('MainPID'))}")
    until(lambda: machine.show("MainPID") not in (hung, "0"), "another daemon")
    assert machine.journal().count("Watchdog timeout") == 1
    machine.release(job)
    assert_succeeds(machine, job, AT_HUB)


def test_at_a_shutdown_the_hub_hears_why_jobs_ended(machine, database, fleet):
    jobs = [start_held_job(machine, options=AT_HUB, runs_on="gpu")]
    machine("systemctl restart fleet-agent")
    jobs.append(start_held_job(machine, options=AT_HUB, runs_on="gpu"))
    waiting = machine.submit(one_job(["true"], container=BUSYBOX, runs_on="gpu"), AT_HUB)

    machine("systemctl poweroff", None)
    machine.container.wait(timeout=120)
    query = "SELECT state, reason FROM jobs WHERE id = '{}'"
    for job in jobs:
        rows = database.sql(database.url("fleet_1"), query.format(job))
        assert rows == ["failed|the host is shutting down"]

    machine.boot()
    assert_succeeds(machine, waiting, AT_HUB)


def test_uninstalling_keeps_data_until_it_is_purged(machine, fleet):
    until(lambda: not machine("ls /var/lib/fleet-agent/jobs"), "the last job's removal")
    machine(f"{INSTALL} uninstall; test -s /etc/fleet-agent/token; test ! -e /opt/fleet-agent")
    assert machine("pgrep -x agent", status=1) == ""

    machine(f"{INSTALL} uninstall --purge")
    left = machine("find /etc /opt /var/lib /usr/local -xdev -name 'fleet-*' -o -name agent")
    assert left == ""
    machine("getent group fleet-agent", status=2)
