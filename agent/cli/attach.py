"""`agent attach`."""

import os
import re
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import click

from agent.cli import session, text
from agent.cli.client import Client, find_hub
from agent.cli.follow import Printer, at_terminal, follow
from agent.cli.jobs import job_id, verdict
from agent.cli.options import config_option
from agent.protocol.errors import AgentError, UsageError

# Runs in the job, so it reaches a server that listens only on the job's own loopback.
_CONNECT = """
if command -v bash >/dev/null; then
    exec bash -c '
        exec 3<>"/dev/tcp/localhost/$0" || exit
        (cat <&3; kill 0) &
        cat >&3; kill 0
    ' "$1"
elif command -v nc >/dev/null; then
    exec nc localhost "$1"
fi
echo "--forward needs bash or nc in the job's image." >&2
"""


def _ports(_: click.Context, __: click.Parameter, values: Sequence[str]) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", value) for value in values]
    pairs = [(int(match[1]), int(match[2] or match[1])) for match in matches if match]
    if len(pairs) < len(values) or any(port > 65535 for pair in pairs for port in pair):
        raise click.BadParameter("write it as LOCAL:REMOTE, with two port numbers.")
    return pairs


@click.command()
@click.argument("job", callback=job_id)
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--forward",
    "ports",
    metavar="LOCAL:REMOTE",
    multiple=True,
    callback=_ports,
    help="While attached, pass a port of this machine's loopback to one in the job.",
)
@click.option("-t", "--tty", is_flag=True, help="Give COMMAND a terminal.")
@config_option
def attach(job: str, command: Sequence[str], ports: Sequence[tuple[int, int]], tty: bool) -> None:
    """Open a shell in a halted or running job, or run a command there.

    It has the environment, user and folder of the job's current step. In the shell, `agent
    continue`, `retry`, `extend` and `cancel` act on the job.

    \b
    Examples:
      agent attach 7.1 --forward 5678:5678
      agent attach 7.1 -- rocm-smi
    """
    client = find_hub()
    request = {"argv": command or None, "purpose": "command" if command else "shell"}
    with ExitStack() as stack:
        for local, remote in ports:
            _forward(client, job, stack.enter_context(_listener(local)), remote)
        if at_terminal() and (tty or not command):
            ending = session.in_terminal(client, job, request)
        else:
            ending = session.with_files(client, job, request, 0, 1)
        if message := ending.get("message"):
            click.echo(text.printable(message), err=True)
        if ending.get("verdict") == "retry" and at_terminal():
            job, printer = ending["job"], Printer(sys.stdout.buffer)
            outcome = follow(client, job, printer, offsets={job: ending["log_offset"]}, shells=True)
            click.echo(f"Job {job} {verdict(outcome)}")
    sys.exit(ending["status"])


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot listen on port {port}: {cause}. Choose another.") from None


def _forward(client: Client, job: str, listener: socket.socket, remote: int) -> None:
    request = {"argv": ["sh", "-c", _CONNECT, "sh", str(remote)], "purpose": "forward"}

    def carry(peer: socket.socket) -> None:
        with peer, suppress(OSError):
            try:
                session.with_files(client, job, request, peer.fileno(), peer.fileno())
            except AgentError as error:
                click.echo(text.printable(str(error)) + "\r", err=True)
            peer.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=carry, args=listener.accept()[:1], daemon=True).start()

    port = listener.getsockname()[1]
    click.echo(f"Forwarding 127.0.0.1:{port} to port {remote} in job {job}.", err=True)
    threading.Thread(target=accept, daemon=True).start()
