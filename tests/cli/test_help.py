"""Help, the version, and completion in real shells."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from agent import __version__
from agent.cli.main import agent
from tests.support.fleet import AGENT


def commands(command=agent, path=("agent",)):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


COMMANDS = dict(commands())


def run(*command, home):
    env = {"PATH": f"{Path(AGENT).parent}:{os.environ['PATH']}", "HOME": str(home), "TERM": "xterm"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_each_command_has_examples_that_it_would_accept(path):
    help = COMMANDS[path].get_help(click.Context(COMMANDS[path], terminal_width=80))
    examples = re.search(r"Examples?:\n((?: +\S.*\n)+)", help)
    assert examples, "it has no example"
    lines = [shlex.split(line, comments=True) for line in examples[1].splitlines()]
    calls = [tuple(words[words.index("agent") :]) for words in lines if "agent" in words]
    assert any(call[: len(path)] == path for call in calls)
    for call in calls:
        named = max((known for known in COMMANDS if call[: len(known)] == known), key=len)
        command = COMMANDS[named]
        assert not isinstance(command, click.Group), f"{call} names no command"
        command.make_parser(click.Context(command)).parse_args(list(call[len(named) :]))


def test_the_version(tmp_path):
    assert run("agent", "--version", home=tmp_path) == f"Fleet Agent, version {__version__}\n"


# Each loads the completion as the manual says, and prints what it offers for the line $1.
SHELLS = {
    "bash": """
        eval "$(_AGENT_COMPLETE=bash_source agent)"
        COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _agent_completion agent; echo "${COMPREPLY[@]}"
    """,
    # zsh completes only in its line editor, so the two functions that show the offers are replaced.
    "zsh": """
        autoload -U compinit; compinit -uD
        eval "$(_AGENT_COMPLETE=zsh_source agent)"
        _describe() { print -l -- ${completions_with_descriptions%%:*} }
        compadd() { print -l -- $completions }
        words=(${=1}); CURRENT=$#words; $_comps[agent]; true
    """,
    "fish": """
        _AGENT_COMPLETE=fish_source agent | source
        complete --do-complete $argv[2] | cut -f1
    """,
}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion(shell, tmp_path):
    for line, offers in {
        "agent sta": ["status"],
        "agent status --w": ["--watch"],
        "agent token create ada --role m": ["metrics"],
    }.items():
        assert run(shell, "-c", SHELLS[shell], shell, line, home=tmp_path).split() == offers
