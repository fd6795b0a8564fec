"""Caches: immutable entries, which a run sees only if its submitter, repository and ref allow it.

A row comes before its blob and goes after it, so a crash leaves no blob that nothing knows of.
Until the blob is whole, the row reserves the key for the attempt that is saving it.
"""

import hashlib
import json
import shutil
import time
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from http import HTTPStatus

from sqlalchemy import and_, delete, exists, func, insert, or_, select, update

from agent.config import Settings
from agent.hub.blobs import Blobs
from agent.hub.rows import Attempt, RunOptions, current_attempt
from agent.hub.store.database import Database, Transaction
from agent.hub.store.schema import jobs, runs
from agent.hub.store.storage_schema import caches
from agent.hub.uploads import DAY, receive
from agent.protocol.http import RefusedError
from agent.protocol.states import ON_HOST
from agent.protocol.storage import CacheEntry, CacheQuery, NewCache

_BATCH = 500
_IS_WHOLE = caches.c.size.is_not(None)
_IS_ABANDONED = and_(
    ~_IS_WHOLE,
    ~exists().where(
        jobs.c.id == caches.c.job, jobs.c.attempt == caches.c.attempt, jobs.c.state.in_(ON_HOST)
    ),
)


def find(tx: Transaction, attempt: Attempt, query: CacheQuery) -> CacheEntry | None:
    """In each scope and for each key in turn: that key, or the newest one that starts with it."""
    for scope in _scopes(tx, attempt):
        for key in query.keys:
            entry = tx.execute(
                select(caches.c.id, caches.c.key, caches.c.size)
                .where(caches.c.scope == scope, caches.c.version == query.version, _IS_WHOLE)
                .where(func.substr(caches.c.key, 1, len(key)) == key)  # LIKE may ignore case
                .order_by((caches.c.key == key).desc(), caches.c.id.desc())
                .limit(1)
            ).first()
            if entry:
                tx.execute(update(caches).where(caches.c.id == entry.id), {"used_at": time.time()})
                return CacheEntry(**entry._mapping)
    return None


async def content(db: Database, blobs: Blobs, attempt: Attempt, entry: int) -> AsyncIterator[bytes]:
    await db.read(_check_visible, attempt, entry)
    try:
        return await blobs.stream(_blob(entry))
    except FileNotFoundError:
        await _remove(db, blobs, [entry])
        raise _gone() from None


async def discard(db: Database, blobs: Blobs, attempt: Attempt, entry: int) -> None:
    """For an entry that a worker found damaged, which would otherwise hold its key for ever."""
    await db.read(_check_visible, attempt, entry)
    await _remove(db, blobs, [entry])


async def save(
    db: Database,
    blobs: Blobs,
    settings: Settings,
    attempt: Attempt,
    new: NewCache,
    chunks: AsyncIterable[bytes],
) -> CacheEntry:
    await _remove(db, blobs, await db.read(_in_the_way, attempt, new))
    entry = await db.write(_reserve, attempt, new)
    limit = min(settings.storage.max_upload_size, _budget(settings))
    try:
        size = await receive(blobs, _blob(entry), chunks, limit, "A cache")
        await db.write(_complete, attempt, entry, size)
    except BaseException:
        await _remove(db, blobs, [entry])
        raise
    await expire(db, blobs, settings, time.time())
    return CacheEntry(id=entry, key=new.key, size=size)


async def expire(db: Database, blobs: Blobs, settings: Settings, now: float) -> None:
    """Removes what has long gone unused, then the least recently used until the rest fit."""
    unused_since = now - settings.storage.cache_days * DAY
    while old := await db.read(_expired, unused_since, _budget(settings)):
        await _remove(db, blobs, old)


def _budget(settings: Settings) -> int:
    """Unless told otherwise, caches leave most of a small disk to the jobs that share it."""
    storage = settings.storage
    if settings.hub.blobs or "cache_size" in storage.model_fields_set:
        return storage.cache_size
    return min(storage.cache_size, shutil.disk_usage(settings.state_dir).total // 4)


def _scopes(tx: Transaction, attempt: Attempt) -> list[str]:
    """The run's own, which is the one that it saves to, then its base's and the default branch's.

    Whoever submits a run says what its repository and ref are, so each submitter has their own.
    A forge is one submitter. It runs some of a fork's events on the base's ref, which those must
    not save to.
    """
    current_attempt(tx, attempt, lock=False)
    run = tx.execute(
        select(*runs.c["submitter", "context", "options"]).where(runs.c.id == attempt.run)
    ).one()
    github = run.context["github"]
    branches = [github["base_ref"]]
    match github["event"]:
        case {"repository": {"default_branch": str(branch)}}:
            branches.append(branch)
    origin = RunOptions(**run.options).origin
    own = [f"fork {github['ref']}"] if origin and origin.from_fork else []
    refs = dict.fromkeys(
        [*own, github["ref"], *(f"refs/heads/{name}" for name in branches if name)]
    )
    owner = [run.submitter, github["server_url"], github["repository"]]
    return [hashlib.sha256(json.dumps([*owner, ref]).encode()).hexdigest() for ref in refs]


def _check_visible(tx: Transaction, attempt: Attempt, entry: int) -> None:
    visible = caches.c.scope.in_(_scopes(tx, attempt))
    if not tx.execute(select(caches.c.id).where(caches.c.id == entry, visible, _IS_WHOLE)).first():
        raise _gone()


def _in_the_way(tx: Transaction, attempt: Attempt, new: NewCache) -> Sequence[int]:
    """A reservation whose job has ended, or which this attempt made before it lost the hub."""
    is_ours = and_(~_IS_WHOLE, caches.c.job == attempt.job.id)
    query = select(caches.c.id).filter_by(scope=_scopes(tx, attempt)[0], **new.model_dump())
    return tx.execute(query.where(or_(_IS_ABANDONED, is_ours))).scalars().all()


def _reserve(tx: Transaction, attempt: Attempt, new: NewCache) -> int:
    current_attempt(tx, attempt)
    place = {"scope": _scopes(tx, attempt)[0], **new.model_dump()}
    tx.lock(f"caches {place['scope']}")
    if taken := tx.execute(select(caches).filter_by(**place)).first():
        saved = "is saving" if taken.size is None else "has saved"
        raise RefusedError(HTTPStatus.PRECONDITION_FAILED, f"Job {taken.job} {saved} that key.")
    row = place | {"job": attempt.job.id, "attempt": attempt.number, "used_at": time.time()}
    return int(tx.execute(insert(caches).returning(caches.c.id), row).scalar_one())


def _complete(tx: Transaction, attempt: Attempt, entry: int, size: int) -> None:
    current_attempt(tx, attempt)
    whole = update(caches).where(caches.c.id == entry).values(size=size, used_at=time.time())
    if not tx.execute(whole).rowcount:
        raise _gone()


def _expired(tx: Transaction, unused_since: float, room: int) -> Sequence[int]:
    so_far = func.sum(caches.c.size).over(order_by=(caches.c.used_at.desc(), caches.c.id.desc()))
    ranked = (
        select(caches.c.id, caches.c.used_at, so_far.label("so_far")).where(_IS_WHOLE).subquery()
    )
    old = select(ranked.c.id).where(or_(ranked.c.used_at < unused_since, ranked.c.so_far > room))
    abandoned = select(caches.c.id).where(_IS_ABANDONED)
    return tx.execute(old.union(abandoned).limit(_BATCH)).scalars().all()


async def _remove(db: Database, blobs: Blobs, entries: Sequence[int]) -> None:
    if entries:
        await blobs.delete([_blob(entry) for entry in entries])
        await db.write(lambda tx: tx.execute(delete(caches).where(caches.c.id.in_(entries))))


def _blob(entry: int) -> str:
    return f"caches/{entry}"


def _gone() -> RefusedError:
    return RefusedError(HTTPStatus.NOT_FOUND, "That cache is no longer stored.")
