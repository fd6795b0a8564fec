"""Follows a run or a job through the hub's restarts, and prints its logs."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import click

from agent.cli import text
from agent.cli.client import Client
from agent.cli.text import Json
from agent.protocol import frames
from agent.protocol.errors import AgentError, UnreachableError
from agent.protocol.frames import Frame, Kind

RECONNECT_SECONDS = 120
MAX_HELD_BYTES = 64 << 10  # of one job's unfinished line, while other jobs print

_MARKS: dict[int, tuple[str, Json]] = {
    Kind.STEP: ("▶ ", {"bold": True}),
    Kind.GROUP: ("▷ ", {"bold": True}),
    Kind.NOTE: ("· ", {"dim": True}),
    Kind.HALT: ("⏸ ", {"fg": "yellow", "bold": True}),
    Kind.WARNING: ("warning: ", {"fg": "yellow"}),
    Kind.ERROR: ("error: ", {"fg": "red"}),
}


class Printer:
    """Prints the logs of one job as they are, and those of several with a name on each line."""

    def __init__(self, out: BinaryIO) -> None:
        self._jobs: dict[str, Json] = {}
        self.current = ""
        self._held: dict[str, bytes] = {}
        self._mid_line = False
        self._out = out

    def job(self, job: Json) -> None:
        before = self._jobs.get(job["id"], {})
        self.current = job["id"]
        self._jobs[self.current] = job
        if job["state"] == "queued" and job["reason"] not in (None, before.get("reason")):
            self.message(Kind.NOTE, f"Queued: {job['reason']}")

    def output(self, data: bytes) -> None:
        if len(self._jobs) == 1:
            self._mid_line = not data.endswith(b"\n")
            self._out.write(data)
            return
        lines, newline, rest = (self._held.pop(self.current, b"") + data).rpartition(b"\n")
        if newline:
            self._lines(lines)
        if len(rest) > MAX_HELD_BYTES:
            self._lines(rest)
        elif rest:
            self._held[self.current] = rest

    def message(self, kind: int, message: str) -> None:
        self.end_line()
        self._lines(self._marked(kind, message, self._out).encode())

    def end_line(self) -> None:
        if held := self._held.pop(self.current, b""):
            self._lines(held)
        elif self._mid_line:
            self._out.write(b"\n")
        self._mid_line = False

    def flush(self) -> None:
        self._out.flush()

    def close(self) -> None:
        for job in [*self._held, self.current]:
            self.current = job
            self.end_line()
        self.flush()

    def _lines(self, lines: bytes) -> None:
        several = len(self._jobs) > 1
        name = text.printable(self._jobs[self.current]["name"])
        prefix = f"[{name}] ".encode() if several else b""
        self._out.write(prefix + lines.replace(b"\n", b"\n" + prefix) + b"\n")

    @staticmethod
    def _marked(kind: int, message: str, out: BinaryIO) -> str:
        mark, style = _MARKS[kind]
        line = mark + text.printable(message, keep="\n\t")
        return text.styled(line, **style) if out.isatty() else line


class CommandPrinter(Printer):
    """Standard output gets the command's output and nothing else."""

    def message(self, kind: int, message: str) -> None:
        if kind != Kind.STEP:
            self.flush()
            click.echo(self._marked(kind, message, sys.stderr.buffer), err=True)

    def end_line(self) -> None:
        pass


def at_terminal() -> bool:
    """Whether a person can type to us: a job in the background must leave the terminal alone."""
    return os.isatty(0) and os.isatty(1) and _in_foreground()


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # it is not our controlling terminal, so nothing contends for it
        return True


def follow(
    client: Client,
    target: str,
    printer: Printer,
    *,
    wait: bool = True,
    offsets: Mapping[str, int] = {},
    shells: bool = False,
) -> Json:
    """Returns how the run or job stands at the end. With `shells`, a halt opens one."""
    for batch in _frames(client, target, wait, dict(offsets)):
        for frame in batch:
            if frame.kind == Kind.OUTPUT and frame.data:
                printer.output(frame.data)
            elif frame.kind in _MARKS:
                printer.message(frame.kind, frame.data.decode(errors="replace"))
                if frame.kind == Kind.HALT and shells:
                    printer.flush()
                    _open_shell(client, printer.current)
            elif frame.kind == Kind.JOB:
                printer.job(json.loads(frame.data))
            elif frame.kind == Kind.END:
                printer.close()
                return dict(json.loads(frame.data))
        printer.flush()
    raise AssertionError("the frames have no end but END")


def _open_shell(client: Client, job: str) -> None:
    from agent.cli import session

    try:
        ending = session.in_terminal(client, job, {"purpose": "shell", "if_halted": True})
        message = None if ending.get("verdict") else ending.get("message")  # the log has verdicts
    except AgentError as error:
        message = str(error)
    if message:
        click.echo(text.printable(message), err=True)


def _frames(
    client: Client, target: str, wait: bool, offsets: dict[str, int]
) -> Iterator[list[Frame]]:
    give_up = 0.0  # a hub that never answered gets no second try
    while True:
        job, pending = "", b""
        try:
            body = {"offsets": offsets, "follow": wait}
            for chunk in client.chunks("POST", f"/jobs/{target}/log", body):
                pending += chunk
                whole = frames.whole_length(pending)
                batch, pending = list(frames.decode(pending[:whole])), pending[whole:]
                for frame in batch:
                    if frame.kind == Kind.JOB:
                        job = json.loads(frame.data)["id"]
                    elif frame.kind < Kind.JOB:
                        offsets[job] = offsets.get(job, 0) + frame.size
                yield batch
                give_up = time.monotonic() + RECONNECT_SECONDS
        except UnreachableError as error:
            if not give_up:
                raise
            if time.monotonic() > give_up:
                raise UnreachableError(
                    f"{error}\nThe job goes on. Follow it again with `agent logs -f {target}`."
                ) from None
        time.sleep(0.2)
