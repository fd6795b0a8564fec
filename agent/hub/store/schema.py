"""The tables, with times in epoch seconds. A change needs a migration; a test compares the two."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    TypeDecorator,
    text,
    types,
)

metadata = MetaData()


class Text(TypeDecorator[str]):
    """Names and reasons come from jobs, and PostgreSQL refuses text with a NUL in it."""

    impl = types.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return value and value.replace("\0", "\ufffd")


runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("event", Text, nullable=False),
    Column("repository", Text, nullable=False),
    Column("submitter", Text, nullable=False),
    Column("context", JSON, nullable=False),  # the planner's
    Column("sources", JSON, nullable=False),  # the text of each workflow, by reference
    Column("options", JSON, nullable=False),
    Column("secrets", LargeBinary),  # encrypted, and erased when the run ends
    Column("snapshot", Text),  # likewise removed
    Column("revision", Text),  # drawn anew at each change of its plan
    Column("forge_run", Text),  # the forge's run that it is part of
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Index("runs_by_forge_run", "forge_run"),
    Index("runs_by_snapshot", "snapshot"),
    Index("runs_by_end", "finished_at"),
    sqlite_autoincrement=True,  # an expired run's id is not given out again
)

# One row for each of the planner's nodes, so also for the run itself and for calls of workflows.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),  # RUN.NUMBER
    Column("run", Integer, ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("listed", Boolean, nullable=False),  # a call is shown until its jobs take its place
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("cause", Text),
    Column("reason", Text),
    Column("node", JSON, nullable=False),  # the rest of what the planner knows
    Column("concurrency_group", Text),  # while the node holds it or waits for it
    Column("holds_group", Boolean, nullable=False),
    Column("demand", Text),  # a digest of `wants`, while queued
    Column("wants", JSON(none_as_null=True)),
    Column("rank", Double),  # its place in the queue
    Column("host", Text),
    Column("resources", JSON(none_as_null=True)),  # what it takes on that host
    Column("attempt", Integer, nullable=False, default=0),
    Column("begun", Boolean, nullable=False, default=False),  # its steps may have had effects
    Column("reruns", Integer, nullable=False, default=0),  # attempts that began and were repeated
    Column("halted_until", Double),
    Column("touched", Boolean, nullable=False, default=False),  # by a person
    Column("cancels", Integer, nullable=False, default=0),
    Column("cancel_reason", Text),
    Column("log_start", BigInteger, nullable=False, default=0),  # of the current attempt
    Column("log_size", BigInteger, nullable=False, default=0),
    Column("result", JSON(none_as_null=True)),
    Column("queued_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    Index("jobs_by_run", "run", "number", unique=True),
    Index("jobs_by_state", "state", "listed", "rank", "run", "number"),
    Index("jobs_by_host", "host", "state"),
    Index("jobs_by_demand", "demand", "rank", "run", "number"),
    Index("jobs_by_group", "concurrency_group"),
    Index(
        "one_holder_per_group",
        "concurrency_group",
        unique=True,
        sqlite_where=text("holds_group"),
        postgresql_where=text("holds_group"),
    ),
)

log_chunks = Table(
    "log_chunks",
    metadata,
    Column("job", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("stop", BigInteger, primary_key=True),  # the offset after its last byte
    Column("size", Integer, nullable=False),
    Column("data", LargeBinary),
    Column("blob", Text),  # in place of `data`, for a large chunk
)

# Why the jobs with each demand are still queued, as the dispatcher last saw it.
waits = Table(
    "waits",
    metadata,
    Column("demand", Text, primary_key=True),
    Column("reason", Text, nullable=False),
)

hosts = Table(
    "hosts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("registration", JSON, nullable=False),
    Column("registered_at", Double, nullable=False),
    Column("status", JSON, nullable=False),
    Column("sequence", BigInteger, nullable=False),  # of `status`
    Column("online", Boolean, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("drained", Text),  # the operator's reason
    Column("version", BigInteger, nullable=False),  # rises whenever its room may have changed
)

# The record of who reached into which job.
sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", Text, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("ticket", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("pending_on", Text, index=True),  # the host, until it has been told
    Column("request", JSON(none_as_null=True)),  # until then
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("uses", Integer),  # that a join token has left
    Column("repositories", JSON),  # whose jobs from a forge it may connect to and cancel
    Column("created_by", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
)

# What all the hubs of a database must agree on.
facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
