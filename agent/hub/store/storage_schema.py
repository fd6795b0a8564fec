"""The tables of caches and artifacts. Their content is in blobs."""

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, Table, Text

from agent.hub.store.schema import metadata

caches = Table(
    "caches",
    metadata,
    Column("id", Integer, primary_key=True),  # and the name of its blob
    Column("scope", Text, nullable=False),  # a digest of submitter, repository and ref
    Column("version", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("job", Text, nullable=False),  # that saved it, and which it may outlive
    Column("attempt", Integer, nullable=False),
    Column("size", BigInteger),  # NULL until it is whole
    Column("used_at", Double, nullable=False),
    Index("one_cache_per_key", "scope", "version", "key", unique=True),
    Index("caches_by_use", "used_at"),
    sqlite_autoincrement=True,
)

# One row for each upload, so several for an artifact that was uploaded in parts.
artifacts = Table(
    "artifacts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("run", Integer, ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("upload", Text, nullable=False),
    Column("blob", Text, nullable=False),
    Column("files", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("digest", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Index("artifacts_by_name", "run", "name"),
    Index("artifacts_by_expiry", "expires_at"),
    sqlite_autoincrement=True,
)
