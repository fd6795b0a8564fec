"""What the runner's listener prints, and what that and its exit status come to. Pure."""

import re
from dataclasses import dataclass

from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.deadlines import Interruption

MAX_LINE_BYTES = 1000
_VERSION_REFUSED = 7
_CANNOT_EXECUTE = (126, 127)
_EVENT = re.compile(
    r"[\d: -]+Z: (?:(?P<listening>Listening for Jobs)|Running job: (?P<job>.*)"
    r"|Job .* completed with result: (?P<result>\w+))"
)


@dataclass
class Listener:
    version: str
    listening: bool = False
    job: str | None = None  # its name
    result: str | None = None
    complaint: str = ""  # its last line that was none of those
    _unfinished: bytes = b""

    def feed(self, chunk: bytes) -> None:
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:MAX_LINE_BYTES]
        for line in filter(None, map(bytes.strip, lines)):
            text = line[:MAX_LINE_BYTES].decode(errors="replace")
            if event := _EVENT.fullmatch(text):
                self.listening = True
                self.job = self.job or event["job"]
                self.result = event["result"] or self.result
            else:
                self.complaint = text

    def was_refused(self, status: int) -> bool:
        """Releases before 2.333 have no status for it."""
        return not self.job and (status == _VERSION_REFUSED or "deprecated" in self.complaint)

    def failure(self, status: int) -> JobError | None:
        match self.result:
            case "Succeeded" | "SucceededWithIssues":
                return None
            case "Failed":
                return JobError("a step failed. Its log is on GitHub.")
            case str(result):
                return Interruption(f"{result.lower()} on GitHub", Cause.CANCELLED)
        if self.was_refused(status):
            problem = (
                f"GitHub refuses version {self.version} of its runner as too old. Check "
                "runner.version or runner.folder. If that is the newest, GitHub has an outage."
            )
        elif self.job:
            return JobError(f"the runner exited with status {status} in the middle of its job")
        elif self.listening:  # as it does, with an error, once it is removed on the server
            said = f" ({self.complaint})" if status else ""
            return Interruption(f"the runner left without a job{said}", Cause.CANCELLED)
        elif status in _CANNOT_EXECUTE:
            problem = (
                f"GitHub's runner cannot run in this image ({self.complaint}). Give the profile "
                "one with glibc, libstdc++ and OpenSSL, such as Ubuntu's."
            )
        else:
            problem = f"GitHub's runner exited with status {status}: {self.complaint}"
        return JobError(problem, Cause.RUNNER)
