"""Wakes whoever waits for a change in the database. A signal carries no data: go and look."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

QUEUE = "queue"  # a job was queued, or a host's room changed
TOKENS = "tokens"  # one was revoked
SNAPSHOTS = "snapshots"  # a run that had one has ended
WAITS = "waits"  # the reasons why jobs wait changed


def of_run(run: int) -> str:
    return f"run:{run}"


def of_host(name: str) -> str:
    return f"host:{name}"


class Signals:
    def __init__(self) -> None:
        self._watchers: dict[str, set[asyncio.Event]] = defaultdict(set)

    @contextmanager
    def watch(self, *topics: str) -> Iterator[asyncio.Event]:
        """Watch before looking, and clear the event before each look, so that nothing is missed."""
        event = asyncio.Event()
        for topic in topics:
            self._watchers[topic].add(event)
        try:
            yield event
        finally:
            for topic in topics:
                self._watchers[topic].discard(event)
                if not self._watchers[topic]:
                    del self._watchers[topic]

    def publish(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for event in self._watchers.get(topic, ()):
                event.set()

    def publish_all(self) -> None:
        self.publish(self._watchers)
