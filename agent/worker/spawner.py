"""Forks workers from a process that has done their imports, which would cost each one 0.6 s.

The spawner is itself forked from the daemon, before that has threads or an event loop. It lives as
long as the daemon does; the workers live on. SIGTERM means to it what it means to them: the host is
shutting down. It passes that on, and stays, which keeps systemd from stopping the daemon before the
hub has heard how the jobs ended.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from agent.config import Settings
from agent.protocol.messages import Instruction, Lease, Progress, Result
from agent.protocol.places import socket_address
from agent.protocol.states import Cause
from agent.worker.folder import JobFolder, write_whole
from agent.worker.main import work


class Spawner:
    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid = pid
        self.shutting_down = asyncio.Event()  # set only while `died` is awaited
        self._channel = channel

    @classmethod
    def start(cls, settings: Settings) -> Self:
        for message in (Instruction, Lease, Progress, Result):
            message.model_rebuild()  # once here, not once in each worker
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        gc.freeze()  # a collection would touch, and so copy, the pages that the forks share
        if (pid := os.fork()) == 0:
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            _serve(theirs, settings)
        theirs.close()
        return cls(pid, ours)

    def spawn(self, folder: JobFolder) -> None:
        """The worker's socket takes connections as soon as this returns."""
        with socket.socket(socket.AF_UNIX) as listener, socket_address(folder.control) as address:
            listener.bind(address)
            listener.listen()
            socket.send_fds(self._channel, [bytes(folder.path)], [listener.fileno()])

    async def died(self) -> None:
        self._channel.setblocking(False)
        while await asyncio.get_running_loop().sock_recv(self._channel, 1):
            self.shutting_down.set()


def _serve(channel: socket.socket, settings: Settings) -> NoReturn:
    shutting_down = False

    def pass_on(*_: object) -> None:
        nonlocal shutting_down
        shutting_down = True
        channel.send(b"!")

    try:
        os.setsid()  # Ctrl-C at the daemon's terminal is not for jobs
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
        signal.signal(signal.SIGTERM, pass_on)
        while (request := socket.recv_fds(channel, 4096, 1))[0]:
            path, (listener,) = request[:2]
            folder = JobFolder(Path(os.fsdecode(path)))
            if shutting_down:
                result = Result.failure(Cause.HOST_LOST, "the host is shutting down")
                with suppress(OSError):
                    write_whole(folder.result, result.model_dump_json())
            elif os.fork() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                channel.close()
                _become_worker(folder, listener, settings)
            os.close(listener)
    finally:
        os._exit(0)


def _become_worker(folder: JobFolder, listener: int, settings: Settings) -> NoReturn:
    try:
        os.setsid()
        os.chdir("/")
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(listener, False)
        # The daemon's streams may close, and whoever reads them should not wait for us.
        with open(os.devnull) as nothing, folder.worker_log.open("a") as log:
            os.dup2(nothing.fileno(), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        # Not `asyncio.run`, which would wait for a thread that is stuck in an abandoned pull.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(work(folder, socket.socket(fileno=listener), settings))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)
