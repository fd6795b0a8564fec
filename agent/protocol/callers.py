"""Who is calling, and in what role."""

import grp
import os
import pwd
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

from agent.protocol.http import RefusedError

GROUP = "fleet-agent"
_PEER = struct.Struct("iII")


class Role(StrEnum):
    GUEST = "guest"  # may read status
    USER = "user"
    HOST = "host"
    METRICS = "metrics"  # may read status and metrics
    JOIN = "join"  # may be traded for a host's token
    ADMIN = "admin"  # may do what any role may


def token_prefix(role: Role) -> str:
    """For people and secret scanners. The hub goes by its own record."""
    return f"fleet_{role}_"


class Caller(NamedTuple):
    name: str
    role: Role
    is_operator: bool = False  # root or the daemon's own user, on its socket
    repositories: tuple[str, ...] = ()  # whose jobs from a forge count as the caller's

    @property
    def host(self) -> str | None:
        """The one host that this caller may speak for; None for an admin, who may speak for any."""
        return self.name if self.role is Role.HOST else None


def require(caller: Caller, roles: Collection[Role]) -> None:
    if caller.role in roles:
        return
    if caller.role is Role.GUEST and Role.USER in roles:
        why = f"{caller.name} may only read status here. To run jobs, join the group '{GROUP}'."
    else:
        why = f"This needs the role {' or '.join(sorted(roles))}, not {caller.role}."
        why += (
            " Run it on the hub, or as a user who has done `agent login`."
            if caller.role is Role.HOST
            else ""
        )
    raise RefusedError(HTTPStatus.FORBIDDEN, why)


def local_caller(peer: socket.socket) -> Caller:
    """Goes by what the kernel knows of the process at the other end."""
    _, uid, gid = _PEER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    name, groups = f"uid-{uid}", {gid}
    with suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
        groups.update(os.getgrouplist(name, gid))
    if uid in (0, os.geteuid()):
        return Caller(name, Role.ADMIN, is_operator=True)
    with suppress(KeyError):
        if grp.getgrnam(GROUP).gr_gid in groups:
            return Caller(name, Role.USER)
    return Caller(name, Role.GUEST)
