"""The tables of the forges' connectors."""

from sqlalchemy import BigInteger, Column, LargeBinary, Table

from agent.hub.store.schema import Text, metadata

# Which hub runs each connector.
forge_leaders = Table(
    "forge_leaders",
    metadata,
    Column("forge", Text, primary_key=True),
    Column("hub", Text, nullable=False),  # the same after a restart
    Column("term", Text, nullable=False),  # drawn anew at each election
    Column("beat", BigInteger, nullable=False),
)

forge_state = Table(
    "forge_state",
    metadata,
    Column("forge", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),  # JSON, encrypted
)
