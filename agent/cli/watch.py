"""Keeps a status up to date: on a screen of its own at a terminal, and as plain text elsewhere."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from agent.cli.screen import screen
from agent.cli.text import Json
from agent.protocol.errors import UnreachableError

REFRESH_SECONDS = 1
# A large fleet's status is work for the hub, so we rest this many times as long as it took.
RESTRAINT = 10
PATIENCE_SECONDS = 20
AWAY = "No answer since {}. Trying again."


def keep_showing(fetch: Callable[[], Json], plain: Callable[[Json], str] | None) -> None:
    """Until Ctrl-C. Without `plain`, as lines of JSON. Only the first answer has to come."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the terminal is left as it is
    console = Console(highlight=False)
    with suppress(KeyboardInterrupt):
        views = _views(fetch)
        views = chain([next(views)], views)
        is_screen = sys.stdout.isatty() and console.is_interactive
        if not plain:
            _print(views, json.dumps)
        elif is_screen and not console.options.ascii_only:
            _show(views, console)
        else:
            _print(views, lambda view: plain(view) + "\n")


def _views(fetch: Callable[[], Json]) -> Iterator[tuple[Json, str | None]]:
    """The latest status, and a warning while that is out of date."""
    last: tuple[Json, str] | None = None
    while True:
        began, rest = time.monotonic(), 0.0
        try:
            last = _in_time(fetch), time.strftime("%H:%M:%S")
            rest = RESTRAINT * (time.monotonic() - began)
            yield last[0], None
        except UnreachableError:
            if not last:
                raise
            yield last[0], AWAY.format(last[1])
        time.sleep(min(max(rest, REFRESH_SECONDS), RESTRAINT * REFRESH_SECONDS))


def _in_time(fetch: Callable[[], Json]) -> Json:
    """A daemon that hangs must not leave old figures on the screen as if they were new."""

    def give_up(*_: object) -> None:
        raise UnreachableError(f"The agent gave no status in {PATIENCE_SECONDS} s. Read its log.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE_SECONDS)
    try:
        return fetch()
    finally:
        signal.alarm(0)


def _print(views: Iterator[tuple[Json, str | None]], as_text: Callable[[Json], str]) -> None:
    before = None
    for view, warning in views:
        if (now := warning or as_text(view)) != before:
            click.echo(click.unstyle(now), err=bool(warning))
        before = now


def _show(views: Iterator[tuple[Json, str | None]], console: Console) -> None:
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for view, warning in views:
            width, height = console.size
            banner = [Text(warning, "reverse")] if warning else []
            live.update(Group(*banner, *screen(view, width, height - len(banner))), refresh=True)
