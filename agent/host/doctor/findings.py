"""What a check reports."""

from collections.abc import AsyncIterator, Callable
from enum import StrEnum
from typing import NamedTuple

from agent.config import Settings


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"  # jobs run, but something is missing or was not tried
    ERROR = "error"


class Finding(NamedTuple):
    level: Level
    message: str
    remedy: str | None = None


# It has a process to itself, so it may block. An `AgentError` that it raises is its last finding.
Check = Callable[[Settings], AsyncIterator[Finding]]


def ok(message: str) -> Finding:
    return Finding(Level.OK, message)


def warning(message: str, remedy: str) -> Finding:
    return Finding(Level.WARNING, message, remedy)


def error(message: str, remedy: str) -> Finding:
    return Finding(Level.ERROR, message, remedy)


def explained(level: Level, text: str, otherwise: str) -> Finding:
    """From one of the agent's own messages, which end with the next step if they know one."""
    cause, stop, remedy = text.rpartition(". ")
    return Finding(level, f"{cause}.", remedy) if stop else Finding(level, text, otherwise)
