"""Which host a queued job goes to, and why it waits. Pure."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from agent.config import Profile
from agent.devices.allocation import allocate
from agent.devices.requests import Request, Unmet, device_labels, request_for
from agent.protocol.errors import did_you_mean
from agent.protocol.messages import HostStatus, Phase, Registration, Resources
from agent.protocol.states import DeviceState

Profiles = Mapping[str, Profile]
_BUILT_IN_PROFILE = re.compile(r"ubuntu-.+")


class Wants(NamedTuple):
    """All that decides where a job can run. Jobs that want the same wait in one line."""

    labels: tuple[str, ...]
    image: str | None
    operator_of: str | None  # the host whose own user submitted it
    avoid: tuple[str, ...] = ()  # hosts that an earlier attempt failed on

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        labels, image, operator_of, avoid = stored
        return cls(tuple(labels), image, operator_of, tuple(avoid))

    @property
    def demand(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


class Waiting(NamedTuple):
    order: tuple[float, int, int]
    job: str
    wants: Wants


class Fit(NamedTuple):
    resources: Resources
    request: Request


def profiles_in(labels: Iterable[str], profiles: Profiles) -> dict[str, Profile]:
    wanted = {label.lower() for label in labels}
    return {name: profile for name, profile in profiles.items() if name.lower() in wanted}


def refusal(labels: Iterable[str], profiles: Profiles, submitter: str) -> str | None:
    """Why no host may run the job, whatever it has."""
    named = profiles_in(labels, profiles)
    if len(named) > 1:
        return f"runs-on names the profiles {' and '.join(map(repr, named))}. Choose one."
    for name, profile in named.items():
        if profile.allow and f"user:{submitter}" not in profile.allow:
            return (
                f"the profile '{name}' is not for {submitter}. An operator can add to its `allow`."
            )
    return None


def fit(wants: Wants, host: Registration, profiles: Profiles) -> Fit | str:
    """What the job would take on this host, or why it could never run there."""
    named = profiles_in(wants.labels, profiles)
    name, profile = next(iter(named.items()), (None, Profile()))
    own = ["self-hosted", "linux", host.inventory.architecture, *host.labels]
    met = {label.lower() for label in (*named, *own)}
    requests = [*profile.devices] + [
        label
        for label in wants.labels
        if label.lower() not in met and not _BUILT_IN_PROFILE.fullmatch(label.lower())
    ]
    request = request_for(requests, host.inventory)
    if isinstance(request, Unmet):
        known = [*profiles, *own, *device_labels(host.inventory)]
        label = f"'{request.label}'" + (f" of '{name}'" * (request.label in profile.devices))
        return f"label {label} {request.reason}.{did_you_mean(request.label, known)}"
    if (profile.cpus or 0) > host.inventory.cpus or (
        profile.memory or 0
    ) > host.inventory.memory_bytes:
        return f"profile '{name}' needs more processors or memory than the host has."
    if not (host.guarded or wants.operator_of == host.name):
        return "the host cannot block link-local addresses, so it takes only its own user's jobs."
    resources = Resources(
        profile=name,
        devices=requests,
        image=profile.image,
        cpus=profile.cpus,
        memory_bytes=profile.memory,
        grants=profile.grants,
    )
    return Fit(resources, request)


class Tenant(NamedTuple):
    """A job that has been given to a host."""

    ticket: str
    wants: Wants
    resources: Resources


@dataclass
class Host:
    name: str
    registration: Registration
    status: HostStatus
    closed: str | None  # why it takes no jobs at present
    tenants: Sequence[Tenant]
    fits: dict[Wants, Fit | str] = field(default_factory=dict)  # a cache

    def fit(self, wants: Wants, profiles: Profiles) -> Fit | str:
        if self.name in wants.avoid:
            return "an earlier attempt failed."
        if wants not in self.fits:
            self.fits[wants] = fit(wants, self.registration, profiles)
        return self.fits[wants]


class Room:
    """What is left of a host as one round of placing goes on."""

    def __init__(self, host: Host) -> None:
        self.host = host
        inventory, devices = host.registration.inventory, host.status.devices
        self.slots = host.registration.max_jobs
        self.cpus: float = inventory.cpus
        self.memory = inventory.memory_bytes
        self.free = {id for id, device in devices.items() if device.state is DeviceState.FREE}
        self.working = {id for id, d in devices.items() if d.state is not DeviceState.QUARANTINED}
        self.fetching: set[Wants] = set()
        self.kept_for: str | None = None
        for tenant in host.tenants:
            progress = host.status.attempts.get(tenant.ticket)
            unleased = progress is None or progress.phase is Phase.READY
            request = request_for(tenant.resources.devices if unleased else (), inventory)
            if isinstance(request, Request):
                self.take(Fit(tenant.resources, request))
            if progress and progress.phase is Phase.FETCHING:
                self.fetching.add(tenant.wants)

    def obstacle(self, wants: Wants, fit: Fit) -> str | None:
        count, candidates = fit.request.count, fit.request.candidates
        if self.host.closed:
            return self.host.closed
        if (working := len(candidates & self.working)) < count:
            return f"needs {_devices(count)}, and {len(candidates) - working} are quarantined"
        if wants in self.fetching:
            return "waiting for its image to be fetched"
        if self._allocate(fit.request) is None:
            if self.kept_for:
                return f"waiting behind job {self.kept_for}"
            free = len(candidates & self.free)
            return f"waiting for {_devices(count)}: {free} of {len(candidates)} free"
        if self.slots <= 0:
            return f"waiting for one of {self.host.registration.max_jobs} job slots (host.max_jobs)"
        if (fit.resources.cpus or 0) > self.cpus or (fit.resources.memory_bytes or 0) > self.memory:
            return "waiting for processors or memory"
        return None

    def take(self, fit: Fit) -> None:
        """Without room, this sets aside all that the job could use, so that its turn must come."""
        ids = self._allocate(fit.request)
        self.free -= fit.request.candidates if ids is None else set(ids)
        self.slots -= 1
        self.cpus -= fit.resources.cpus or 0
        self.memory -= fit.resources.memory_bytes or 0

    def could_free_up(self, fit: Fit) -> bool:
        enough = len(fit.request.candidates & self.working) >= fit.request.count
        return enough and not self.host.closed

    def _allocate(self, request: Request) -> tuple[str, ...] | None:
        if len(request.candidates & self.free) < request.count:
            return None
        return allocate(request, self.host.registration.inventory, self.free)


@dataclass
class Placement:
    assigned: list[tuple[Waiting, Host, Resources]] = field(default_factory=list)
    waits: dict[str, str] = field(default_factory=dict)  # demand -> reason
    unservable: set[str] = field(default_factory=set)  # demands


def place(
    lines: Iterable[Iterator[Waiting]], hosts: Sequence[Host], profiles: Profiles
) -> Placement:
    """Serve the lines in order of rank. A line is read only as far as its jobs find room."""
    placement, rooms = Placement(), dict[str, Room]()
    heads = [(head, line) for line in lines if (head := next(line, None))]
    heapq.heapify(heads)
    while heads:
        job, line = heapq.heappop(heads)
        fits = [(host, host.fit(job.wants, profiles)) for host in hosts]
        able = [
            (rooms.get(host.name) or rooms.setdefault(host.name, Room(host)), fit)
            for host, fit in fits
            if isinstance(fit, Fit)
        ]
        able.sort(key=_snugness)
        if found := next((pair for pair in able if not pair[0].obstacle(job.wants, pair[1])), None):
            found[0].take(found[1])
            placement.assigned.append((job, found[0].host, found[1].resources))
            if following := next(line, None):
                heapq.heappush(heads, (following, line))
        elif able:
            placement.waits[job.wants.demand] = _keep_room(job, able)
        else:
            placement.waits[job.wants.demand] = _why_nowhere(fits)
            placement.unservable |= {job.wants.demand} if hosts else set()
    return placement


def _snugness(pair: tuple[Room, Fit]) -> tuple[int, int, int]:
    """CPU jobs avoid accelerator hosts, and small jobs go where the fewest devices are left."""
    room, fit = pair
    spare = len(room.free) if fit.request.count else 0
    return spare, len(room.host.registration.inventory.devices), -room.slots


def _keep_room(job: Waiting, able: Sequence[tuple[Room, Fit]]) -> str:
    """Keep the host that is nearest to having room from the jobs behind. Returns why it waits."""
    room, fit = max(able, key=lambda pair: (pair[0].could_free_up(pair[1]), len(pair[0].free)))
    reason = room.obstacle(job.wants, fit) or ""
    if room.could_free_up(fit) and job.wants not in room.fetching:
        had_free = bool(fit.request.candidates & room.free)
        room.take(fit)
        room.slots += 1  # a slot is the same to every job, so its turn for one comes anyway
        if had_free:
            room.kept_for = job.job
    return (
        reason if len(able) == 1 else f"{reason} (on {room.host.name}, best of {len(able)} hosts)"
    )


def _why_nowhere(fits: Sequence[tuple[Host, Fit | str]]) -> str:
    if not fits:
        return "no host has joined yet"
    by_reason = {str(reason): host.name for host, reason in fits}
    reasons = [f"On {name}, {reason}" for reason, name in by_reason.items()]
    return "no host can run it. " + " ".join(reasons[:3])


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
