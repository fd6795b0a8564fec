"""Artifacts: the files that a run's jobs keep. Their blobs are the run's, and go when it does."""

import hashlib
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from http import HTTPStatus
from itertools import groupby

from sqlalchemy import delete, func, insert, select

from agent.config import Settings
from agent.hub.blobs import Blobs
from agent.hub.rows import Attempt, Target, current_attempt, find_job
from agent.hub.store.database import Database, Record, Transaction
from agent.hub.store.schema import runs
from agent.hub.store.storage_schema import artifacts
from agent.hub.uploads import DAY, receive
from agent.protocol.errors import UsageError
from agent.protocol.http import RefusedError
from agent.protocol.storage import Artifact, NewArtifact

MAX_UPLOADS_PER_JOB = 1000
_BATCH = 500


def listing(tx: Transaction, run: int) -> list[Artifact]:
    find_job(tx, Target(run))
    live = select(artifacts).where(
        artifacts.c.run == _home(tx, run), artifacts.c.expires_at > time.time()
    )
    rows = tx.execute(live.order_by(artifacts.c.name, artifacts.c.id))
    return [_artifact(list(parts)) for _, parts in groupby(rows, lambda row: row.name)]


def made_by(tx: Transaction, run: int) -> list[Artifact]:
    """Those that this run's own jobs have added to."""
    own = select(artifacts.c.name).where(artifacts.c.job.startswith(f"{run}."))
    names = set(tx.execute(own.filter_by(run=_home(tx, run))).scalars())
    return [artifact for artifact in listing(tx, run) if artifact.name in names]


def _home(tx: Transaction, run: int) -> int:
    """A forge's run can be several of ours, and the first of them holds the artifacts of all."""
    whole = select(runs.c.forge_run).where(runs.c.id == run).correlate(None).scalar_subquery()
    return tx.execute(select(func.min(runs.c.id)).where(runs.c.forge_run == whole)).scalar() or run


def _forge_attempt(tx: Transaction, job: str) -> int:
    query = select(runs.c.context).where(runs.c.id == Target.parse(job).run)
    return int(tx.execute(query).scalar_one()["github"].get("run_attempt", 1))


def check_readable(tx: Transaction, attempt: Attempt, run: int) -> None:
    """A job may read the runs that its submitter made for its repository."""
    current_attempt(tx, attempt, lock=False)
    owners = select(runs.c.submitter, runs.c.repository)
    ours, theirs = (tx.execute(owners.where(runs.c.id == n)).first() for n in (attempt.run, run))
    if ours != theirs:
        raise RefusedError(
            HTTPStatus.NOT_FOUND,
            f"There is no run {run} with this run's repository and submitter; see `agent jobs`.",
        )


async def content(db: Database, blobs: Blobs, run: int, part: int) -> AsyncIterator[bytes]:
    query = select(artifacts.c.blob).filter_by(run=await db.read(_home, run), id=part)
    try:
        if blob := await db.read(lambda tx: tx.execute(query).scalar()):
            return await blobs.stream(blob)
    except FileNotFoundError:
        pass
    raise RefusedError(HTTPStatus.NOT_FOUND, "That artifact has expired, or has been replaced.")


async def save(
    db: Database,
    blobs: Blobs,
    settings: Settings,
    attempt: Attempt,
    new: NewArtifact,
    chunks: AsyncIterable[bytes],
) -> Artifact:
    """What it replaces stays until it is whole."""
    await db.read(_replaced_by, attempt, new)  # refuse before the upload, if we can
    storage, digest = settings.storage, hashlib.sha256()
    blob = f"runs/{await db.read(_home, attempt.run)}/artifacts/{secrets.token_hex(16)}"
    size = await receive(blobs, blob, chunks, storage.max_upload_size, "An artifact", digest.update)
    days, now = min(new.retention_days or storage.artifact_days, storage.artifact_days), time.time()
    stored = {
        "blob": blob,
        "size": size,
        "digest": digest.hexdigest(),
        "created_at": now,
        "expires_at": now + days * DAY,
    }
    try:
        artifact, replaced = await db.write(_add, attempt, new, stored)
    except UsageError:
        await blobs.delete([blob])
        raise
    await blobs.delete([part.blob for part in replaced])
    return artifact


async def remove(db: Database, blobs: Blobs, attempt: Attempt, part: int) -> None:
    def forget(tx: Transaction) -> Sequence[str]:
        current_attempt(tx, attempt)
        ours = delete(artifacts).filter_by(run=_home(tx, attempt.run), id=part)
        return tx.execute(ours.returning(artifacts.c.blob)).scalars().all()

    await blobs.delete(await db.write(forget))


async def expire(db: Database, blobs: Blobs, settings: Settings, now: float) -> None:
    """Also applies a `storage.artifact_days` that was lowered after the upload."""
    too_old = artifacts.c.created_at < now - settings.storage.artifact_days * DAY
    query = select(artifacts).where((artifacts.c.expires_at <= now) | too_old).limit(_BATCH)
    while old := await db.read(lambda tx: tx.execute(query).all()):
        await blobs.delete([part.blob for part in old])
        await db.write(_forget, old)


def _replaced_by(tx: Transaction, attempt: Attempt, new: NewArtifact) -> list[Record]:
    """The uploads that give way to this one. Raises if any other is in its way."""
    job = current_attempt(tx, attempt, lock=False)
    home = _home(tx, job.run)
    count = select(func.count()).select_from(artifacts).filter_by(run=home, job=job.id)
    if tx.execute(count).scalar_one() >= MAX_UPLOADS_PER_JOB:
        raise UsageError(f"A job may upload {MAX_UPLOADS_PER_JOB:,} artifacts. Combine some.")
    replaced = []
    for part in tx.execute(select(artifacts).filter_by(run=home, name=new.name)).all():
        is_repeated = part.job == job.id and (
            part.attempt < job.attempt or part.upload == new.upload
        )
        if new.overwrite or is_repeated or part.expires_at <= time.time():
            replaced.append(part)
        elif not part.kind == new.kind == "part":
            if _forge_attempt(tx, part.job) >= _forge_attempt(tx, job.id):  # or it is a rerun
                raise RefusedError(
                    HTTPStatus.CONFLICT,
                    f"Job {part.job} has already uploaded an artifact named '{new.name}'. "
                    "Choose another name, or set `overwrite: true`.",
                )
            replaced.append(part)
    return replaced


def _add(
    tx: Transaction, attempt: Attempt, new: NewArtifact, stored: dict[str, object]
) -> tuple[Artifact, list[Record]]:
    current_attempt(tx, attempt)
    home = _home(tx, attempt.run)
    tx.lock(f"artifacts {home}")
    _forget(tx, replaced := _replaced_by(tx, attempt, new))
    row = new.model_dump(include={"name", "kind", "upload", "files"}) | stored
    row |= {"run": home, "job": attempt.job.id, "attempt": attempt.number}
    tx.execute(insert(artifacts), row)
    parts = select(artifacts).filter_by(run=home, name=new.name).order_by(artifacts.c.id)
    return _artifact(tx.execute(parts).all()), replaced


def _forget(tx: Transaction, parts: Sequence[Record]) -> None:
    tx.execute(delete(artifacts).where(artifacts.c.id.in_([part.id for part in parts])))


def _artifact(parts: Sequence[Record]) -> Artifact:
    first = parts[0]
    return Artifact(
        id=first.id,
        name=first.name,
        job=first.job,
        kind=first.kind,
        parts=[part.id for part in parts],
        files=sum(part.files for part in parts),
        size_bytes=sum(part.size for part in parts),
        digest=first.digest if len(parts) == 1 else None,
        created_at=first.created_at,
        expires_at=min(part.expires_at for part in parts),
    )
