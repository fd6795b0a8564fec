"""The resident launcher: a `sh` that reads commands from a pipe and starts each step.

A `docker exec` costs 50 ms and this costs 1 ms. The launcher is the container's PID 1, so no step
can kill it, and it reaps orphans as it waits. It runs each step in the foreground, because `sh`
makes background commands ignore SIGINT, and in a session of its own, as `docker exec` would.
This module is the shell text; `sandbox` does the I/O.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from shlex import join, quote

PIPES = "/__fleet"
ENTRYPOINT = ("sh", "-c", f"exec sh -s <{PIPES}/requests 9>{PIPES}/replies")

# A shell reaps orphans only while it waits for a child, so between steps a child does the waiting:
# for the empty line that the next request starts with.
_IDLE = "(read -r _)"

# PID 1 only gets the signals that it has handlers for, and shells install some of their own.
# Making ours no-ops is safe: handlers, unlike ignored signals, do not pass to children.
HELLO = """\
trap : HUP INT QUIT TERM USR1 USR2 ALRM
fleet_setsid=$(command -v setsid)
echo "ready $fleet_setsid" >&9
"""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Shells refuse to set these, or give them a meaning of their own.
_SHELL_VARIABLES = re.compile(
    r"_|fleet_\w+|IFS|OPTIND|OPTERR|PS[1-4]|PWD|OLDPWD|SHLVL|PPID|E?UID|GROUPS|LINENO|S?RANDOM"
    r"|SECONDS|EPOCH\w+|HISTCMD|FUNCNAME|DIRSTACK|SHELLOPTS|POSIXLY_CORRECT|BASH(?!_ENV$)\w*"
)


@dataclass(frozen=True)
class Process:
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str] = field(default_factory=dict)  # on top of the image's


def can_export(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _SHELL_VARIABLES.fullmatch(name)


def is_reply(line: str) -> bool:
    return bool(re.fullmatch(r"ready .*|(pid|exit) [0-9]+", line))


def request(process: Process, *, stdin: str | None, stdout: str, stderr: str) -> str:
    """Start `process` on the named pipes. The replies are `pid N`, then `exit N`.

    Only built-ins see the variables, so their values are in no argv.
    """
    source = f"{PIPES}/{stdin}" if stdin else "/dev/null"
    variables = " ".join(f"{name}={quote(value)}" for name, value in process.env.items())
    no_folder = quote(f"The working directory {process.cwd} is missing, or closed to this user.")
    return f"""
(
exec <{source} >{PIPES}/{stdout} 2>{PIPES}/{stderr}
read -r fleet_pid fleet_rest </proc/self/stat
echo "pid $fleet_pid" >&9
exec 9>&-
cd -- {quote(process.cwd)} 2>/dev/null || {{ printf '%s\\n' {no_folder} >&2; exit 126; }}
unset OLDPWD SHLVL
{variables and "export " + variables}
{_look_for(process.argv[0])}
exec "$fleet_setsid" {join(process.argv)}
)
echo "exit $?" >&9; {_IDLE}
"""


def _look_for(program: str) -> str:
    """Otherwise the complaint would be `setsid`'s, which no workflow mentions."""
    if "/" in program:
        return ""
    missing = quote(f"There is no '{program}' on the job's PATH. Does its image have one?")
    return (
        f"command -v {quote(program)} >/dev/null || {{ printf '%s\\n' {missing} >&2; exit 127; }}"
    )


# Arguments: a session id or `all`; a first signal; the tenths of a second after it and after TERM.
# What `sh` started with `&` ignores INT, so there is no point in waiting for it to react.
STOP = r"""
scope=$1
find_members() {
    members= listening=
    for stat in /proc/[0-9]*/stat; do
        read -r line <"$stat" || continue
        pid=${line%% *}
        set -- ${line##*) }
        [ "$pid" != 1 ] && [ "$4" != $$ ] && [ "$1" != Z ] || continue
        [ "$scope" = all ] || [ "$scope" = "$4" ] || continue
        members="$members $pid"
        [ "$pid" != "$scope" ] && [ $((${31} & 2)) != 0 ] || listening=yes
    done
    [ -n "$members" ]
}
escalate() {
    find_members || exit 0
    kill -s "$1" $members
    kill -s CONT $members
    tenths=$2
    while [ "$tenths" -gt 0 ] && find_members && [ "$1$listening" != INT ]; do
        sleep 0.1
        tenths=$((tenths - 1))
    done
}
escalate "$2" "$3"
escalate TERM "$4"
for _ in 1 2 3 4 5; do escalate KILL 2; done
"""
