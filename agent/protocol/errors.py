"""Errors meant for people. Each message names the place, the cause and the next step."""

from collections.abc import Iterable

from agent.protocol.states import Cause


class AgentError(Exception):
    """Shown as its message, never as a traceback."""

    exit_status = 1


class UsageError(AgentError):
    """A bad command line, workflow or configuration."""

    exit_status = 2


class BusyError(UsageError):
    """Another agent has the state folder."""


class UnreachableError(AgentError):
    """The hub or the container engine does not answer."""

    exit_status = 3


class JobError(AgentError):
    """Fails the step, or the job, in which it is raised."""

    def __init__(self, message: str, cause: Cause = Cause.STEP) -> None:
        super().__init__(message)
        self.cause = cause


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space; empty if nothing is close."""
    from difflib import get_close_matches  # only a failing command pays for this import

    by_lower_case = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
