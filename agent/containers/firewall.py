"""Keeps job networks away from link-local addresses, where a cloud hands out the VM's credentials.

The rules match bridges by a prefix of their name. It is derived from the ranges, so agents with
different settings share a machine, and installing the same rules again changes nothing.
"""

import asyncio
import hashlib
import os
import secrets
import shutil
from collections.abc import Sequence
from ipaddress import IPv4Network

UNGUARDED = (
    "This host cannot keep jobs from link-local addresses, so it takes only its own user's jobs. "
    "Run the agent as root with iptables installed, or set containers.waive_block."
)


def _prefix(ranges: Sequence[IPv4Network]) -> str:
    return "fleet" + hashlib.sha256(repr(sorted(ranges)).encode()).hexdigest()[:3]


def bridge_name(ranges: Sequence[IPv4Network]) -> str:
    """A new name, of the 15 characters that Linux allows, that the rules for `ranges` cover."""
    return _prefix(ranges) + secrets.token_hex(4)[:7]


async def block(ranges: Sequence[IPv4Network]) -> bool:
    """Whether the rules are now in place. Cheap when they are, since a firewall can be reloaded."""
    if not ranges:
        return True
    chain = _prefix(ranges)
    jump = ("-i", f"{chain}+", "-j", chain)
    if all(await asyncio.gather(*(_iptables("-C", at, *jump) for at in ("INPUT", "DOCKER-USER")))):
        return True

    # A cloud's resolver lives in these ranges. REJECT, since clients wait minutes on a DROP.
    rules = [f"-p {protocol} --dport 53 -j RETURN" for protocol in ("udp", "tcp")]
    rules += [f"-d {network} -j REJECT" for network in ranges]
    table = "\n".join(["*filter", f":{chain} -", *(f"-A {chain} {r}" for r in rules), "COMMIT\n"])
    if not await _iptables("--noflush", program="iptables-restore", stdin=table):
        return False
    # Docker puts its own rules first in FORWARD, and offers this chain for ours.
    forward = "DOCKER-USER" if await _iptables("-S", "DOCKER-USER") else "FORWARD"
    for at in ("INPUT", forward):
        if not (await _iptables("-C", at, *jump) or await _iptables("-I", at, *jump)):
            return False
    return True


async def _iptables(*arguments: str, program: str = "iptables", stdin: str = "") -> bool:
    if not (path := shutil.which(program, path=f"{os.environ.get('PATH')}:/usr/sbin:/sbin")):
        return False
    quiet = asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        path, "-w", "10", *arguments, stdin=asyncio.subprocess.PIPE, stdout=quiet, stderr=quiet
    )
    await process.communicate(stdin.encode())
    return process.returncode == 0
