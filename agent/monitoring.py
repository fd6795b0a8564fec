"""What the hub's and the daemon's metrics have in common, and the server on `metrics.listen`."""

import shutil
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from aiohttp import web
from prometheus_client import Metric, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from agent import __version__
from agent.devices.reader import Reader
from agent.serving import errors_as_json

K = TypeVar("K", bound=tuple[str, ...])

HEADERS = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
MAX_LABEL_LENGTH = 100
OTHER = "(other)"  # stands for the values of a label that are past its cap
DISK_SECONDS = 1

disable_created_metrics()  # type: ignore[no-untyped-call]


def label(text: str) -> str:
    """Users' text as a label's value."""
    return text[:MAX_LABEL_LENGTH].encode(errors="replace").decode()


def gauge(name: str, about: str, labels: Sequence[str], values: Mapping[K, float | None]) -> Metric:
    """A value of None is left out, since zero would be a claim."""
    family = GaugeMetricFamily(name, about, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric(key, value)
    return family


def build_info() -> Metric:
    return gauge("fleet_build_info", "The agent's version.", ["version"], {(__version__,): 1})


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return (family for family in self.families if family.samples)


def render(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Families(families))


class Disks:
    """Measured on a thread, and absent while a disk does not answer."""

    def __init__(self, **folders: Path) -> None:
        self.folders = folders
        self._reader = Reader(self._measure)
        self._latest: dict[str, tuple[int, int]] = {}

    async def refresh(self) -> None:
        self._latest = await self._reader.read(DISK_SECONDS) or {}

    def collect(self) -> Iterator[Metric]:
        sizes = {(name,): size for name, (size, _) in self._latest.items()}
        room = {(name,): free for name, (_, free) in self._latest.items()}
        yield gauge("fleet_disk_size_bytes", "The size of a disk.", ["disk"], sizes)
        yield gauge("fleet_disk_available_bytes", "The room left on a disk.", ["disk"], room)

    def _measure(self) -> dict[str, tuple[int, int]]:
        found = {}
        for name, folder in self.folders.copy().items():
            with suppress(OSError):  # the engine may be on another machine
                usage = shutil.disk_usage(folder)
                found[name] = usage.total, usage.free
        return found


def application(
    scrape: Callable[[], Awaitable[Iterable[Metric]]], problem: Callable[[], Awaitable[str | None]]
) -> web.Application:
    """`problem` says why the process is not ready, if it is not."""

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=render(await scrape()), headers=HEADERS)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        why = await problem()
        return web.Response(text=f"{why or 'ok'}\n", status=503 if why else 200)

    app = web.Application(middlewares=[errors_as_json])
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (metrics, healthz, readyz))
    return app
