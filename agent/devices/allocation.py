"""Choosing which of the free devices a job gets.

Each pair of devices has an affinity, the sum of all that joins the two. The best set has the most
affinity inside it. Among equals it has the least with the devices that stay free, so small jobs
fill the gaps and large sets stay whole.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Set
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
    return _grown(pool, count, affinity, total)


def _grown(
    pool: list[Device], count: int, affinity: Affinity, total: dict[str, int]
) -> Iterator[tuple[str, ...]]:
    """Sets grown from each GPU in turn, by adding the device closest to those already in.

    When a group is used up, the next one can be the fullest, for the tightest set, or the
    emptiest, for the least harm to the others. Both are tried.
    """
    seeds = {device.pci: device.id for device in reversed(pool)}  # partitions are all alike
    for direction in (1, -1):
        order = sorted((device.id for device in pool), key=lambda id: direction * total[id])
        for seed in reversed(seeds.values()):
            chosen = [seed]
            pull = {other: 0 for other in order if other != seed}
            while len(chosen) < count:
                newest = affinity[chosen[-1]]
                pull = {other: sum_ + newest[other] for other, sum_ in pull.items()}
                chosen.append(max(pull, key=pull.__getitem__))
                del pull[chosen[-1]]
            yield tuple(chosen)
