"""The two ways to write a mount, `--volume` and `--mount`. Bad input raises ValueError."""

import csv
import posixpath
import re
from dataclasses import dataclass
from typing import Literal

from agent.containers.flags import boolean, size_bytes

# These tune caching or labelling, and change nothing of what a job can reach.
_HINTS = {"rw", "z", "Z", "cached", "delegated", "consistent", "nocopy", "private", "rprivate"}
_KEY_ALIASES = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
_KEYS = {
    *("type", "source", "target", "readonly"),
    *("tmpfs-size", "tmpfs-mode", "consistency", "volume-nocopy"),
}


@dataclass(frozen=True, kw_only=True)
class Mount:
    kind: Literal["bind", "volume", "tmpfs"]
    source: str = ""  # a host path, or a volume's name; empty for an anonymous volume
    target: str
    read_only: bool = False
    tmpfs_options: str = ""


def parse_volume(text: str) -> Mount:
    """`[SOURCE:]TARGET[:MODES]`"""
    parts = text.split(":")
    if len(parts) == 1 or (len(parts) == 2 and parts[1] in ("ro", "rw")):
        parts.insert(0, "")
    if len(parts) > 3:
        raise ValueError("expected SOURCE:TARGET, or SOURCE:TARGET:ro")
    source, target = parts[:2]
    modes = set(parts[2].split(",")) if parts[2:] else set()
    if unknown := modes - _HINTS - {"ro"}:
        raise ValueError(f"the mode '{min(unknown)}' is not allowed. Use ro or rw")
    kind: Literal["bind", "volume"] = "bind" if source.startswith("/") else "volume"
    return _checked(kind, source, target, read_only="ro" in modes)


def parse_mount(text: str) -> Mount:
    """`type=KIND,source=SOURCE,target=TARGET,...`"""
    try:
        pairs = [field.partition("=") for field in next(csv.reader([text]))]
    except csv.Error:
        raise ValueError("expected key=value fields on one line") from None
    fields = {
        _KEY_ALIASES.get(key.lower(), key.lower()): value if equals else "true"
        for key, equals, value in pairs
    }
    # A volume's driver options, above all, can mount any path of the host.
    if unknown := fields.keys() - _KEYS:
        raise ValueError(f"the field '{min(unknown)}' is not allowed. Remove it")

    source, target = fields.get("source", ""), fields.get("target", "")
    read_only = boolean(fields.get("readonly", "false"))
    match fields.get("type", "volume").lower():
        case "bind":
            return _checked("bind", source, target, read_only=read_only)
        case "volume":
            return _checked("volume", source, target, read_only=read_only)
        case "tmpfs":
            options = ["ro"] if read_only else []
            if "tmpfs-size" in fields:
                options.append(f"size={size_bytes(fields['tmpfs-size'])}")
            if "tmpfs-mode" in fields:
                options.append(f"mode={fields['tmpfs-mode']}")
            return parse_tmpfs(f"{target}:{','.join(options)}")
    raise ValueError("the type must be bind, volume or tmpfs")


def parse_tmpfs(text: str) -> Mount:
    """`TARGET[:OPTIONS]`"""
    target, _, options = text.partition(":")
    allowed = r"r[ow]|(no)?(exec|suid|dev|atime)|(size|mode|uid|gid|nr_inodes)=[0-9]+[kmgKMG%]?"
    for option in filter(None, options.split(",")):
        if not re.fullmatch(allowed, option):
            raise ValueError(f"the option '{option}' is not allowed. Use size, mode, exec or ro")
    return Mount(kind="tmpfs", target=_target(target), tmpfs_options=options)


def _checked(kind: Literal["bind", "volume"], source: str, target: str, read_only: bool) -> Mount:
    if kind == "bind" and source.startswith("/"):
        source = _normal(source)
    elif kind == "bind" or not re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_.-]{0,127})?", source):
        raise ValueError("the source must be an absolute path on the host, or a volume's name")
    return Mount(kind=kind, source=source, target=_target(target), read_only=read_only)


def _target(path: str) -> str:
    if not path.startswith("/") or _normal(path) == "/" or ":" in path:
        raise ValueError("the target must be an absolute path in the container, other than /")
    return _normal(path)


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
