"""Choosing which of the free devices a job gets.

Each pair of devices has an affinity, the sum of all that joins the two. The best set has the most
affinity inside it. Among equals it has the least with the devices that stay free, so small jobs
fill the gaps and large sets stay whole.
"""

from collections.abc import Callable, Hashable, Iterable, Set
from itertools import combinations
from math import comb

from agent.devices.requests import Request, tpu_slices
from agent.protocol.devices import Device, Inventory, LinkKind

_LINK_AFFINITY: dict[LinkKind, int] = {
    "partition": 100_000,
    "nvlink": 1000,
    "xgmi": 1000,
    "ici": 1000,
    "pcie": 10,
}
_NUMA_AFFINITY = 5

# Up to this many sets are all tried, which covers every host of up to ten devices.
_EXHAUSTIVE_LIMIT = 256

Affinity = dict[str, dict[str, int]]


def allocate(request: Request, inventory: Inventory, free: Set[str]) -> tuple[str, ...] | None:
    """The ids to lease, in the inventory's order, or None if the request has to wait."""
    if request.count == 0:
        return ()
    idle = [device for device in inventory.devices if device.id in free and not device.fault]
    usable = [device for device in idle if device.id in request.candidates]
    pools = _pools(usable, request.count, lambda device: (device.vendor, device.model))
    pools = pools or _pools(usable, request.count, lambda device: device.vendor)
    if not pools:
        return None

    affinity = _affinity(idle, inventory)
    total = {device: sum(row.values()) for device, row in affinity.items()}

    def merit(chosen: tuple[str, ...]) -> tuple[int, int]:
        inside = sum(affinity[a][b] for a, b in combinations(chosen, 2))
        return inside, -sum(total[device] for device in chosen)

    choices = (
        chosen
        for pool in pools
        for chosen in _choices(pool, request.count, inventory, affinity, total)
    )
    best = max(choices, key=merit, default=None)
    return best and tuple(device.id for device in usable if device.id in best)


def _pools(
    devices: list[Device], count: int, key: Callable[[Device], Hashable]
) -> list[list[Device]]:
    """The groups of like devices that are large enough."""
    pools: dict[Hashable, list[Device]] = {}
    for device in devices:
        pools.setdefault(key(device), []).append(device)
    return [pool for pool in pools.values() if len(pool) >= count]


def _affinity(devices: list[Device], inventory: Inventory) -> Affinity:
    affinity = {
        a.id: {b.id: _NUMA_AFFINITY * (a is not b and a.numa == b.numa) for b in devices}
        for a in devices
    }
    for link in inventory.links:
        weight = _LINK_AFFINITY[link.kind] * link.width
        for a, b in combinations([end for end in link.devices if end in affinity], 2):
            affinity[a][b] += weight
            affinity[b][a] += weight
    return affinity


def _choices(
    pool: list[Device], count: int, inventory: Inventory, affinity: Affinity, total: dict[str, int]
) -> Iterable[tuple[str, ...]]:
    ids = [device.id for device in pool]
    if pool[0].vendor == "google":
        slices = tpu_slices(inventory)
        return (chips for chips in slices if len(chips) == count and set(chips) <= set(ids))
    if comb(len(ids), count) <= _EXHAUSTIVE_LIMIT:
        return combinations(ids, count)
    fullest_first = sorted(ids, key=total.__getitem__, reverse=True)
    seeds = {device.pci: device.id for device in reversed(pool)}  # a GPU's partitions are alike
    grown = (_grown(seed, fullest_first, count, affinity) for seed in reversed(seeds.values()))
    return (*grown, _shrunk(ids, count, affinity))


def _grown(seed: str, ids: list[str], count: int, affinity: Affinity) -> tuple[str, ...]:
    """Keeps adding the device closest to those already in. It finds a gap that fits."""
    chosen = [seed]
    pull = {id: 0 for id in ids if id != seed}
    while len(chosen) < count:
        newest = affinity[chosen[-1]]
        pull = {id: so_far + newest[id] for id, so_far in pull.items()}
        chosen.append(max(pull, key=pull.__getitem__))
        del pull[chosen[-1]]
    return tuple(chosen)


def _shrunk(ids: list[str], count: int, affinity: Affinity) -> tuple[str, ...]:
    """Keeps dropping the device that is held least. It finds the densest groups."""
    hold = {a: sum(affinity[a][b] for b in ids) for a in ids}
    while len(hold) > count:
        weakest = min(hold, key=hold.__getitem__)
        hold = {id: held - affinity[weakest][id] for id, held in hold.items() if id != weakest}
    return tuple(hold)
