"""With no daemon to connect to, a command starts one of its own for as long as it is needed."""

import json
import os
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from agent.cli.client import Client, find_hub
from agent.cli.options import config_file
from agent.protocol import places
from agent.protocol.errors import AgentError, BusyError, UnreachableError, UsageError

START_SECONDS = 30


@contextmanager
def hub_or_standalone(*, runs_jobs: bool = True) -> Iterator[Client]:
    """The daemon that this starts serves other commands too, and exits when it has no work left."""
    deadline = time.monotonic() + START_SECONDS
    while not ((client := find_hub()).remote or client.answers()):
        try:
            lifeline = _start(archive=None)
        except BusyError:  # another one is starting or stopping
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
            continue
        except UnreachableError:  # the engine, which a hub alone can do without
            if runs_jobs:
                raise
            lifeline = _start_archive(client)
        with _until_released(lifeline):
            yield client
        return
    yield client


@contextmanager
def hub_or_archive() -> Iterator[Client]:
    """For commands that only read: what a daemon stored can be read while it is not running."""
    client = find_hub()
    if (
        client.remote
        or client.answers()
        or not os.access(client.state_dir / places.DATABASE, os.W_OK)
    ):
        yield client
        return
    with _until_released(_start_archive(client)):
        yield client


def _start_archive(client: Client) -> socket.socket:
    client.socket = client.state_dir / f"archive-{os.getpid()}.sock"
    return _start(archive=client.socket)


@contextmanager
def _until_released(lifeline: socket.socket) -> Iterator[None]:
    with lifeline:
        try:
            yield
        finally:
            lifeline.shutdown(socket.SHUT_WR)
            lifeline.recv(1)  # it closes its end when it has exited, or has other work to stay for


def _start(archive: Path | None) -> socket.socket:
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _serve(theirs, archive)
    theirs.close()
    with ours.makefile() as reader:
        answer = json.loads(reader.readline() or '["", "The daemon died while it was starting."]')
    if answer:
        ours.close()
        errors = {kind.__name__: kind for kind in (BusyError, UnreachableError, UsageError)}
        raise errors.get(answer[0], AgentError)(answer[1])
    return ours


def _serve(lifeline: socket.socket, archive: Path | None) -> NoReturn:
    try:
        os.setsid()  # Ctrl-C cancels the run, and we are needed for that
        from agent.cli import service
        from agent.config import load_settings

        service.run_standalone(load_settings(config_file()), lifeline, archive)
    except AgentError as error:
        lifeline.sendall(json.dumps([type(error).__name__, str(error)]).encode() + b"\n")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
