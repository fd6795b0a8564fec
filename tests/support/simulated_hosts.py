"""Hosts with no hardware behind them. They lease as a daemon does, and speak the hub's real API."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agent.devices.allocation import allocate
from agent.devices.requests import Request, request_for
from agent.protocol import frames
from agent.protocol.devices import Device, Inventory, Link
from agent.protocol.messages import (
    Assignment,
    DeviceStatus,
    Finish,
    HostStatus,
    Orders,
    Phase,
    Poll,
    Progress,
    Registration,
    Result,
)
from agent.protocol.states import DeviceState, JobState
from agent.uplink import Uplink

MODELS: dict[str, dict[str, Any]] = {
    "h100": {"vendor": "nvidia", "model": "NVIDIA H100 80GB HBM3", "arch": "sm90"},
    "a100": {"vendor": "nvidia", "model": "NVIDIA A100-SXM4-80GB", "arch": "sm80"},
    "w7900": {"vendor": "amd", "model": "AMD Radeon PRO W7900", "arch": "gfx1100"},
    "v5e": {"vendor": "google", "model": "TPU v5e", "arch": "v5e"},
}


def inventory(cpus: int = 64, gib: int = 256, **models: int) -> Inventory:
    """`h100=2` gives h100-0 and h100-1. TPUs can be leased in aligned twos, fours and eights."""
    kinds = [(model, number) for model, count in models.items() for number in range(count)]
    devices = tuple(
        Device(
            id=f"{model}-{number}",
            memory_bytes=80 << 30,
            pci=f"0000:{bus:02x}:00.0",
            numa=bus // 4,
            nodes=(f"/dev/{model}-{number}",),
            **MODELS[model],
        )
        for bus, (model, number) in enumerate(kinds)
    )
    chips = tuple(device.id for device in devices if device.vendor == "google")
    slices = (chips[i : i + n] for n in (2, 4, 8) for i in range(0, len(chips) - n + 1, n))
    return Inventory(
        platform="Linux",
        architecture="x64",
        cpus=cpus,
        memory_bytes=gib << 30,
        devices=devices,
        links=tuple(Link(kind="ici", devices=each) for each in slices),
        tpu_subslices=True,
    )


class Machine:
    """A host's own books."""

    def __init__(
        self, name: str, max_jobs: int = 8, labels: Sequence[str] = (), **hardware: int
    ) -> None:
        self.name = name
        self.max_jobs = max_jobs
        self.labels = list(labels)
        self.inventory = inventory(**hardware)
        self.leases: dict[str, tuple[str, ...]] = {}  # by ticket
        self.phases: dict[str, Phase] = {}  # by ticket
        self.quarantined: set[str] = set()
        self._sequence = itertools.count()

    def lease(self, ticket: str, requests: Sequence[str]) -> None:
        """Fails if the hub has promised what is not there."""
        request = request_for(requests, self.inventory)
        assert isinstance(request, Request), f"{self.name} cannot serve {requests}"
        free = {d.id for d in self.inventory.devices}.difference(*self.leases.values())
        devices = allocate(request, self.inventory, free - self.quarantined)
        assert devices is not None, f"{self.name} has no {requests} left for {ticket}"
        assert len(self.leases) < self.max_jobs, f"{self.name} has no slot left for {ticket}"
        self.leases[ticket], self.phases[ticket] = devices, Phase.WORKING

    def release(self, ticket: str) -> None:
        del self.leases[ticket], self.phases[ticket]

    def status(self) -> HostStatus:
        devices = {d.id: DeviceStatus(state=DeviceState.FREE) for d in self.inventory.devices}
        for ticket, ids in self.leases.items():
            leased = DeviceStatus(state=DeviceState.LEASED, job=ticket.partition("-")[0])
            devices |= dict.fromkeys(ids, leased)
        devices |= dict.fromkeys(self.quarantined, DeviceStatus(state=DeviceState.QUARANTINED))
        attempts = {ticket: Progress(phase=phase) for ticket, phase in self.phases.items()}
        return HostStatus(sequence=next(self._sequence), devices=devices, attempts=attempts)

    def registration(self) -> Registration:
        return Registration(
            name=self.name,
            version="0",
            labels=self.labels,
            inventory=self.inventory,
            max_jobs=self.max_jobs,
            default_image="ubuntu:24.04",
            guarded=True,
            status=self.status(),
        )


class SimulatedHost:
    """For each job it makes a daemon's calls: status, begin, log, finish and status again."""

    def __init__(
        self,
        machine: Machine,
        hub: Uplink,
        work: Callable[[Assignment], Awaitable[None]],
        ended: Callable[[Assignment], None],
    ) -> None:
        self._machine = machine
        self._hub = hub
        self._work = work
        self._ended = ended
        self._path = f"/hosts/{machine.name}"
        self._tickets: set[str] = set()

    async def register(self) -> None:
        await self._hub.call("PUT", self._path, self._machine.registration())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                poll = Poll(attempts=dict.fromkeys(self._tickets, 0))
                orders = Orders(**await self._hub.call("POST", f"{self._path}/orders", poll))
                for assignment in orders.start:
                    self._machine.lease(assignment.ticket, assignment.resources.devices)
                    self._tickets.add(assignment.ticket)
                    tasks.create_task(self._attempt(assignment))

    async def _attempt(self, assignment: Assignment) -> None:
        hub, machine, path = self._hub, self._machine, f"/attempts/{assignment.ticket}"
        await asyncio.gather(
            self._work(assignment), self._report(), hub.call("POST", f"{path}/begin")
        )
        line = frames.encode(frames.Kind.OUTPUT, f"{assignment.job} ran\n".encode())
        await hub.call("POST", f"{path}/log", params={"offset": 0}, data=line)
        del machine.leases[assignment.ticket]
        finish = Finish(result=Result(state=JobState.SUCCEEDED), status=machine.status())
        await hub.call("POST", f"{path}/finish", finish)
        del machine.phases[assignment.ticket]
        self._tickets.remove(assignment.ticket)
        await self._report()
        self._ended(assignment)

    async def _report(self) -> None:
        await self._hub.call("PUT", f"{self._path}/status", self._machine.status())
