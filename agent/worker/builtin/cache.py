"""`actions/cache`, and its halves `actions/cache/restore` and `actions/cache/save`.

As on GitHub, a cache that cannot be saved or restored is a warning: the job can do without.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Annotated

from pydantic import BeforeValidator, Field

from agent.protocol import units
from agent.protocol.archives import DamagedError
from agent.protocol.errors import AgentError, JobError
from agent.protocol.http import RefusedError
from agent.protocol.storage import MAX_CACHE_KEYS, CacheEntry, CacheKey, CacheQuery, NewCache
from agent.worker import transfer
from agent.worker.builtin import streams
from agent.worker.builtin.inputs import Inputs, Unused, home_for, lines
from agent.worker.invocation import Invocation
from agent.workflow.globs import Globs


class CacheInputs(Inputs):
    path: str
    key: CacheKey
    restore_keys: Annotated[list[CacheKey], BeforeValidator(lines)] = Field(
        default=[], max_length=MAX_CACHE_KEYS - 1
    )
    fail_on_cache_miss: bool = False
    lookup_only: bool = False
    enablecrossosarchive: Unused = ""
    save_always: Unused = ""  # it has never had an effect on GitHub
    upload_chunk_size: Unused = ""


async def restore(step: Invocation) -> None:
    inputs, outputs = CacheInputs.parse(step.inputs), step.effects.outputs
    outputs["cache-primary-key"] = inputs.key
    keys = [inputs.key, *inputs.restore_keys]
    query = CacheQuery(version=_version(inputs.path, await home_for(step, inputs.path)), keys=keys)
    found = await streams.ask(step, "POST", "caches/find", query)
    entry = CacheEntry(**found) if found else None
    if entry and (inputs.lookup_only or await _unpack(step, entry)):
        done = "Found" if inputs.lookup_only else "Restored"
        step.site.log.note(f"{done} the cache {entry.key} ({units.size(entry.size)})")
        outputs["cache-matched-key"] = entry.key
        outputs["cache-hit"] = "true" if entry.key == inputs.key else "false"
    elif inputs.fail_on_cache_miss:
        raise JobError(
            f"No cache was restored for {', '.join(keys)}, and `fail-on-cache-miss` is set. "
            "Save one first, with the same `path`."
        )
    else:  # `cache-hit` is left empty, as it is on GitHub
        step.site.log.note(f"No cache was restored for {', '.join(keys)}")
    if outputs.get("cache-hit") != "true":
        step.state["key"] = inputs.key


async def save_if_missed(step: Invocation) -> None:
    """Under the key as it was at first: what `hashFiles` read may have changed since."""
    if key := step.state.get("key"):
        await _save(step, CacheInputs.parse({**step.inputs, "key": key}))


async def save(step: Invocation) -> None:
    await _save(step, CacheInputs.parse(step.inputs))


async def _unpack(step: Invocation, entry: CacheEntry) -> bool:
    try:
        await streams.download(step, f"caches/{entry.id}", "/", fresh=False)
    except DamagedError as error:
        # What was unpacked may be wrong without looking it, so the job cannot go on.
        await streams.ask(step, "DELETE", f"caches/{entry.id}")
        raise JobError(f"{error} The cache {entry.key} has been removed; run again.") from None
    except AgentError as error:
        step.site.log.warning(f"The cache {entry.key} was not restored. {error}")
        return False
    return True


async def _save(step: Invocation, inputs: CacheInputs) -> None:
    log = step.site.log
    try:
        home = await home_for(step, inputs.path)
        globs = Globs(inputs.path, step.site.workspace, home, descendants=False)
        paths = list(_outermost(await transfer.search(step.containers, globs, folders=True)))
        if not paths:
            raise JobError(f"Nothing matches {', '.join(lines(inputs.path))}.")
        new = NewCache(version=_version(inputs.path, home), key=inputs.key)
        entry = CacheEntry(**await streams.upload(step, "caches", new, "/", paths, faithful=True))
        log.note(f"Saved the cache {entry.key} ({units.size(entry.size)})")
    except AgentError as error:
        is_taken = (
            isinstance(error, RefusedError) and error.status == HTTPStatus.PRECONDITION_FAILED
        )
        (log.note if is_taken else log.warning)(f"The cache {inputs.key} was not saved. {error}")


def _version(paths: str, home: str) -> str:
    """Files are restored to where they were, so jobs with different homes cannot share them."""
    return hashlib.sha256(json.dumps([home, *lines(paths)]).encode()).hexdigest()


def _outermost(paths: Sequence[str]) -> Iterator[str]:
    """`tar` takes all that is in a folder, so what matches in one is left out."""
    kept = ""
    for path, following in zip(paths, [*paths[1:], ""], strict=False):
        if not (kept and path.startswith(f"{kept}/")):
            kept = path
            # If this is a link, what matches behind it is wanted.
            yield path + "/." * following.startswith(f"{path}/")
