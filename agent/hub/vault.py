"""Keeps a run's secrets encrypted while they are in the database."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from agent.protocol.errors import UsageError


def _create_key(file: Path) -> None:
    """Whole or not at all, since another hub may be starting with the same file."""
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
        draft.write(Fernet.generate_key())
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, file)


class Vault:
    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        try:
            if not key_file.exists():
                _create_key(key_file)
            key = key_file.read_bytes().strip()
            self._cipher = Fernet(key)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot use {key_file} as the hub's key: {error}") from None
        self.fingerprint = hashlib.sha256(key).hexdigest()

    def encrypt(self, data: bytes) -> bytes:
        return self._cipher.encrypt(data)

    def decrypt(self, sealed: bytes) -> bytes:
        return self._cipher.decrypt(sealed)

    def seal(self, secrets: Mapping[str, str]) -> bytes | None:
        return self.encrypt(json.dumps(secrets).encode()) if secrets else None

    def open(self, sealed: bytes | None) -> dict[str, str]:
        try:
            return dict(json.loads(self.decrypt(sealed))) if sealed else {}
        except InvalidToken:
            raise UsageError(
                f"the run's secrets were not sealed with {self._key_file}. "
                "Give every hub the same key file, and run it again."
            ) from None
