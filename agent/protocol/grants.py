"""What a job may do beyond its container. A profile and the host must both allow it."""

from dataclasses import dataclass
from pathlib import PurePosixPath

_READ_ONLY = ":ro"


@dataclass(frozen=True, kw_only=True)
class Grants:
    privileged: bool = False  # which includes every capability, and `unconfined`
    unconfined: bool = False  # no seccomp, AppArmor or SELinux profile
    host_network: bool = False
    host_pid: bool = False
    link_local: bool = False  # where a cloud's metadata service lives
    capabilities: tuple[str, ...] = ()  # or "ALL"
    mounts: tuple[str, ...] = ()  # host paths, each with an optional ":ro"
    devices: tuple[str, ...] = ()  # nodes that no lease covers, such as /dev/fuse

    def __post_init__(self) -> None:
        for path in (*(mount.removesuffix(_READ_ONLY) for mount in self.mounts), *self.devices):
            if not path.startswith("/") or ":" in path or ".." in path.split("/"):
                raise ValueError(
                    f"'{path}' cannot be granted: give an absolute path on the host, such as "
                    "'/data', or '/data:ro' for a read-only mount"
                )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __and__(self, other: "Grants") -> "Grants":
        """What both allow. Where one's path lies within the other's, that is the inner path."""
        capabilities = map(capability_name, (*self.capabilities, *other.capabilities))
        return Grants(
            privileged=self.privileged and other.privileged,
            unconfined=self.allows_unconfined() and other.allows_unconfined(),
            host_network=self.host_network and other.host_network,
            host_pid=self.host_pid and other.host_pid,
            link_local=self.link_local and other.link_local,
            capabilities=tuple(
                name
                for name in sorted(set(capabilities))
                if self.allows_capability(name) and other.allows_capability(name)
            ),
            mounts=_common_paths(self.mounts, other.mounts),
            devices=_common_paths(self.devices, other.devices),
        )

    def allows_unconfined(self) -> bool:
        return self.privileged or self.unconfined

    def allows_capability(self, name: str) -> bool:
        granted = set(map(capability_name, self.capabilities))
        return self.privileged or not granted.isdisjoint({"ALL", capability_name(name)})

    def allows_mount(self, path: str, *, writable: bool) -> bool:
        """Only the very path counts. The engine follows links on the host, and a job may have
        left one anywhere below a granted folder."""
        return any(
            granted == PurePosixPath(path) and not (writable and read_only)
            for granted, read_only in map(_split, self.mounts)
        )

    def allows_device(self, path: str) -> bool:
        return PurePosixPath(path) in map(PurePosixPath, self.devices)


def capability_name(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def _split(grant: str) -> tuple[PurePosixPath, bool]:
    return PurePosixPath(grant.removesuffix(_READ_ONLY)), grant.endswith(_READ_ONLY)


def _common_paths(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    common = set()
    for one, one_read_only in map(_split, ours):
        for other, other_read_only in map(_split, theirs):
            if one.is_relative_to(other) or other.is_relative_to(one):
                inner = one if one.is_relative_to(other) else other
                common.add(f"{inner}{_READ_ONLY if one_read_only or other_read_only else ''}")
    return tuple(sorted(common))
