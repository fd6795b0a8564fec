"""Takes a host's inventory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from agent.devices import sysfs
from agent.devices.machine import describe_machine
from agent.devices.vendors import BACKENDS
from agent.protocol.devices import Device, DeviceOptions, Inventory, Link
from agent.protocol.errors import UsageError, did_you_mean


def discover(root: Path, options: DeviceOptions, seconds: float = 30) -> Inventory:
    """The hardware under `root`, with the devices in PCI order. Blocks, and opens no device.

    A call into a vendor's library that takes more than `seconds` costs the devices behind it.
    """
    if not os.path.isdir(root):
        raise UsageError(f'host.root is {root}, which is not a folder. On a real host it is "/".')
    pci = sysfs.pci_functions(root)
    found = {
        vendor: backend.discover(root, pci, options, seconds)
        for vendor, backend in BACKENDS.items()
    }
    parts = found.values()

    present = sorted((d for part in parts for d in part.devices), key=lambda device: device.pci)
    kept, notes = _without_ignored(present, options)
    links = [*(link for part in parts for link in part.links), *_switch_links(root, kept)]
    machine = describe_machine(root)
    return replace(
        machine,
        devices=tuple(replace(d, fault=d.fault or node_fault(root, d)) for d in kept),
        drivers=machine.drivers | {k: v for part in parts for k, v in part.drivers.items()},
        links=tuple(_among(kept, links)),
        tpu_slice=found["google"].tpu_slice,
        tpu_subslices=options.tpu_subslices,
        nvidia_runtime=found["nvidia"].nvidia_runtime,
        notes=(*(note for part in parts for note in part.notes), *notes),
    )


def names_of(device: Device) -> set[str]:
    """What an operator may call it, in lower case."""
    names = (device.id, device.pci, device.pci.removeprefix("0000:"), device.uuid)
    return {name.lower() for name in names if name}


def _without_ignored(
    devices: list[Device], options: DeviceOptions
) -> tuple[list[Device], list[str]]:
    ignore = {name.lower() for name in options.ignore}
    kept = [device for device in devices if not ignore & names_of(device)]
    ignored = [device for device in devices if ignore & names_of(device)]
    splits_tpus = all(any(d.vendor == "google" for d in side) for side in (kept, ignored))
    if splits_tpus and not options.tpu_subslices:
        raise UsageError(
            "devices.ignore leaves only some of the TPU chips, and jobs get whole hosts. "
            "Set devices.tpu_subslices = true, or ignore all of the chips or none."
        )
    known = sorted(name for device in devices for name in names_of(device))
    notes = [f"{device.id} is left out: it is in devices.ignore." for device in ignored]
    notes += [
        f"devices.ignore lists {name!r}, which matches no device.{did_you_mean(name, known)}"
        for name in options.ignore
        if name.lower() not in known
    ]
    return kept, notes


def node_fault(root: Path, device: Device) -> str | None:
    for node in (*device.nodes, *device.shared_nodes):
        if not os.path.exists(f"{root}{node}"):
            return f"{node} is missing. Reload the device's driver, or reboot the host."
    return None


def _switch_links(root: Path, devices: Sequence[Device]) -> Iterator[Link]:
    behind: dict[str, list[Device]] = {}
    for device in devices:
        behind.setdefault(sysfs.pci_function(root, device.pci).root_port, []).append(device)
    for group in behind.values():
        if len({device.pci for device in group}) > 1:
            yield Link(kind="pcie", devices=tuple(device.id for device in group))


def _among(devices: Sequence[Device], links: Iterable[Link]) -> Iterator[Link]:
    """What is left of the links without the other devices. A TPU mesh is whole or nothing."""
    ids = {device.id for device in devices}
    for link in links:
        ends = tuple(end for end in link.devices if end in ids)
        if len(ends) > 1 and (link.kind != "ici" or ends == link.devices):
            yield replace(link, devices=ends)
