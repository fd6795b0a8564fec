"""Tokens: made at random, stored as a hash, and checked on each request."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

from sqlalchemy import delete, insert, or_, select, update

from agent.hub import signals
from agent.hub.store.database import Database, Record, Transaction
from agent.hub.store.schema import tokens
from agent.protocol.callers import Caller, Role, token_prefix
from agent.protocol.errors import UnreachableError, UsageError
from agent.protocol.http import RefusedError
from agent.protocol.messages import TokenRequest
from agent.protocol.waiting import wait

RECHECK_SECONDS = 10  # in case a hub misses the signal of a revocation


def digest(token: str) -> str:
    """A fast hash will do, since 256 random bits cannot be guessed."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def create(tx: Transaction, request: TokenRequest, by: str) -> dict[str, Any]:
    token, now = token_prefix(request.role) + secrets.token_hex(32), time.time()
    row = {
        "id": secrets.token_hex(4),
        "name": request.name,
        "role": request.role,
        "uses": request.uses if request.role is Role.JOIN else None,
        "repositories": request.repositories,
        "created_by": by,
        "created_at": now,
        "expires_at": request.seconds and now + request.seconds,
    }
    tx.execute(insert(tokens), row | {"digest": digest(token)})
    return row | {"token": token}


def join(tx: Transaction, token: str, name: str, taken: str | None) -> dict[str, Any]:
    """Trade a join token for a host's own. Only a token made for a name may take it over."""
    tx.lock("join")
    if (row := _find(tx, digest(token))) is None:
        raise _unknown()
    if row.name not in ("", name):
        raise UsageError(f"This join token is for the host '{row.name}', not '{name}'.")
    same = tokens.c.role == Role.HOST, tokens.c.name == name
    if name == taken or (not row.name and tx.execute(select(tokens.c.id).where(*same)).first()):
        raise UsageError(
            f"A host called '{name}' has joined already. Set another host.name, "
            f"or replace it with a token from `agent token join --name {name}`."
        )
    tx.execute(delete(tokens).where(*same))
    spend = update(tokens).values(uses=row.uses - 1) if row.uses > 1 else delete(tokens)
    tx.execute(spend.where(tokens.c.id == row.id))
    tx.signal(signals.TOKENS)
    return create(tx, TokenRequest(name=name, role=Role.HOST), by=row.created_by)


def listed(tx: Transaction) -> list[dict[str, Any]]:
    shown = (column for column in tokens.c if column is not tokens.c.digest)
    query = select(*shown).where(_is_live()).order_by(tokens.c.created_at)
    return [row._asdict() for row in tx.execute(query)]


def revoke(tx: Transaction, which: str) -> int:
    """By id, or all that have a name."""
    count = tx.execute(
        delete(tokens).where(or_(tokens.c.id == which, tokens.c.name == which))
    ).rowcount
    if not count:
        raise RefusedError(
            HTTPStatus.NOT_FOUND, f"There is no token '{which}'; see `agent token list`."
        )
    tx.signal(signals.TOKENS)
    return count


def _is_live() -> Any:
    return or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > time.time())


def _find(tx: Transaction, hashed: str) -> Record | None:
    return tx.execute(select(tokens).where(tokens.c.digest == hashed, _is_live())).first()


def _live_digests(tx: Transaction) -> set[str]:
    return set(tx.execute(select(tokens.c.digest).where(_is_live())).scalars())


def _unknown() -> RefusedError:
    return RefusedError(
        HTTPStatus.UNAUTHORIZED,
        "The hub does not know this token: it is wrong, spent, expired or revoked. "
        "An admin can make one with `agent token`.",
    )


class Gate:
    """Remembers good tokens. Revoking one also ends the polls, streams and shells that use it."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._known: dict[str, Record] = {}
        self._requests: dict[asyncio.Task[Any], str] = {}

    async def identify(self, token: str) -> Caller:
        hashed = digest(token)
        row = self._known.get(hashed) or await self._db.read(_find, hashed)
        if row is None or (row.expires_at and row.expires_at < time.time()):
            raise _unknown()
        if row.role != Role.JOIN:  # which its own request spends
            self._known[hashed] = row
        return Caller(row.name, Role(row.role), repositories=tuple(row.repositories or ()))

    @contextmanager
    def serving(self, token: str) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._requests[task] = digest(token)
        try:
            yield
        finally:
            del self._requests[task]

    async def sweep(self) -> None:
        if known := set(self._known):
            gone = known - await self._db.read(_live_digests)
            self._known = {hashed: row for hashed, row in self._known.items() if hashed not in gone}
            for task, hashed in self._requests.items():
                if hashed in gone and task is not asyncio.current_task():
                    task.cancel()

    async def run(self) -> None:
        with self._db.signals.watch(signals.TOKENS) as changed:
            while True:
                await wait(changed, RECHECK_SECONDS)
                changed.clear()
                with suppress(UnreachableError):
                    await self.sweep()
