"""Getting an image onto the host, with progress."""

import asyncio
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Literal

from docker.auth import split_repo_name
from docker.utils import parse_repository_tag

from agent.containers.engine import Engine, EngineError, Json
from agent.protocol.errors import JobError
from agent.protocol.states import Cause

PullPolicy = Literal["missing", "always", "never"]
PROGRESS_SECONDS = 2


def aliased(image: str, aliases: Mapping[str, str]) -> str:
    """An alias for a name without a tag covers all its tags, and keeps the tag if it has none."""
    if image in aliases:
        return aliases[image]
    repository, tag = parse_repository_tag(image)
    if (alias := aliases.get(repository)) is None:
        return image
    return alias if parse_repository_tag(alias)[1] or not tag else alias + image[len(repository) :]


def short_name(image: str) -> str:
    """The name as the engine lists it: with a digest or else a tag, and without Docker Hub's."""
    name, _, digest = image.partition("@")
    repository, tag = parse_repository_tag(
        re.sub(r"^((index\.)?docker\.io/)?(library/)?", "", name)
    )
    return f"{repository}@{digest}" if digest else f"{repository}:{tag or 'latest'}"


def same_registry(one: str, other: str) -> bool:
    return bool(split_repo_name(one)[0] == split_repo_name(other)[0])


class Progress:
    """Folds the engine's messages about layers into one line."""

    def __init__(self) -> None:
        self._bytes: dict[str, tuple[int, int]] = {}
        self._layers: dict[str, bool] = {}

    def update(self, message: Json) -> None:
        layer, detail = message.get("id", ""), message.get("progressDetail") or {}
        match message.get("status"):
            case "Pulling fs layer":
                self._layers[layer] = False
            case "Pull complete" | "Already exists":
                self._layers[layer] = True
            case "Downloading" if "total" in detail:
                self._bytes[layer] = detail.get("current", 0), detail["total"]
            case "Download complete" if layer in self._bytes:
                self._bytes[layer] = self._bytes[layer][1], self._bytes[layer][1]

    def __str__(self) -> str:
        done, total = (sum(layer[i] for layer in self._bytes.values()) / 1e6 for i in (0, 1))
        layers = f"{sum(self._layers.values())} of {len(self._layers)} layers"
        return f"{layers}, {done:,.0f} of {total:,.0f} MB" if total else layers


async def pull(
    engine: Engine, image: str, login: Mapping[str, str] | None, report: Callable[[str], None]
) -> None:
    """Without `login`, the SDK uses the host's own (`docker login`)."""
    loop, abandoned, progress = asyncio.get_running_loop(), threading.Event(), Progress()

    def follow() -> None:
        reported = time.monotonic()
        engine.api.reload_config()
        auth = dict(login) if login else None
        if "@" in image:  # the engine serves a digest that it knows without asking the registry
            engine.api.inspect_distribution(image, auth)  # type: ignore[no-untyped-call]
        for message in engine.api.pull(image, stream=True, decode=True, auth_config=auth):
            if abandoned.is_set():
                return
            if "error" in message:
                raise EngineError(message["error"])
            progress.update(message)
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                reported = time.monotonic()
                loop.call_soon_threadsafe(report, f"Pulling {image}: {progress}")

    report(f"Pulling {image}")
    try:
        await engine.call(follow)
    except EngineError as error:
        raise JobError(
            f"Cannot pull {image}: {error}\nCheck its name. For a private image, give its "
            "`credentials`, or run `docker login` as the agent's user; to use a mirror, set "
            "containers.image_aliases.",
            Cause.IMAGE_PULL,
        ) from error
    finally:
        abandoned.set()
    report(f"Pulled {image}: {progress}")
