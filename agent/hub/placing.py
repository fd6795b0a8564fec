"""Which host a queued job goes to, and why it waits. Pure.

Jobs are served in order of rank. One that finds no room is promised the host that is nearest to
having it, and a job behind may start there only if that leaves the promise no further off. So the
least shortfall in the fleet never grows, and the job's turn must come, though no promise is
remembered from one round to the next.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import NamedTuple, Self

from agent.devices.allocation import allocate
from agent.devices.requests import Request, request_for
from agent.hub.matching import Fit, Profiles, Wants, fit, hardware, own_labels, plain_labels
from agent.protocol.messages import HostStatus, Phase, Registration, Resources
from agent.protocol.states import DeviceState
from agent.protocol.units import size
from agent.protocol.views import NOWHERE

REMEMBERED_DEMANDS = 256  # by each host
REASONS_SHOWN = 3


class Waiting(NamedTuple):
    order: tuple[float, int, int]
    job: str
    wants: Wants


class Tenant(NamedTuple):
    """A job that has been given to a host."""

    job: str
    ticket: str
    wants: Wants
    resources: Resources


class Shortfall(NamedTuple):
    """How far a job is from fitting. Job slots are left out: any job that ends frees one."""

    lacks_devices: bool
    devices: int  # not positive if enough are free, but make no set that a job may hold
    cpus: float
    memory_bytes: int


class Outlook(IntEnum):
    NOW = 0
    IN_TURN = 1  # as jobs end
    QUARANTINED = 2
    CLOSED = 3


class Offer(NamedTuple):
    """What a host can do for a job. The least is the best."""

    outlook: Outlook
    distance: tuple[float, ...]  # how loosely it fits now, or else its shortfall
    host: str
    fit: Fit
    obstacle: str = ""


class Host:
    """What holds for as long as a registration does."""

    def __init__(self, registration: Registration, profiles: Profiles) -> None:
        self.name = registration.name
        self.inventory = registration.inventory
        self.max_jobs = registration.max_jobs
        self.hardware = hardware(self.inventory)
        self.labels = frozenset(map(str.lower, [*own_labels(registration), *profiles]))
        self.fit = lru_cache(REMEMBERED_DEMANDS)(partial(fit, host=registration, profiles=profiles))
        self.allocate = lru_cache(REMEMBERED_DEMANDS)(partial(allocate, inventory=self.inventory))

    def can_lease(self, request: Request, devices: frozenset[str]) -> bool:
        if len(request.candidates & devices) < request.count:
            return False
        return request.count < 2 or self.allocate(request, free=devices) is not None


@dataclass(frozen=True)
class Room:
    """What is left of a host. It never changes, so it can remember its offers between rounds."""

    host: Host
    closed: str | None  # why it takes no jobs at present
    working: frozenset[str]
    free: frozenset[str]
    slots: int
    cpus: float
    memory_bytes: int
    fetching: frozenset[Wants] = frozenset()
    promises: tuple[tuple[str, Fit], ...] = ()  # to jobs that wait
    _offers: dict[Wants, Offer | None] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(
        cls, host: Host, status: HostStatus, closed: str | None, tenants: Iterable[Tenant]
    ) -> Self:
        """`tenants` are in the order in which they came, as the host leases in that order."""
        inventory = host.inventory
        sound = {device.id for device in inventory.devices if not device.fault}
        states = {id: device.state for id, device in status.devices.items() if id in sound}
        room = cls(
            host,
            closed,
            working=frozenset(id for id in states if states[id] is not DeviceState.QUARANTINED),
            free=frozenset(id for id in states if states[id] is DeviceState.FREE),
            slots=host.max_jobs,
            cpus=inventory.cpus,
            memory_bytes=inventory.memory_bytes,
        )
        for tenant in tenants:
            progress = status.attempts.get(tenant.ticket)
            room = room._housing(tenant, progress.phase if progress else Phase.READY)
        return room

    def _housing(self, tenant: Tenant, phase: Phase) -> Self:
        """Until the host says that a job has its lease, that job's devices still look free."""
        owed = tenant.resources.devices if phase is Phase.READY else ()
        request, room = request_for(owed, self.host.inventory), self
        if not isinstance(request, Request):  # the host has lost devices, and will fail the job
            request = Request(0, frozenset())
        if not self.host.can_lease(request, self.free):
            room = room.promising(tenant.job, Fit(Resources(), request))
        if phase is Phase.FETCHING:
            room = replace(room, fetching=room.fetching | {tenant.wants})
        return room.less(Fit(tenant.resources, request))

    def less(self, fit: Fit) -> Self:
        """The host chooses a job's devices, knowing of no promise. This chooses as it will."""
        return replace(
            self,
            free=self.free.difference(self.host.allocate(fit.request, free=self.free) or ()),
            slots=self.slots - 1,
            cpus=round(self.cpus - (fit.resources.cpus or 0), 6),
            memory_bytes=self.memory_bytes - (fit.resources.memory_bytes or 0),
        )

    def promising(self, job: str, fit: Fit) -> Self:
        if any(fit == earlier for _, earlier in self.promises):
            return self
        return replace(self, promises=(*self.promises, (job, fit)))

    def offer(self, wants: Wants) -> Offer | None:
        """None if the job could never run here."""
        if wants not in self._offers:
            if len(self._offers) >= REMEMBERED_DEMANDS:
                self._offers.clear()
            fit = self.host.fit(wants, suggest=False)
            self._offers[wants] = self._offer(wants, fit) if isinstance(fit, Fit) else None
        return self._offers[wants]

    def _offer(self, wants: Wants, fit: Fit) -> Offer:
        name, request = self.host.name, fit.request
        if self.closed:
            return Offer(Outlook.CLOSED, (), name, fit, self.closed)
        if (broken := request.candidates - self.working) and not self.host.can_lease(
            request, self.working
        ):
            share = f"{len(broken)} of {len(request.candidates)} quarantined"
            return Offer(Outlook.QUARANTINED, (), name, fit, f"needs {_devices(request)}: {share}")
        shortfall = self._shortfall(fit)
        if obstacle := self._obstacle(wants, fit, shortfall):
            return Offer(Outlook.IN_TURN, shortfall, name, fit, obstacle)
        return Offer(Outlook.NOW, self._looseness(fit), name, fit)

    def _shortfall(self, fit: Fit) -> Shortfall:
        request, cpus, memory = fit.request, fit.resources.cpus, fit.resources.memory_bytes
        lacks_devices = not self.host.can_lease(request, self.free)
        return Shortfall(
            lacks_devices,
            request.count - len(request.candidates & self.free) if lacks_devices else 0,
            max(0, cpus - self.cpus) if cpus else 0,
            max(0, memory - self.memory_bytes) if memory else 0,
        )

    def _obstacle(self, wants: Wants, fit: Fit, shortfall: Shortfall) -> str | None:
        request, resources, inventory = fit.request, fit.resources, self.host.inventory
        if wants in self.fetching:
            return "waiting for its image to be fetched"
        if shortfall.lacks_devices:
            free = f"{len(request.candidates & self.free)} of {len(request.candidates)} free"
            scattered = ", but not ones that work together" * (shortfall.devices <= 0)
            return f"waiting for {_devices(request)}: {free}{scattered}"
        if shortfall.cpus:
            return f"waiting for {resources.cpus:g} CPUs: {self.cpus:g} of {inventory.cpus} free"
        if shortfall.memory_bytes:
            free = f"{size(max(0, self.memory_bytes))} of {size(inventory.memory_bytes)} free"
            return f"waiting for {size(resources.memory_bytes or 0)} of memory: {free}"
        if self.slots <= 0:
            return f"waiting for one of {self.host.max_jobs} job slots (host.max_jobs)"
        after = self.less(fit) if self.promises else self
        for job, promised in self.promises:
            if after._shortfall(promised) != self._shortfall(promised):
                return f"waiting behind job {job}"
        return None

    def _looseness(self, fit: Fit) -> tuple[float, ...]:
        """Jobs fill gaps, and leave whole hosts whole. CPU jobs avoid accelerator hosts, and those
        that state no size are spread out."""
        count, resources = fit.request.count, fit.resources
        spare = len(self.free) - count if count else 0
        return (
            spare > 0 and self.free == self.working,
            spare,
            len(self.host.inventory.devices),
            self.cpus if resources.cpus else 0,
            self.memory_bytes if resources.memory_bytes else 0,
            self.host.max_jobs - self.slots,
        )


@dataclass
class Placement:
    assigned: list[tuple[Waiting, str, Resources]] = field(default_factory=list)  # with the host
    waits: dict[str, str] = field(default_factory=dict)  # demand -> reason
    unservable: set[str] = field(default_factory=set)  # demands


def place(lines: Iterable[Iterator[Waiting]], fleet: Iterable[Room]) -> Placement:
    """A line is read only as far as its jobs find room."""
    placement, rooms = Placement(), {room.host.name: room for room in fleet}
    hosts = [room.host for room in rooms.values()]
    inventories = {host.hardware: host.inventory for host in hosts}.values()

    @cache
    def candidates(labels: tuple[str, ...]) -> list[Host]:
        """A quick first cut, or a job for each host by name would cost the square of the fleet."""
        needed = plain_labels(labels, inventories)
        return [host for host in hosts if needed <= host.labels]

    heads = [(head, line) for line in lines if (head := next(line, None))]
    heapq.heapify(heads)
    while heads:
        job, line = heapq.heappop(heads)
        likely = candidates(job.wants.labels)
        if not (offers := _offers(job.wants, [rooms[host.name] for host in likely])):
            placement.waits[job.wants.demand] = _why_nowhere(job.wants, likely or hosts)
            if rooms:
                placement.unservable.add(job.wants.demand)
            continue
        best = min(offers)
        room = rooms[best.host]
        if best.outlook is Outlook.NOW:
            rooms[best.host] = room.less(best.fit)
            placement.assigned.append((job, best.host, best.fit.resources))
            if following := next(line, None):
                heapq.heappush(heads, (following, line))
            continue
        if best.outlook is Outlook.IN_TURN and job.wants not in room.fetching:
            rooms[best.host] = room.promising(job.job, best.fit)
        where = f" (on {best.host}, best of {len(offers)} hosts)" * (len(offers) > 1)
        placement.waits[job.wants.demand] = best.obstacle + where
    return placement


def _offers(wants: Wants, rooms: Iterable[Room]) -> list[Offer]:
    # The image matters only to a host that is fetching, so the others need not remember each one.
    any_image = wants._replace(image=None)
    return [o for room in rooms if (o := room.offer(wants if room.fetching else any_image))]


def _why_nowhere(wants: Wants, hosts: Sequence[Host]) -> str:
    if not hosts:
        return "no host has joined yet"
    wants = wants._replace(image=None)
    kinds = {host.hardware: host for host in sorted(hosts, key=attrgetter("name"))}
    largest_last = sorted(kinds.values(), key=lambda host: len(host.inventory.devices))
    examples = {str(host.fit(wants, suggest=False)): host for host in largest_last}
    # A host that has the label, and only too little of it, has the most to say.
    first, *rest = sorted(examples, key=lambda reason: ("matches no" in reason, reason))
    reasons = [f"On {examples[first].name}, {examples[first].fit(wants)}"]
    reasons += [f"On {examples[reason].name}, {reason}" for reason in rest]
    return NOWHERE + " ".join(reasons[:REASONS_SHOWN])


def _devices(request: Request) -> str:
    return f"{request.count} device{'s' * (request.count != 1)}"
