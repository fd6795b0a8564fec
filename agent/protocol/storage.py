"""What workers and clients say to the hub about caches and artifacts."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from agent.protocol.messages import Message, Name

MAX_CACHE_KEYS = 10


def _key(key: str) -> str:
    if not 0 < len(key) <= 512 or "," in key or "\0" in key:
        raise ValueError("a key has up to 512 characters, and no comma")
    return key


def _artifact_name(name: str) -> str:
    """It names a folder when the artifact is downloaded."""
    if name in ("", ".", "..") or not name.isprintable() or len(name.encode()) > 255:
        raise ValueError("it must be usable as a folder's name, with up to 255 bytes")
    if set(name) & set('":<>|*?\\/'):
        raise ValueError('it cannot have any of " : < > | * ? \\ /')
    return name


CacheKey = Annotated[str, AfterValidator(_key)]
ArtifactName = Annotated[str, AfterValidator(_artifact_name)]
# How an upload relates to others of its name. Only "part" joins them, as it did up to v3.
# A "file" is one that was uploaded with `archive: false`.
ArtifactKind = Literal["part", "whole", "file"]


class CacheQuery(Message):
    """It names no repository or ref: the hub knows those."""

    version: Name  # a digest of the paths
    keys: list[CacheKey] = Field(min_length=1, max_length=MAX_CACHE_KEYS)


class CacheEntry(Message):
    id: int
    key: str
    size: int


class NewCache(Message):
    version: Name
    key: CacheKey


class NewArtifact(Message):
    upload: Name  # the same each time that a worker tries, so that it is stored once
    name: ArtifactName
    kind: ArtifactKind
    files: NonNegativeInt
    overwrite: bool = False
    retention_days: NonNegativeInt = 0  # 0 for as long as the hub allows


class Artifact(Message):
    id: int
    name: str
    job: str
    kind: ArtifactKind
    parts: list[int]  # to be unpacked in this order; the first is `id`
    files: int
    size_bytes: int  # compressed
    digest: str | None  # SHA-256 of what is stored, if that is one part
    created_at: float
    expires_at: float
