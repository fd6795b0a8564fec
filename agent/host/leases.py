"""Which job holds which device."""

from collections.abc import Sequence
from pathlib import Path

from agent.devices import locks
from agent.devices.allocation import allocate
from agent.devices.passthrough import passthrough
from agent.devices.requests import Request, request_for
from agent.protocol.devices import Inventory
from agent.protocol.errors import JobError
from agent.protocol.messages import DeviceStatus, Lease
from agent.protocol.states import Cause, DeviceState


class Leases:
    def __init__(self, root: Path, inventory: Inventory) -> None:
        self.inventory = inventory
        self._root = root
        self._held: dict[str, tuple[tuple[str, ...], locks.Lock]] = {}  # by job

    def take(self, job: str, requests: Sequence[str]) -> Lease | None:
        """The job's lease, made now if it has none; None while the devices are not free."""
        if job not in self._held:
            request = request_for(requests, self.inventory)
            if not isinstance(request, Request):
                raise JobError(f"'{request.label}' {request.reason}", Cause.NO_HOST)
            free = {id for id, s in self.status().items() if s.state is DeviceState.FREE}
            ids = allocate(request, self.inventory, free)
            if ids is None or (lock := locks.acquire(self._root, ids)) is None:
                return None
            self._held[job] = ids, lock
        ids = self._held[job][0]
        return Lease(devices=list(ids), passthrough=passthrough(ids, self.inventory, self._root))

    def resume(self, job: str, ids: Sequence[str]) -> None:
        """Take over a lease from before a restart."""
        self._held[job] = tuple(ids), locks.join(self._root, ids)

    def release(self, job: str) -> None:
        if held := self._held.pop(job, None):
            held[1].release()

    def status(self) -> dict[str, DeviceStatus]:
        holders = {id: job for job, (ids, _) in self._held.items() for id in ids}
        unheld = [device.id for device in self.inventory.devices if device.id not in holders]
        elsewhere = locks.held_elsewhere(self._root, unheld)

        def status_of(id: str, fault: str | None) -> DeviceStatus:
            if id in holders:
                return DeviceStatus(state=DeviceState.LEASED, job=holders[id])
            if fault:
                return DeviceStatus(state=DeviceState.QUARANTINED, reason=fault)
            if id in elsewhere:
                return DeviceStatus(state=DeviceState.LEASED, reason="another agent holds it")
            return DeviceStatus(state=DeviceState.FREE)

        return {device.id: status_of(device.id, device.fault) for device in self.inventory.devices}
