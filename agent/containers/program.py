"""A container that is there to run one command."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from agent.containers.engine import Engine, EngineError, Json, frames, uninterrupted
from agent.containers.sandbox import Consumer, Grace

_WORD = re.compile(r'(?:\\[\\"]|"(?:\\[\\"]|[^"])*"?|[^ \t])+')
_QUOTE = re.compile(r'(?<!\\)(\\*+)"')


class Program(NamedTuple):
    container: str
    ended: asyncio.Task[int]  # its exit status; cancelling this stops it


def command_line(image_config: Json, entrypoint: str | None, args: Sequence[str]) -> list[str]:
    """What `docker run` would start. Giving an entrypoint, even "", drops the image's command."""
    if entrypoint is not None:
        return [entrypoint, *args] if entrypoint else list(args)
    return [*(image_config.get("Entrypoint") or ()), *(args or image_config.get("Cmd") or ())]


def split_arguments(text: str) -> list[str]:
    """As GitHub's runner splits them: only double quotes group, and only they can be escaped."""

    def unquote(quote: re.Match[str]) -> str:
        pairs, escaped = divmod(len(quote[1]), 2)
        return "\\" * pairs + '"' * escaped

    return [_QUOTE.sub(unquote, word) for word in _WORD.findall(text.strip())]


async def merged(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    async for _, chunk in frames(reader):
        yield chunk


async def start(engine: Engine, name: str, config: Json, output: Consumer, grace: Grace) -> Program:
    """The command is the container's first process, so the image needs no `sh`."""
    container = await engine.create(name, config)
    async with AsyncExitStack() as stack:
        reader, _ = await stack.enter_async_context(engine.attach(container))
        await uninterrupted(engine.call(engine.api.start, container))
        attachment = stack.pop_all()

    async def stop(relay: asyncio.Task[None]) -> None:
        signals = {"INT": grace.interrupt, "TERM": grace.terminate, "KILL": 1}
        with suppress(EngineError):  # it has ended
            for signal, seconds in signals.items():
                await engine.call(engine.api.kill, container, signal)
                await asyncio.wait([relay], timeout=seconds)

    async def follow() -> int:
        async with attachment:
            # Its own task, so that what the command prints while it is being stopped is kept.
            relay = asyncio.create_task(output(merged(reader)))
            try:
                await asyncio.shield(relay)
                return await _exit_status(engine, container)
            except BaseException:
                await uninterrupted(stop(relay))
                relay.cancel()
                raise

    return Program(container, asyncio.create_task(follow()))


async def _exit_status(engine: Engine, container: str) -> int:
    """The engine ends the output when the container stops, so this does not block for long."""
    return int((await engine.call(engine.api.wait, container))["StatusCode"])
