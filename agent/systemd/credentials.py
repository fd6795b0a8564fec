"""Secrets that arrive as files in $CREDENTIALS_DIRECTORY. Each takes the place of a setting."""

import os
from pathlib import Path

from pydantic import ValidationError

from agent.config import Hub, Settings
from agent.protocol.errors import UsageError

# The [hub] setting that each one gives.
CREDENTIALS = {
    "token": "token_file",
    "database": "database",
    "tls.key": "tls_key",
    "secrets.key": "key_file",
}


def with_credentials(settings: Settings) -> Settings:
    """A blank one counts as absent, since that is how a unit makes a credential optional."""
    if not (folder := os.environ.get("CREDENTIALS_DIRECTORY")):
        return settings
    hub = settings.hub
    for name, key in CREDENTIALS.items():
        file = Path(folder, name)
        try:
            if file.exists() and (text := file.read_text("utf-8-sig", "replace").strip()):
                hub = Hub.model_validate(dict(hub) | {key: text if key == "database" else file})
        except OSError as error:
            raise UsageError(f"Cannot read the credential {file}: {error.strerror}.") from None
        except ValidationError as error:  # whose own text would show the password
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"The credential '{name}' is wrong: {cause}.") from None
    return settings.model_copy(update={"hub": hub})
