"""Where an agent keeps its settings and its state. Clients use this to find the daemon."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.protocol.errors import UsageError

SYSTEM_CONFIG = Path("/etc/fleet-agent/config.toml")
SYSTEM_STATE = Path("/var/lib/fleet-agent")
SOCKET = "agent.sock"
TOKEN = "token"
DATABASE = "hub.db"


def default_state_dir() -> Path:
    if os.geteuid() == 0:
        return SYSTEM_STATE
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fleet-agent"


def user_config() -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return home / "fleet-agent/config.toml"


def find_config(given: Path | None) -> Path | None:
    if named := given or os.environ.get("FLEET_CONFIG"):
        return Path(named)
    return next((file for file in (user_config(), SYSTEM_CONFIG) if os.access(file, os.R_OK)), None)


def read_config(file: Path | None) -> dict[str, object]:
    if file is None:
        return {}
    import tomllib

    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. Check --config and FLEET_CONFIG.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file}: this is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).partition(" (at line ")
        line = f":{place.partition(',')[0]}" if place else ""
        raise UsageError(f"{file}{line}: this is not valid TOML: {cause}.") from None


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for a Unix socket that fits the kernel's 108 bytes, however deep its folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
