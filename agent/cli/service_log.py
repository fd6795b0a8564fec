"""A daemon's or a hub's own log: for people at a terminal, for the journal, or else as JSON."""

import logging
import os
import sys
import syslog
from pathlib import Path

import structlog
from structlog import processors
from structlog.typing import EventDict, Processor

_PRIORITIES = {"info": syslog.LOG_INFO, "warning": syslog.LOG_WARNING}
_logfmt = processors.LogfmtRenderer(drop_missing=True, bool_as_flag=False)


def to_standard_error() -> None:
    rendering: list[Processor]
    if _is_journal():
        rendering = [_for_journal]
    else:
        at_terminal = sys.stderr.isatty()
        renderer = structlog.dev.ConsoleRenderer() if at_terminal else processors.JSONRenderer()
        rendering = [processors.TimeStamper("iso"), renderer]
    structlog.configure(
        processors=[processors.add_log_level, processors.format_exc_info, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def to_file(file: Path) -> None:
    with (
        open(os.devnull) as nothing,
        open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) as out,
    ):
        for stream, source in enumerate((nothing, out, out)):
            os.dup2(source.fileno(), stream)
    to_standard_error()


def _is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _for_journal(logger: object, method: str, event: EventDict) -> str:
    """The journal adds the time, and takes each line's priority from its `<N>`."""
    priority = _PRIORITIES.get(event.pop("level"), syslog.LOG_ERR)
    name, traceback = event.pop("event"), event.pop("exception", "")
    text = f"{name} {_logfmt(logger, method, event)}\n{traceback}"
    return "\n".join(f"<{priority}>{line}" for line in text.splitlines())
