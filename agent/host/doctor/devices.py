"""Opens each free device from inside a container that has its lease, as a job would."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack

from agent.config import Settings
from agent.containers.engine import Engine, EngineError
from agent.devices import locks, simulated
from agent.devices.passthrough import passthrough
from agent.devices.requests import smallest_lease
from agent.devices.verdict import Action
from agent.host.doctor.bench import Bench, set_up
from agent.host.doctor.findings import Finding, Level, error, explained, ok, warning
from agent.host.health.roster import Roster
from agent.protocol.errors import AgentError, UnreachableError

# One line for each node. `<>` would create a node that is missing.
_OPEN = """for node; do
    if [ -c "$node" ]; then said=$( (exec 3<>"$node") 2>&1); else said=missing; fi
    echo "$node ${said##*: }"
done"""
_MAKE_AND_OPEN = f'mknod /dev/stolen c "$1" "$2" || exit 0; set -- /dev/stolen; {_OPEN}'

_NO_DRIVER, _DENIED, _CLOSED, _BUSY = map(
    os.strerror, (errno.ENXIO, errno.EPERM, errno.EACCES, errno.EBUSY)
)
_REMEDIES = {
    _DENIED: "The engine did not grant it. Use an engine that runs as root, and look in its log.",
    _CLOSED: "Give the node a group that may read and write it, and check SELinux or AppArmor.",
    _NO_DRIVER: "It was granted, but no driver is behind it. Reload the driver, or reboot.",
}


async def check(settings: Settings) -> AsyncIterator[Finding]:
    roster = Roster(settings, settings.health, lambda: None)
    await roster.load()
    if not (devices := roster.inventory.devices):
        return
    if simulated.is_simulated(settings.host.root):
        yield warning(
            f"This is a simulated host: {settings.host.root} only describes devices. "
            "Jobs can lease them, but nothing computes behind their nodes.",
            "For this machine's own devices, remove host.root from the settings.",
        )
    try:
        bench = await set_up(Engine.connect(), settings)
    except UnreachableError:
        bench = warning("No device was opened, for lack of an engine.", "See the engine's finding.")
    if isinstance(bench, Finding):
        yield bench
    trials = _Trials(settings, roster, None if isinstance(bench, Finding) else bench)
    leases = dict.fromkeys(smallest_lease(device.id, roster.inventory) for device in devices)
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(trials.try_lease(ids)) for ids in leases]
    for task in running:
        for finding in task.result():
            yield finding


def judge_opening(name: str, lines: Sequence[str], is_simulated: bool) -> Finding:
    """Each line is a node, and why it did not open if it did not."""
    failures = [(node, why) for node, _, why in (line.partition(" ") for line in lines) if why]
    for node, why in failures:
        if why == _BUSY:
            return warning(f"{name}: {node} is in use.", f"Find out by whom with `fuser {node}`.")
        if not (why == _NO_DRIVER and is_simulated):
            remedy = _REMEDIES.get(why, "Look in `dmesg`, and reload the driver.")
            return error(f"{name}: a container cannot open {node}: {why}.", remedy)
    if failures:
        return ok(f"{name}: granted to a container. With no driver behind it, it gives ENXIO.")
    return ok(f"{name}: opened in a container.")


class _Trials:
    def __init__(self, settings: Settings, roster: Roster, bench: Bench | None) -> None:
        self._root = settings.host.root
        self._roster = roster
        self._bench = bench
        self._tried_without_lease = False

    async def try_lease(self, ids: Sequence[str]) -> list[Finding]:
        name = ", ".join(ids)
        try:
            if not (lock := locks.acquire(self._root, ids)):
                return [ok(f"{name}: leased, and so left alone.")]
            with ExitStack() as stack:
                stack.callback(lock.release)
                ailments = list(filter(None, await asyncio.gather(*map(self._ailment, ids))))
                if ailments or not self._bench:
                    return ailments
                return await self._open(self._bench, ids, name)
        except AgentError as failure:
            remedy = "Look in `dmesg` and in the engine's log."
            return [explained(Level.ERROR, f"{name} cannot be given to a job: {failure}", remedy)]

    async def _ailment(self, id: str) -> Finding | None:
        """As a daemon would judge it now, with what the last one remembered."""
        slot = self._roster.slots[id]
        self._roster.judge(slot, await self._roster.observer.read(slot.device, idle=True))
        if fault := slot.device.fault:
            return explained(Level.ERROR, f"{id}: {fault}", "Look in `dmesg`.")
        if slot.verdict.action is Action.QUARANTINE:
            return warning(
                f"{id} is quarantined, and was not opened. {slot.verdict.reason}",
                f"Deal with the cause, then run `agent release {id}`.",
            )
        if slot.verdict.action is Action.HOLD:
            return warning(
                f"{id} is not free, and was not opened. {slot.verdict.reason}",
                "Stop what uses it, or list that in health.allowed_holders. If nothing does, "
                "look in `dmesg`.",
            )
        return None

    async def _open(self, bench: Bench, ids: Sequence[str], name: str) -> list[Finding]:
        lease = passthrough(ids, self._roster.inventory, self._root)
        ending = await bench.run(_OPEN, *lease.nodes, lease=lease)
        if ending.status or len(ending.lines) != len(lease.nodes):
            raise EngineError(ending.last_line)
        findings = [judge_opening(name, ending.lines, simulated.is_simulated(self._root))]
        if not self._tried_without_lease:
            self._tried_without_lease = True
            node = self._roster.slots[ids[0]].device.nodes[0]
            findings.append(await _try_without_lease(bench, lease.nodes[node]))
        return findings


async def _try_without_lease(bench: Bench, node: str) -> Finding:
    """On a device whose lock we hold, so that no job is disturbed if the container gets in."""
    number = os.stat(node).st_rdev
    if number == os.stat(os.devnull).st_rdev:
        return warning(
            "Leases are not enforced on these nodes, which are links to /dev/null.",
            "Make the simulated host as root.",
        )
    ending = await bench.run(_MAKE_AND_OPEN, str(os.major(number)), str(os.minor(number)), user="0")
    if ending.last_line.endswith((_DENIED, _CLOSED)):
        return ok("A container with no lease is denied: it gets EPERM.")
    if not ending.last_line.startswith("/dev/stolen"):
        return warning(
            f"Whether leases are enforced was not tried: {ending.last_line}",
            "Set containers.default_image to an image that has `mknod`.",
        )
    return error(
        f"A container with no lease reached {node}, so jobs can use each other's devices.",
        "Give the engine control of devices in cgroups; `docker info` warns if it has none.",
    )
