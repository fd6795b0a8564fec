"""Publishes a service's ports on the job's own `localhost`, and on nothing of the host's.

A socket stays in the network namespace where it was made, whoever holds it. So a short-lived
container in the job's namespace makes the listeners and hands them over, and we relay from there.
It runs the agent's own Python, which needs neither root on the host nor a program in the image.
"""

import asyncio
import os
import re
import socket
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.containers.launcher import PIPES

MAX_PORTS = 200  # one message can carry 253 descriptors
SOCKET = "listeners"
_FIRST_PICKED = 61000  # above the ports that Linux gives to outgoing connections
_RANGE = r"([0-9]{1,5})(?:-([0-9]{1,5}))?"
_PORTS = re.compile(rf"(?:(?:(?:[0-9.]+|\[[0-9a-f:]+\]):)?(?:{_RANGE})?:)?{_RANGE}(?:/(tcp|udp))?")
_LISTEN = f"""
import socket, sys
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
ports = map(int, sys.argv[1:])
made = [socket.create_server(("", port), family=family, dualstack_ipv6=both) for port in ports]
channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
channel.connect("{PIPES}/{SOCKET}")
socket.send_fds(channel, [b"."], [listener.fileno() for listener in made])
"""


class Port(NamedTuple):
    outer: int  # 0 for any
    inner: int
    protocol: str


def parse_ports(text: str) -> list[Port]:
    """`[[ADDRESS:]OUTER:]INNER[/PROTOCOL]`, where a port may be a range. Raises ValueError."""
    if not (match := _PORTS.fullmatch(text.strip().lower())):
        raise ValueError("write it as PORT or as PUBLISHED:PORT")
    outer, inner = (
        range(int(match[n] or 0), int(match[n + 1] or match[n] or 0) + 1) for n in (1, 3)
    )
    if not (outer and inner and inner[0] > 0 and max(outer[-1], inner[-1]) < 1 << 16):
        raise ValueError("ports go from 1 to 65535, and ranges upwards")
    if outer[0] and len(inner) not in (1, len(outer)):
        raise ValueError("its two ranges differ in length")
    protocol = match[5] or "tcp"
    return [Port(outer[0] and outer[0] + n, port, protocol) for n, port in enumerate(inner)]


def assign_ports(wanted: Sequence[Port]) -> list[Port]:
    """Picks the outer ports that were left open. Raises ValueError."""
    if len(wanted) > MAX_PORTS:
        raise ValueError(f"they publish more than {MAX_PORTS} ports")
    fixed = [(port.outer, port.protocol) for port in wanted if port.outer]
    if twice := [number for number, protocol in fixed if fixed.count((number, protocol)) > 1]:
        raise ValueError(f"port {twice[0]} is published twice")
    taken = {number for number, _ in fixed}
    free = (number for number in range(_FIRST_PICKED, 1 << 16) if number not in taken)
    return [port._replace(outer=port.outer or next(free)) for port in wanted]


def listen_command(ports: Iterable[int]) -> list[str]:
    return [os.path.realpath(sys.executable), "-I", "-S", "-c", _LISTEN, *map(str, ports)]


def python_binds() -> list[str]:
    """What `listen_command` needs of the host."""
    folders = {"/usr", "/lib", "/lib64", *map(os.path.realpath, (sys.prefix, sys.base_prefix))}
    return [f"{folder}:{folder}:ro" for folder in sorted(folders - {"/"}) if Path(folder).exists()]


async def relay(listener: socket.socket, address: str, port: int) -> asyncio.Server:
    return await asyncio.start_server(partial(_connect, address, port), sock=listener)


async def _connect(
    address: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    # Python 3.11 logs a traceback for a connection's task that ends by being cancelled.
    with suppress(OSError, asyncio.CancelledError), closing(writer):
        far_reader, far_writer = await asyncio.open_connection(address, port)
        with closing(far_writer):
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(1 << 18):
        writer.write(chunk)
        await writer.drain()
    writer.write_eof()
