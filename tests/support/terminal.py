"""Runs `agent` on a real pseudo-terminal, and types to it."""

import fcntl
import os
import re
import select
import struct
import termios
import time

_ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z]|[=>])|\r")


class Terminal:
    def __init__(self, agent, *arguments, rows=24, columns=80):
        self._master, self._slave = os.openpty()
        self.resize(rows, columns)
        self._modes = termios.tcgetattr(self._slave)
        self.raw = b""
        self._seen = 0
        self.process = agent.spawn(
            *arguments,
            stdin=self._slave,
            stdout=self._slave,
            env=agent.env | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def text(self):
        return _ESCAPES.sub("", self.raw.decode(errors="replace"))

    @property
    def is_restored(self):
        return termios.tcgetattr(self._slave) == self._modes

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern, seconds=60):
        """The match of `pattern` in what has appeared since the last match."""
        deadline = time.monotonic() + seconds
        while not (match := re.compile(pattern, re.MULTILINE).search(self.text, self._seen)):
            alive = self.process.poll() is None
            assert (self._read() or alive) and time.monotonic() < deadline, (  # noqa: PT018
                f"no {pattern!r} in:\n{self.text}"
            )
        self._seen = match.end()
        return match

    def prompt(self):
        self.expect(r"\[\d+\.\d+\] \S+ [$#] ")

    def ask(self, command):
        """At a prompt: the output of `command`, up to the next prompt."""
        self.type(f"echo; echo BEG''IN; {command}; echo EN''D\r")
        answer = self.expect(r"(?s)^BEGIN\n(.*?)END\n")[1]
        self.prompt()
        return answer.strip()

    def wait(self, seconds=60):
        deadline = time.monotonic() + seconds
        while self._read() or self.process.poll() is None:
            assert time.monotonic() < deadline, f"it did not exit:\n{self.text}"
        return self.process.returncode

    def _read(self):
        if ready := select.select([self._master], [], [], 0.05)[0]:
            self.raw += os.read(self._master, 65536)
        return bool(ready)
