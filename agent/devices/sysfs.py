"""Reading a host's sys/ and proc/. A file that is missing, refused or garbled has no value."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def line(path: Path) -> str:
    """A name or a version that is fit to show."""
    value = text(path)
    return value if value.isprintable() and "\ufffd" not in value else ""


def whole_number(value: str, base: int = 10) -> int | None:
    """Negative numbers are the kernel's way to say that it does not know."""
    try:
        number = int(value, base)
    except ValueError:
        return None
    return number if number >= 0 else None


def number(path: Path, base: int = 10) -> int | None:
    return whole_number(text(path), base)


def fields(content: str, separator: str) -> dict[str, str]:
    """The `key SEPARATOR value` lines of a file."""
    parts = (row.partition(separator) for row in content.splitlines())
    return {key.strip(): value.strip() for key, _, value in parts}


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: Path, prefix: str = "") -> dict[int, Path]:
    """The entries named PREFIX0, PREFIX1 and so on, in numeric order."""
    matches = (re.fullmatch(f"{prefix}([0-9]+)", name) for name in names(folder))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def link_name(path: Path) -> str | None:
    try:
        return path.readlink().name
    except OSError:
        return None


@dataclass(frozen=True, kw_only=True)
class PciFunction:
    address: str
    path: Path
    vendor: int | None

    @property
    def device(self) -> int | None:
        return number(self.path / "device", 16)

    @property
    def base_class(self) -> int | None:
        code = number(self.path / "class", 16)
        return code and code >> 16

    @property
    def driver(self) -> str | None:
        return link_name(self.path / "driver")

    @property
    def numa(self) -> int | None:
        return number(self.path / "numa_node")

    @property
    def root_port(self) -> str:
        """The topmost bridge above it. Functions that share one are behind one switch."""
        parts = Path(os.path.realpath(self.path)).parts
        return next(filter(_PCI_ADDRESS.fullmatch, parts), self.address)


def pci_function(root: Path, address: str) -> PciFunction:
    path = root / "sys/bus/pci/devices" / address
    return PciFunction(address=address, path=path, vendor=number(path / "vendor", 16))


def pci_functions(root: Path) -> list[PciFunction]:
    addresses = filter(_PCI_ADDRESS.fullmatch, names(root / "sys/bus/pci/devices"))
    return [pci_function(root, address) for address in addresses]
