"""How a `run:` step's `shell` becomes a command line."""

import shlex
from typing import NamedTuple

from agent.protocol.errors import JobError
from agent.protocol.states import Cause

_SCRIPT = "{0}"
_NAMED = {
    "bash": "bash --noprofile --norc -e -o pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python {0}",
    "pwsh": "pwsh -command \". '{0}'\"",
}
_SUFFIXES = {"bash": ".sh", "sh": ".sh", "python": ".py", "pwsh": ".ps1"}
_PWSH = (
    "$ErrorActionPreference = 'stop'\n{}\n"
    "if ((Test-Path -LiteralPath variable:\\LASTEXITCODE)) {{ exit $LASTEXITCODE }}"
)


class Shell(NamedTuple):
    words: list[str]

    @property
    def suffix(self) -> str:
        return _SUFFIXES.get(self.words[0], "")

    def script(self, text: str) -> str:
        return _PWSH.format(text) if self.words[0] == "pwsh" else text

    def argv(self, path: str) -> list[str]:
        return [word.replace(_SCRIPT, path) for word in self.words]


def default_shell(has_bash: bool) -> Shell:
    """Unlike `shell: bash`, this has no `pipefail`, as on GitHub."""
    return Shell(["bash" if has_bash else "sh", "-e", _SCRIPT])


def named_shell(name: str) -> Shell:
    line = _NAMED.get(name.strip().lower(), name)
    if name.strip().lower() in ("cmd", "powershell"):
        raise JobError(f"`shell: {name}` needs Windows, and jobs run on Linux.", Cause.WORKFLOW)
    if _SCRIPT not in line:
        raise JobError(
            f"`shell: {name}` is not one of {', '.join(_NAMED)}. "
            f"For another program, say where the script goes: `shell: {name} {_SCRIPT}`.",
            Cause.WORKFLOW,
        )
    try:
        return Shell(shlex.split(line))
    except ValueError as error:
        raise JobError(f"`shell: {name}` cannot be read: {error}.", Cause.WORKFLOW) from None
