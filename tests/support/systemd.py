"""A machine to install on: a container with systemd as PID 1, and a Docker engine of its own."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from docker.types import Mount

from tests.support.fleet import BUSYBOX, FINAL, until
from tests.support.git import commit, git

REPOSITORY = Path(__file__).resolve().parents[2]
ROOTFS = REPOSITORY / ".cache/systemd-rootfs.tar"
WHEELHOUSE = REPOSITORY / ".cache/wheelhouse"
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheelhouse"}

# The engine mounts the container's own part of the cgroup tree read-only. The masked units would
# set up the kernel, which is the real machine's.
_BOOT = """
awk '$2 ~ "^/sys/fs/cgroup" {print $2}' /proc/mounts | xargs -n1 mount -o remount,bind,rw
mount -o remount,rw /sys/fs/cgroup
mount --make-rshared /
mount -o remount,bind,rw /proc/sys
systemctl mask systemd-sysctl systemd-binfmt apt-daily.timer apt-daily-upgrade.timer
exec /lib/systemd/systemd
"""


def copy_sources(folder):
    """What installing needs of the working tree, as a repository."""
    litter = shutil.ignore_patterns("__pycache__", "site")
    for name in ("agent", "deploy", "systemd"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=litter)
    for name in ("pyproject.toml", "constraints.txt", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    commit(folder, {})
    return folder


class Machine:
    """It has `source` at /source. Its engine has BusyBox, and its own files as `base`."""

    def __init__(self, container, source):
        self.container = container
        self.source = source

    def __call__(self, script, status=0, user="root", input=None):
        """Runs a script, checks its status unless that is None, and returns all it printed."""
        command = ["docker", "exec", "-i", "--user", user, self.container.id, "bash", "-ec", script]
        merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, input=input or "", check=False, **merged)
        assert status in (None, done.returncode), f"{done.stdout}\n{self.journal()[-3000:]}"
        return done.stdout.strip()

    def boot(self):
        self.container.start()
        until(lambda: self("systemctl is-system-running --wait", None) in ("running", "degraded"))

    def write(self, path, text):
        self(f"install -D -m 644 /dev/stdin {path}", input=text)

    def journal(self, options=""):
        return self(f"journalctl --output cat --unit 'fleet-*' {options}", None)

    def show(self, name, unit="fleet-agent"):
        return self(f"systemctl show --value --property {name} {unit}")

    def json(self, arguments):
        return json.loads(self(f"agent {arguments} --json"))

    def submit(self, workflow, options=""):
        """The id of the first job. The workflow is in a repository, with the file `greeting`."""
        self.write("/project/ci.yml", json.dumps(workflow))
        return self(f"cd /project; agent run ci.yml --detach {options} 2>/dev/null") + ".1"

    def wait_for_line(self, job, line, options=""):
        def printed():
            over = self.job(job, options)["state"] in FINAL
            log = self(f"agent logs {job} {options}")
            assert line in log.splitlines() or not over, log
            return line in log.splitlines()

        until(printed, f"the line {line!r} of job {job}")

    def job(self, job, options=""):
        return self.json(f"jobs --run {job} {options}")[0]

    def outcome(self, job, options=""):
        until(lambda: self.job(job, options)["state"] in FINAL, f"job {job} to end")
        return self.job(job, options) | {"log": self(f"agent logs {job} {options}")}

    def release(self, job):
        """Ends a job's wait in `HOLD`."""
        self(f"cd /var/lib/fleet-agent/jobs/{job}-*/mounts/work; touch go")


@contextmanager
def booted_machine(engine, source):
    assert ROOTFS.exists(), "There is no machine to boot. Run scripts/setup-deploy."
    image = subprocess.check_output(["docker", "import", ROOTFS], text=True).strip()
    container = engine.containers.create(
        image,
        ["sh", "-ec", _BOOT],
        hostname="machine",
        environment={"container": "docker", **OFFLINE_PIP},
        cap_add=["DAC_READ_SEARCH", "NET_ADMIN", "SYS_ADMIN", "SYS_PTRACE", "SYSLOG"],
        security_opt=["seccomp=unconfined", "apparmor=unconfined"],
        device_cgroup_rules=["c 240:* rwm", "c 1:11 rm"],  # simulated devices, the kernel's log
        cgroupns="private",
        mem_limit="2g",
        memswap_limit="2g",
        tmpfs={"/run": "exec", "/run/lock": "mode=1777"},
        mounts=[Mount("/var/lib/docker", None)],
        volumes=[
            f"{source}:/source:ro",
            f"{WHEELHOUSE}:/wheelhouse:ro",
            f"{ROOTFS}:/rootfs.tar:ro",
        ],
    )
    try:
        machine = Machine(container, source)
        machine.boot()
        busybox = b"".join(engine.images.get(BUSYBOX).save(named=True))
        load = ["docker", "exec", "-i", container.id, "docker", "load"]
        subprocess.run(load, input=busybox, check=True, stdout=subprocess.DEVNULL)
        machine("""
            docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' /rootfs.tar base
            git config --system safe.directory '*'
            git init /project; cd /project; echo hello >greeting; git add greeting
            git -c user.name=Test -c user.email=test@example.invalid commit --message Begin
        """)
        yield machine
    finally:
        container.remove(force=True, v=True)
        engine.images.remove(image)
