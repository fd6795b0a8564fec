"""What `runs-on` labels ask of a host's devices: `KIND[-MODEL][-xN]`, or a bare model."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from agent.protocol.devices import UNKNOWN_ARCH, Device, Inventory, Vendor

KINDS: dict[Vendor, tuple[str, ...]] = {
    "google": ("tpu",),
    "amd": ("amd", "gpu"),
    "nvidia": ("nvidia", "gpu"),
}

_COUNTED = re.compile(r"(.+)-x([1-9][0-9]{0,8})", re.IGNORECASE)
_SEPARATORS = re.compile(r"[-_]")


@dataclass(frozen=True)
class Request:
    """Any `count` of the candidates, as long as they are of one vendor."""

    count: int
    candidates: frozenset[str]


@dataclass(frozen=True)
class Unmet:
    """A label that this host can never serve. The reason reads on from the label."""

    label: str
    reason: str


def request_for(labels: Sequence[str], inventory: Inventory) -> Request | Unmet:
    """The one lease that meets all the labels. Broken devices count: a job can wait for them."""
    if not labels:
        return Request(0, frozenset())

    devices = list(inventory.devices)
    count, largest = 0, labels[0]
    for position, label in enumerate(labels):
        counted = _COUNTED.fullmatch(label)
        name, wanted = (counted[1], int(counted[2])) if counted else (label, 1)
        devices = _named(name, devices)
        if not devices:
            if _named(name, inventory.devices):
                earlier = ", ".join(f"'{other}'" for other in labels[:position])
                return Unmet(label, f"matches no device that also matches {earlier}")
            return Unmet(label, "matches no label or device of the host")
        if wanted > count:
            count, largest = wanted, label

    per_vendor = Counter(device.vendor for device in devices)
    most = max(per_vendor.values())
    if count > most:
        mixed = " of one vendor" if len(per_vendor) > 1 else ""
        return Unmet(largest, f"needs {count} devices and the host has {most}{mixed}")

    if "google" in per_vendor:
        sizes = {len(chips) for chips in tpu_slices(inventory)}
        if count > max(sizes):
            reason = f"needs {count} chips and the host's largest slice has {max(sizes)}"
            return Unmet(largest, reason)
        count = min(size for size in sizes if size >= count)
    enough = {vendor for vendor, number in per_vendor.items() if number >= count}
    return Request(count, frozenset(device.id for device in devices if device.vendor in enough))


def tpu_slices(inventory: Inventory) -> list[tuple[str, ...]]:
    """The sets of TPU chips that one job may hold."""
    chips = tuple(device.id for device in inventory.devices if device.vendor == "google")
    if not inventory.tpu_subslices:
        return [chips]
    meshes = [link.devices for link in inventory.links if link.kind == "ici"]
    return [(chip,) for chip in chips] + meshes


def smallest_lease(device: str, inventory: Inventory) -> tuple[str, ...]:
    """The device, with the TPU chips that it cannot be used without."""
    return min((s for s in tpu_slices(inventory) if device in s), key=len, default=(device,))


def device_labels(inventory: Inventory) -> list[str]:
    """The usual spellings of what the host serves, each also with the most that it can give."""
    most: dict[str, int] = {}
    for vendor, kinds in KINDS.items():
        served: Counter[str] = Counter()
        for device in inventory.devices:
            if device.vendor == vendor:
                names = [_short_model(device.model), device.arch]
                names = [name for name in dict.fromkeys(names) if name not in ("", UNKNOWN_ARCH)]
                served.update([*kinds, *(f"{kinds[0]}-{name}" for name in names), *names])
        for label, number in served.items():
            most[label] = max(number, most.get(label, 0))
    counted = [f"{label}-x{number}" for label, number in most.items() if number > 1]
    return [label for label in [*most, *counted] if _is_served(label, inventory)]


def _is_served(label: str, inventory: Inventory) -> bool:
    return isinstance(request_for([label], inventory), Request)


def _named(name: str, devices: Sequence[Device]) -> list[Device]:
    key = _SEPARATORS.sub("", name).lower()
    return [d for d in devices if key in _keys(d.vendor, d.model, d.arch, d.aliases)]


@lru_cache(maxsize=256)
def _keys(vendor: Vendor, model: str, arch: str, aliases: tuple[str, ...]) -> frozenset[str]:
    """Every label that a device answers to, in lower case and without separators."""
    kinds = KINDS[vendor]
    names = {*_model_names(model), arch, *aliases} - {UNKNOWN_ARCH}
    prefixes = {*kinds, "".join(kinds)}  # "nvidia-gpu" is a common spelling
    return frozenset(
        prefixes | names | {prefix + name for prefix in prefixes for name in names},
    )


def _split_model(model: str) -> tuple[list[str], str, list[str]]:
    """The words before the part number, that number ("h100"), and the words after it."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(.*\)", "", model.lower()))
    for position, word in enumerate(words):
        if not word.isalpha():
            return words[:position], word, words[position + 1 :]
    return words, "", []


def _short_model(model: str) -> str:
    before, number, _ = _split_model(model)
    return "".join([*before[-1:], number]) if number.isdigit() else number


def _model_names(model: str) -> Iterator[str]:
    """`a6000` and `rtx-a6000`; `a100`, `a100-sxm4`, `a100-80gb` and `a100-sxm4-80gb`."""
    before, number, after = _split_model(model)
    if number:
        endings = {"".join(after[:end]) for end in range(len(after) + 1)} | set(after)
        for start in range(len(before) + 1):
            for ending in endings:
                yield "".join(before[start:]) + number + ending
