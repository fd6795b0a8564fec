"""What a connector keeps across restarts. Much of it is credentials, so all of it is encrypted."""

from typing import TypeVar

from pydantic import BaseModel
from sqlalchemy import delete, insert, select, update

from agent.hub.store.database import Transaction
from agent.hub.store.forge_schema import forge_state
from agent.hub.vault import Vault

M = TypeVar("M", bound=BaseModel)


class State:
    """Each method takes a transaction, so that a record can change along with the run it is for."""

    def __init__(self, forge: str, vault: Vault) -> None:
        self._forge = forge
        self._vault = vault

    def get(self, tx: Transaction, key: str, model: type[M]) -> M | None:
        query = select(forge_state.c.value).filter_by(forge=self._forge, key=key)
        sealed = tx.execute(query).scalar()
        return model.model_validate_json(self._vault.decrypt(sealed)) if sealed else None

    def under(self, tx: Transaction, prefix: str, model: type[M]) -> dict[str, M]:
        """By the rest of their keys."""
        query = select(forge_state).filter_by(forge=self._forge)
        rows = tx.execute(query.where(forge_state.c.key.startswith(prefix, autoescape=True)))
        return {
            row.key[len(prefix) :]: model.model_validate_json(self._vault.decrypt(row.value))
            for row in rows
        }

    def put(self, tx: Transaction, key: str, value: BaseModel) -> None:
        place = {"forge": self._forge, "key": key}
        sealed = self._vault.encrypt(value.model_dump_json().encode())
        if not tx.execute(update(forge_state).filter_by(**place).values(value=sealed)).rowcount:
            tx.execute(insert(forge_state).values(**place, value=sealed))

    def remove(self, tx: Transaction, key: str) -> None:
        tx.execute(delete(forge_state).filter_by(forge=self._forge, key=key))
