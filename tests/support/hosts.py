"""Hosts to discover. Each builder writes under `root` and returns it; several can share a root."""

import json
from fnmatch import fnmatch

from agent.devices.simulated import Tree, add_amd_gpus, add_tpus
from tests.support.nvml import IDLE_H100
from tests.support.shared import shared_data

MI250 = {"pci_id": 0x740C, "gfx_version": 90010, "memory_bytes": 64 << 30}
MI300X = {"pci_id": 0x74A1, "gfx_version": 90402, "memory_bytes": 192 << 30}


def describe_host(name):
    return json.loads((shared_data("hosts") / f"{name}.json").read_text())


def build_host(host, root):
    """A host of the outside data, by name or by description. No driver serves its nodes."""
    description = describe_host(host) if isinstance(host, str) else host
    tree = Tree(root)
    for path in description["dirs"]:
        tree.place(path).mkdir(exist_ok=True)
    for path, content in description["files"].items():
        tree.place(path).write_text(content)
    for path in description["devices"]:
        rules = (rule for glob, rule in description["access"].items() if fnmatch(path, glob))
        access = next(rules, {"mode": "0666", "gid": 0})
        tree.node(path, int(access["mode"], 8), access["gid"])
    for path, target in description["links"].items():
        tree.place(path).symlink_to(target)
    return root


def amd_host(root, count=2, **traits):
    """W7900s named amd-13, amd-23 and so on. See `add_amd_gpus` for the traits."""
    add_amd_gpus(Tree(root), count, **traits)
    return root


def tpu_host(root, arch="v5e", count=8, vfio=True):
    """Chips named tpu-00.04, tpu-00.05 and so on."""
    add_tpus(Tree(root), arch, count, vfio=vfio)
    return root


def nvidia_host(root, nvml, count=2, **traits):
    """H100s named nvidia-a1, nvidia-a2 and so on. Their minors run against their NVML order."""
    tree = Tree(root)
    for node in ("nvidiactl", "nvidia-uvm"):
        tree.node(f"dev/{node}")
    for index in range(count):
        bus, minor = 0xA1 + index, count - 1 - index
        tree.pci(f"0000:{bus:02x}:00.0", (0x10DE, 0x2330), 0x030200, "nvidia", index // 4)
        tree.node(f"dev/nvidia{minor}")
        nvml.gpus.append(
            {
                "bus_id": f"00000000:{bus:02X}:00.0",
                "uuid": f"GPU-00000000-0000-4000-8000-{index:012x}",
                "minor": minor,
                "name": "NVIDIA H100 80GB HBM3",
                "memory_mib": 81559,
                "capability": "9.0",
                "mig": 0,
                **IDLE_H100,
                **traits,
            }
        )
    nvml.save()
    return root


def pci_folder(root, address):
    return (root / "sys/bus/pci/devices" / address).resolve()


def rebind(root, address, driver):
    """Binds a PCI function to another driver, or to none."""
    link = pci_folder(root, address) / "driver"
    link.unlink()
    if driver:
        link.symlink_to(f"../../../bus/pci/drivers/{driver}")
