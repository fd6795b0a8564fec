"""Where jobs go and why they wait: examples, and seeded simulations of a busy fleet."""

import itertools
import random
from collections import defaultdict

import pytest

from agent.config import Profile
from agent.hub.matching import Wants
from agent.hub.placing import Host, Room, Tenant, Waiting, place
from agent.protocol.messages import Phase
from tests.support.simulated_hosts import Machine

PROFILES = {
    **{f"cpus-{n}": Profile(cpus=n) for n in (0.1, 8, 16, 48, 64)},
    **{f"gib-{n}": Profile(memory=n << 30) for n in (32, 256)},
    "training": Profile(devices=["gpu-x8"], cpus=64, memory="256GiB"),
    "gpu-and-cpus": Profile(devices=["gpu-x2"], cpus=64),
}
CPU = "self-hosted"


class Fleet:
    """The hub's books beside the hosts' own. A job's name is its id and its ticket."""

    def __init__(self, *machines):
        self.machines = {machine.name: machine for machine in machines}
        self.hosts = {m.name: Host(m.registration(), PROFILES) for m in machines}
        self.reported = {machine.name: machine.status() for machine in machines}
        self.tenants = {name: {} for name in self.machines}
        self.closed, self.queue, self.reasons = {}, {}, {}
        self.numbers = itertools.count()

    def submit(self, labels, job=None, rank=None, image=None):
        number = next(self.numbers)
        job, wants = job or str(number), Wants(tuple(labels.split()), image, None)
        self.queue[job] = Waiting((number if rank is None else rank, number, 1), job, wants)
        return job

    def round(self):
        """The jobs that it assigns, with their hosts. The hosts have yet to hear of them."""
        lines = defaultdict(list)
        for job in sorted(self.queue.values()):
            lines[job.wants].append(job)
        rooms = [
            Room.of(host, self.reported[name], self.closed.get(name), self.tenants[name].values())
            for name, host in self.hosts.items()
        ]
        self.placement = place(map(iter, lines.values()), rooms)
        for job, host, resources in self.placement.assigned:
            self.tenants[host][job.job] = Tenant(job.job, job.job, job.wants, resources)
            del self.queue[job.job]
        self.reasons = {id: self.placement.waits[j.wants.demand] for id, j in self.queue.items()}
        return {job.job: host for job, host, _ in self.placement.assigned}

    def deliver(self, name):
        machine, tenants = self.machines[name], self.tenants[name].values()
        for tenant in tenants:
            if tenant.ticket not in machine.phases:
                machine.lease(tenant.ticket, tenant.resources.devices)
        assert sum(t.resources.cpus or 0 for t in tenants) <= machine.inventory.cpus + 1e-6
        assert sum(t.resources.memory_bytes or 0 for t in tenants) <= machine.inventory.memory_bytes

    def report(self, name):
        self.reported[name] = self.machines[name].status()

    def settle(self):
        assigned = self.round()
        for name in set(assigned.values()):
            self.deliver(name)
            self.report(name)
        return assigned

    def start(self, labels, job=None):
        """The host that a new job goes to at once, if any."""
        job = self.submit(labels, job)
        return self.settle().get(job)

    def finish(self, job):
        (name,) = (name for name, tenants in self.tenants.items() if job in tenants)
        del self.tenants[name][job]
        self.machines[name].release(job)
        self.report(name)

    def quarantine(self, name, *devices):
        self.machines[name].quarantined = set(devices)
        self.report(name)


def gpu_hosts(count, **options):
    return [Machine(f"h{n}", labels=[f"h{n}"], h100=8, **options) for n in range(count)]


# Best fit


def test_cpu_jobs_spread_over_cpu_hosts_and_only_then_use_an_accelerator_host():
    fleet = Fleet(Machine("a", h100=8), Machine("b", max_jobs=2), Machine("c", max_jobs=2))
    assert [fleet.start(CPU) for _ in range(5)] == ["b", "c", "b", "c", "a"]


def test_small_jobs_fill_one_host_before_they_break_up_another():
    fleet = Fleet(*gpu_hosts(3))
    assert [fleet.start("gpu") for _ in range(9)] == ["h0"] * 8 + ["h1"]
    assert fleet.start("gpu-x8") == "h2"


def test_a_job_takes_the_smallest_gap_and_spares_a_whole_host_however_small():
    fleet = Fleet(*gpu_hosts(2), Machine("pair", h100=2))
    fleet.start("h0 gpu-x3")
    fleet.start("h1 gpu-x5")
    assert [fleet.start(labels) for labels in ("gpu", "gpu-x3")] == ["h1", "h0"]


def test_jobs_that_state_a_size_are_packed():
    fleet = Fleet(Machine("a"), Machine("b"))
    assert [fleet.start("cpus-16") for _ in range(3)] == ["a"] * 3
    assert fleet.start("cpus-64") == "b"


def test_fractions_of_a_cpu_add_up():
    fleet = Fleet(Machine("a", cpus=3, max_jobs=99))
    assert [fleet.start("cpus-0.1") for _ in range(31)] == ["a"] * 30 + [None]


def test_rank_decides_across_lines():
    fleet = Fleet(Machine("a", max_jobs=1, h100=2))
    for job, labels, rank in [("c", "gpu", 3), ("a", CPU, 1), ("d", CPU, 4), ("b", "gpu-x2", 2)]:
        fleet.submit(labels, job, rank)
    for job in "abcd":
        assert fleet.settle() == {job: "a"}
        fleet.finish(job)


def test_a_line_is_read_only_as_far_as_there_is_room():
    machine, numbers = Machine("a", h100=2), itertools.count()
    room = Room.of(Host(machine.registration(), {}), machine.status(), None, [])
    endless = (Waiting((n, n, 1), str(n), Wants(("gpu",), None, None)) for n in numbers)
    assert len(place([endless], [room]).assigned) == 2
    assert next(numbers) == 3


# Reasons


@pytest.mark.parametrize(
    ("running", "labels", "reason"),
    [
        (["gpu-x6"], "gpu-x4", "waiting for 4 devices: 2 of 8 free"),
        (["cpus-48"], "cpus-64", "waiting for 64 CPUs: 16 of 64 free"),
        (["gib-32"], "gib-256", "waiting for 256 GiB of memory: 224 GiB of 256 GiB free"),
        ([CPU] * 3, "gpu", "waiting for one of 3 job slots (host.max_jobs)"),
    ],
)
def test_the_reason_names_what_is_short(running, labels, reason):
    fleet = Fleet(*gpu_hosts(1, max_jobs=3))
    assert all(fleet.start(each) for each in running)
    assert fleet.start(labels, "job") is None
    assert fleet.reasons["job"] == reason


def test_the_reason_is_that_of_the_most_hopeful_host():
    fleet = Fleet(*gpu_hosts(3))
    fleet.start("h2 gpu", "small")
    fleet.closed["h0"] = "h0 is drained: firmware"
    fleet.quarantine("h1", "h100-3")
    for reason, change in [
        ("waiting for 8 devices: 7 of 8 free (on h2", {}),
        ("needs 8 devices: 1 of 8 quarantined (on h1", {"h2": "h2 is offline"}),
        ("h0 is drained: firmware (on h0", {"h1": "h1 is offline"}),
    ]:
        fleet.closed |= change
        assert fleet.start("gpu-x8", "job") is None
        assert fleet.reasons["job"] == f"{reason}, best of 3 hosts)"
        assert not fleet.placement.unservable
    del fleet.closed["h0"]
    assert fleet.settle() == {"job": "h0"}


def test_a_job_that_fits_nowhere_says_why_and_holds_up_nothing():
    fleet = Fleet(Machine("cpu0"), Machine("cpu1"), Machine("pair", h100=2))
    assert fleet.start("gpu-x4", "job") is None
    assert fleet.start("gpu-x2") == "pair"
    assert fleet.placement.unservable == {fleet.queue["job"].wants.demand}
    assert fleet.reasons["job"] == (
        "no host can run it."
        " On pair, label 'gpu-x4' needs 4 devices and the host has 2. Did you mean 'gpu-x2'?"
        " On cpu1, label 'gpu-x4' matches no label or device of the host."
    )


def test_a_label_can_be_one_hosts_own_and_anothers_device():
    fleet = Fleet(Machine("a", max_jobs=1, labels=["H100"]), Machine("b", h100=1), Machine("c"))
    assert [fleet.start("ubuntu-24.04 h100") for _ in range(3)] == ["a", "b", None]


def test_a_job_for_each_host_by_name_is_tried_on_that_host_alone():
    fleet = Fleet(*gpu_hosts(20))
    jobs = {fleet.submit(f"gpu {name.upper()}"): name for name in fleet.hosts}
    assert fleet.round() == jobs
    assert {host.fit.cache_info().misses for host in fleet.hosts.values()} == {1}


def test_without_hosts_a_job_is_not_yet_hopeless():
    fleet = Fleet()
    fleet.start("gpu", "job")
    assert (fleet.reasons["job"], fleet.placement.unservable) == ("no host has joined yet", set())


# Promises


def test_only_what_a_waiting_job_needs_is_kept_for_it():
    fleet = Fleet(*gpu_hosts(1))
    fleet.start("cpus-48")
    assert fleet.start("gpu-and-cpus", "large") is None
    assert [fleet.start(labels) for labels in (CPU, "gib-32", "gpu-x6")] == ["h0"] * 3
    for labels in ("gpu", "cpus-8"):
        assert fleet.start(labels, labels) is None
        assert fleet.reasons[labels] == "waiting behind job large"


def test_one_host_is_kept_for_a_line_and_the_others_go_on_working():
    fleet = Fleet(*gpu_hosts(3))
    for labels in ("h0 gpu-x3", "h1 gpu", "h2 gpu-x2", "gpu-x8", "gpu-x8"):
        fleet.start(labels)
    assert [fleet.start("gpu") for _ in range(12)] == ["h0"] * 5 + ["h2"] * 6 + [None]


def test_the_host_that_is_kept_has_the_most_of_the_right_devices():
    fleet = Fleet(Machine("mixed", h100=2, w7900=6), Machine("pair", labels=["pair"], h100=2))
    fleet.start("pair h100")
    fleet.start("h100-x2")
    fleet.start("h100-x2", "job")
    assert fleet.reasons["job"] == "waiting for 2 devices: 1 of 2 free (on pair, best of 2 hosts)"
    assert fleet.start("w7900") == "mixed"


@pytest.mark.parametrize(("broken", "labels"), [([0], "tpu-x8"), ([0, 7], "tpu-x4")])
def test_nothing_is_kept_for_a_job_that_waits_for_a_repair(broken, labels):
    fleet = Fleet(Machine("a", v5e=8))
    fleet.quarantine("a", *(f"v5e-{n}" for n in broken))
    assert fleet.start(labels, "job") is None
    assert fleet.reasons["job"].endswith(f"{len(broken)} of 8 quarantined")
    assert fleet.start("tpu") == "a"
    fleet.quarantine("a")
    fleet.finish("1")
    assert fleet.settle() == {"job": "a"}


def test_scattered_chips_are_no_slice_and_are_kept():
    fleet = Fleet(Machine("a", v5e=8))
    fleet.machines["a"].leases = {"one": ("v5e-0",), "other": ("v5e-7",)}
    fleet.report("a")
    assert fleet.start("tpu-x4", "job") is None
    assert fleet.reasons["job"].endswith("6 of 8 free, but not ones that work together")
    assert fleet.start("tpu") is None


def test_devices_serve_others_during_a_fetch_and_are_kept_once_it_is_over():
    fleet = Fleet(machine := Machine("a", h100=2))
    fleet.submit("gpu-x2", "slow", image="huge")
    fleet.round()
    machine.phases["slow"] = Phase.FETCHING
    fleet.report("a")
    fleet.submit("gpu-x2", "alike", image="huge")
    assert fleet.start("gpu") == "a"
    assert fleet.reasons["alike"] == "waiting for its image to be fetched"
    del fleet.queue["alike"]
    machine.phases["slow"] = Phase.READY
    fleet.report("a")
    assert fleet.start("gpu", "later") is None
    assert fleet.reasons["later"] == "waiting behind job slow"


LONGEST = 9  # ticks that a job runs for

STREAMS = {
    "devices": ("gpu-x8", ["gpu"], {"h100": 8}),
    "devices, and CPU jobs": ("gpu-x8", ["gpu", CPU], {"h100": 8}),
    "slots": ("gpu-x8", ["gpu", CPU], {"h100": 8, "max_jobs": 2}),
    "CPUs": ("cpus-64", ["cpus-8", "cpus-16", CPU], {}),
    "CPUs beside devices": ("cpus-64", ["cpus-8", "gpu"], {"h100": 8}),
    "memory": ("gib-256", ["gib-32", "cpus-8"], {}),
    "everything": ("training", ["gpu", "gpu-x2", "cpus-8", "gib-32", CPU], {"h100": 8}),
    "a slice": ("tpu-x4", ["tpu"], {"v5e": 8}),
    "one of two models": ("h100-x4", ["gpu"], {"h100": 4, "a100": 4}),
}


@pytest.mark.parametrize("hosts", [1, 5])
@pytest.mark.parametrize("short_of", STREAMS)
def test_a_large_job_is_not_starved_by_an_endless_stream(short_of, hosts):
    large, small, hardware = STREAMS[short_of]
    for seed in range(4):
        noise, ends = random.Random(seed), {}
        fleet = Fleet(*(Machine(f"h{n}", **hardware) for n in range(hosts)))
        # The promise moves only to a host that is nearer, so it takes few lengths of a job.
        for tick in range(LONGEST * 4):
            for job in [job for job, end in ends.items() if end == tick]:
                fleet.finish(job)
            if tick == LONGEST:
                fleet.submit(large, "large", rank=-1)
            while len(fleet.queue) < 10 * hosts:
                fleet.submit(noise.choice(small))
            ends |= {job: tick + noise.randint(1, LONGEST) for job in fleet.settle()}
            if "large" in ends:
                break
        assert "large" in ends, (seed, fleet.reasons["large"])


@pytest.mark.parametrize("seed", range(10))
def test_nothing_is_promised_twice_however_late_the_hosts_hear_and_report(seed):
    """`deliver` fails if a host lacks the devices, CPUs, memory or slot for what it was given."""
    noise, ran = random.Random(seed), set()
    fleet = Fleet(
        *gpu_hosts(2, max_jobs=5), Machine("t", v5e=8), Machine("c"), Machine("w", w7900=2)
    )
    kinds = [CPU, "gpu", "gpu-x2", "h100-x4", "amd", "tpu", "tpu-x2", "tpu-x8", *PROFILES]
    waiting = [noise.choice(kinds) for _ in range(60)]
    for _ in range(5000):
        name = noise.choice(list(fleet.machines))
        match noise.randrange(5):
            case 0 if waiting:
                fleet.submit(waiting.pop(), rank=noise.random())
            case 1:
                fleet.round()
                assert all(fleet.reasons.values())
            case 2:
                fleet.deliver(name)
            case 3:
                fleet.report(name)
            case 4 if leases := list(fleet.machines[name].leases):
                fleet.deliver(name)
                fleet.finish(job := noise.choice(leases))
                ran.add(job)
        if len(ran) == 60:
            break
    assert len(ran) == 60, fleet.reasons
