"""Programs and file locks on the event loop. Cancelling leaves no process and no lock behind."""

import asyncio
import fcntl
import os
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

_CHUNK_BYTES = 256 * 1024
_LOCK_POLL_SECONDS = 0.02


class CommandError(Exception):
    """A program failed. The message is the end of what it complained of."""


class TooMuchOutputError(Exception):
    pass


async def stream(
    command: Sequence[str], env: Mapping[str, str], stdin: bytes = b"", lock: int | None = None
) -> AsyncGenerator[bytes, None]:
    """A program's output. It shares `lock`, which thus holds even if this process is killed."""
    with TemporaryFile() as source, TemporaryFile() as errors:
        source.write(stdin)
        source.seek(0)
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=env,
                stdin=source,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                pass_fds=() if lock is None else (lock,),
                start_new_session=True,  # no terminal to prompt on, and one group to end
                limit=_CHUNK_BYTES,
            )
        except FileNotFoundError:
            raise CommandError(f"{command[0]} is not installed on this host") from None
        assert process.stdout
        try:
            while chunk := await process.stdout.read(_CHUNK_BYTES):
                yield chunk
            await process.wait()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()
        if process.returncode:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 1000))
            raise CommandError(" ".join(errors.read().decode(errors="replace").split()))


async def collect(chunks: AsyncGenerator[bytes, None], limit: int) -> bytes:
    output = bytearray()
    async with aclosing(chunks):
        async for chunk in chunks:
            output += chunk
            if len(output) > limit:
                raise TooMuchOutputError
    return bytes(output)


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[int]:
    """Excludes other tasks and processes. It polls, as a blocked thread cannot be cancelled."""
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(_LOCK_POLL_SECONDS)
        yield file.fileno()
