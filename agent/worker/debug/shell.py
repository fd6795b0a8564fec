"""What a person's shell starts with. Pure."""

import re
from shlex import join, quote
from typing import get_args

from agent.containers.launcher import PIPES
from agent.protocol.errors import UsageError
from agent.protocol.messages import Action
from agent.worker.debug.halts import Hold, Scene

MAX_SCRIPT_LINES = 10


def banner(job: str, scene: Scene, hold: Hold | None, withheld: list[str]) -> str:
    if hold is None:
        lines = [f"Job {job} is running step '{scene.title}', and goes on while you are here."]
    else:
        lines = [f"Job {job} is halted {hold.why}."]
    if script := scene.script:
        text = script.text.strip("\n").splitlines()
        lines += [f"  | {line}" for line in text[:MAX_SCRIPT_LINES]]
        lines += [f"  | ... {len(text) - MAX_SCRIPT_LINES} more lines"] * (
            len(text) > MAX_SCRIPT_LINES
        )
        lines.append(f"Run it with: {join(script.argv)}")
    if withheld:
        hold_secrets = "may hold secrets (halt.secrets)" if scene.private else "hold secrets"
        lines.append(f"Left out, as they {hold_secrets}: {', '.join(withheld)}")
    actions = ["retry"] * hold.failed + ["continue", "extend"] if hold else ["halt"]
    return "\n".join([*lines, "Then: " + " | ".join(f"agent {a}" for a in [*actions, "cancel"])])


def startup_file(job: str, name: str, scene: Scene) -> str:
    """`agent` is a function, so the step's PATH stays as it was. It talks over named pipes."""
    rerun = quote(join(scene.script.argv)) if scene.script else "''"
    return f"""\
[ "${{ENV-}}" != {PIPES}/{name}.rc ] || unset ENV
agent() (
    printf '%s\\n' "$*" >{PIPES}/{name}.ask &&
        IFS= read -r answer <{PIPES}/{name}.answer &&
        printf '%s\\n' "${{answer#?}}" &&
        [ "${{answer#+}}" != "$answer" ]
)
if [ -n "${{BASH_VERSION-}}" ]; then
    PS1='[{job}] \\W \\$ '
    HISTFILE=
    history -s {rerun}
else
    PS1='[{job}] ${{PWD##*/}} $ '
fi
"""


def farewell(job: str, hold: Hold) -> str:
    return f"Job {job} stays halted for {hold.time_left()}. To go on now: agent continue {job}"


def parse_action(line: str) -> tuple[Action, float | None]:
    """What was typed after `agent`. The job's id may be given, as it is outside."""
    match = re.fullmatch(
        r"(\w+)(?: [\d.]+)?(?: (?:--minutes[ =]|-m ?)(\d{1,5}))?\s*", line, re.ASCII
    )
    for action in get_args(Action):
        if match and match[1] == action:
            return action, float(match[2]) if match[2] else None
    raise UsageError("In a job: agent continue | retry | extend [--minutes N] | halt | cancel")
