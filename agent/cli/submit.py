"""Hands a run to the hub, which says what else it needs from the working tree."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Self

from agent.cli.client import Client
from agent.cli.text import Json, require_utf8
from agent.git.facts import Checkout, describe
from agent.protocol.errors import AgentError, UsageError

MAX_FILE_BYTES = 4 << 20  # the hub has a tighter limit for workflows, and says so
_HINTS = ("Cancelling. Press Ctrl-C again to force.", "Stopping now. Press Ctrl-C again to leave.")


def current_checkout() -> Checkout:
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        raise UsageError("The current folder has been removed. Change to another.") from None
    return describe(folder)


def workflow_files(file: Path, root: Path) -> Json:
    """A workflow in the repository goes by its path from the root, as it does on GitHub."""
    if not os.path.exists(file):
        from difflib import get_close_matches  # only a failing command pays for this import

        known = {path.name: path for path in root.glob(".github/workflows/*.y*ml")}
        close = get_close_matches(file.name, known, n=1)
        hint = f" Did you mean '{os.path.relpath(known[close[0]])}'?" if close else ""
        raise UsageError(f"{file}: there is no such file.{hint}")
    absolute = file.parent.resolve() / file.name
    name = str(absolute.relative_to(root) if absolute.is_relative_to(root) else file)
    return {"file": name, "files": {name: _read(file)}}


def read_payload(file: Path) -> Json:
    try:
        payload = json.loads(_read(file))
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        found = repr(rest) if rest else "the end"
        raise UsageError(
            f"{file}:{error.lineno}: this is not valid JSON: {error.msg}, at {found}."
            " JSON allows no comments or trailing commas."
        ) from None
    except RecursionError:
        raise UsageError(f"{file}: the payload is nested too deeply.") from None
    if not isinstance(payload, dict):
        raise UsageError(f"{file}: an event's payload must be a JSON object.")
    return payload


class Submission:
    """While it is open, Ctrl-C cancels the run and lets its log go on. The third one leaves."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._run: str | None = None
        self._is_asking = False  # the hub may have started a run whose id we do not know yet
        self._interrupts = 0

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM)
        self._handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):  # the log has nowhere to go
            self._cancel()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def send(self, request: Json, checkout: Checkout) -> Json:
        require_utf8(request)
        shown_root = os.fsencode(checkout.root).decode(errors="replace")
        request = request | {"checkout": checkout._replace(root=shown_root)._asdict()}
        while missing := (answer := self._ask(request)).get("missing"):
            for name, caller in missing["files"].items():
                request["files"][name] = _read_called(Path(checkout.root), name, caller)
            if wanted := missing["snapshot"]:
                request["snapshot"] = _upload_snapshot(self._client, checkout, **wanted)
        return answer

    def _ask(self, request: Json) -> Json:
        self._is_asking = True
        answer: Json = self._client.call("POST", "/runs", request)
        self._run = answer.get("run")
        self._is_asking = False
        if self._interrupts:
            self._cancel()
            self._cancel()  # nothing has been done that an `if: always()` job should undo
            raise KeyboardInterrupt
        return answer

    def _on_signal(self, *_: object) -> None:
        self._interrupts += 1
        if self._run and self._interrupts <= len(_HINTS):
            os.write(2, f"\n{_HINTS[self._interrupts - 1]}\n".encode())
            self._cancel()
        elif not self._is_asking or self._interrupts > 1:
            raise KeyboardInterrupt

    def _cancel(self) -> None:
        if self._run:
            with suppress(AgentError):
                self._client.call("POST", f"/jobs/{self._run}/cancel")


def _upload_snapshot(client: Client, checkout: Checkout, depth: int, submodules: bool) -> str:
    import tempfile

    from agent.git.snapshot import write_snapshot

    with tempfile.TemporaryFile() as archive:
        write_snapshot(checkout, archive, depth=depth, submodules=submodules)
        archive.seek(0)
        return str(client.call("POST", "/snapshots", archive)["snapshot"])


def _read_called(root: Path, name: str, caller: str) -> str:
    """The hub names the file, so it gets only a workflow of this repository."""
    file = Path(os.path.abspath(root / name))
    if not (
        file.is_relative_to(root) and file.suffix.lower() in (".yml", ".yaml") and file.is_file()
    ):
        raise UsageError(f"{caller}: there is no workflow './{name}' in {root}.")
    return _read(file)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{file}: the file is over {MAX_FILE_BYTES >> 20} MiB.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file}: the file cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file}: this is not UTF-8 text. Save it as UTF-8.") from None
