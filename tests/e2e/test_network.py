"""What a job's network reaches. Every address here is set up by the test, in the test bed."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.actions import CHECKOUT, said
from tests.support.fleet import BUSYBOX, HOLD, one_job, write_files

SETTINGS = {
    "containers": {"network": "bridge", "blocked_ranges": ["198.51.100.0/25"]},
    "host": {"grants": {"link_local": True}},
    "profiles": {"trusted": {"grants": {"link_local": True}, "allow": ["user:root"]}},
}
ON_HOST, BEHIND_HOST = BLOCKED = "198.51.100.1", "198.51.100.2"
ALLOWED = "198.51.100.129", "198.51.100.130"
# Says "open" over TCP on ports 53 and 80, and notes what comes over UDP on port 53.
SERVER = """
import select, socket, sys
sockets = [socket.create_server((address, port)) for address in sys.argv[1:] for port in (53, 80)]
sockets.append(udp := socket.socket(type=socket.SOCK_DGRAM))
udp.bind((sys.argv[1], 53))
print("ready", flush=True)
while ready := select.select(sockets, [], [])[0][0]:
    if ready is udp:
        question, asker = udp.recvfrom(512)
        udp.sendto(question[:2] + b"\\x81\\x83" + question[4:], asker)
    else:
        with ready.accept()[0] as client:
            client.send(b"open")
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="module", autouse=True)
def servers(engine):
    """One on the test bed's host, and one in a network namespace that the host routes to."""
    with ExitStack() as stack:
        ip("netns add behind")
        stack.callback(ip, "netns delete behind")
        ip("link add near type veth peer name far netns behind")
        for side, (place, link) in enumerate([("", "near"), ("-n behind", "far")]):
            ip(f"{place} link set {link} up")
            for address in (addresses := (BLOCKED[side], ALLOWED[side])):
                ip(f"{place} address add {address}/25 dev {link}")
            inside = ["ip", "netns", "exec", "behind"] if place else []
            command = [*inside, sys.executable, "-c", SERVER, *addresses]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.kill)
            assert server.stdout.readline() == b"ready\n"
        yield


def probe(address, port=80):
    return f"echo '>' $(nc -w 5 {address} {port} 2>&1 | grep -o -e open -e refused)"


def test_the_blocked_range_is_refused_but_for_dns(agent):
    steps = [
        *map(probe, (*BLOCKED, *ALLOWED)),
        *(probe(address, 53) for address in BLOCKED),
        *(
            f"echo '>' $(nslookup a.test {address} 2>&1 | grep -om1 NXDOMAIN)"
            for address in BLOCKED
        ),
    ]
    assert said(agent.run(one_job(steps))) == [*["refused"] * 2, *["open"] * 4, *["NXDOMAIN"] * 2]


def test_a_grant_lifts_the_block(agent):
    assert said(agent.run(one_job(map(probe, BLOCKED), runs_on="trusted"))) == ["open", "open"]


def test_the_block_covers_services_docker_actions_and_their_builds(agent):
    probes = f"{probe(BEHIND_HOST)}; {probe(ALLOWED[1])}"
    dockerfile = f"FROM {BUSYBOX}\nRUN ({probes}) >/built\nCMD cat /built; {probes}"
    write_files(agent.project, {"Dockerfile": dockerfile})
    service = {
        "image": BUSYBOX,
        "command": f'sh -c "({probes}) >/tmp/index.html; httpd -f -h /tmp"',
        "options": "--health-interval 50ms --health-retries 400 --health-cmd 'wget -O- localhost'",
    }
    workflow = one_job([CHECKOUT, {"uses": "./"}, "wget -qO- web"], services={"web": service})
    assert said(agent.run(workflow)) == ["refused", "open"] * 3


def test_two_jobs_cannot_reach_each_other(agent):
    serve = "echo page >/tmp/index.html; httpd -h /tmp; echo '>' $(hostname -i)"
    job = agent.background(f"{serve} $(wget -qO- $(hostname -i)); echo up; {HOLD}")
    agent.wait_for_line(job, "up")
    address, page = said(agent.log(job))[0].split()
    assert page == "page"
    out = agent.run(one_job([f"timeout 1 wget -qO- {address} || echo '> unreachable'"]))
    assert said(out) == ["unreachable"]
