"""The `agent` command."""

import gc
import sys
from importlib import import_module

import click

from agent import __version__
from agent.cli.options import config_option
from agent.cli.streams import usable_streams
from agent.cli.text import printable
from agent.protocol.errors import AgentError, did_you_mean

# Each command's module is imported when it is needed. `--help` lists them in this order.
COMMANDS = {
    "run": "run:run",
    "exec": "run:execute",
    "lint": "lint:lint",
    "status": "status:status",
    "jobs": "jobs:jobs",
    "logs": "jobs:logs",
    "cancel": "jobs:cancel",
    "artifacts": "artifacts:artifacts",
    "attach": "attach:attach",
    "halt": "halts:halt",
    "continue": "halts:resume",
    "retry": "halts:retry",
    "extend": "halts:extend",
    "cp": "copy:copy",
    "sessions": "halts:sessions",
    "serve": "serve:serve",
    "hub": "serve:hub",
    "token": "tokens:token",
    "join": "join:join",
    "login": "join:login",
    "doctor": "doctor:doctor",
    "drain": "operate:drain",
    "undrain": "operate:undrain",
    "quarantine": "devices:quarantine",
    "release": "devices:release",
    "forget": "operate:forget",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"There is no command '{cmd_name}'.{did_you_mean(cmd_name, COMMANDS)}")
        module, _, name = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"agent.cli.{module}"), name)
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="Fleet Agent")
@config_option
def agent() -> None:
    """A self-hosted CI runner for TPU, AMD and NVIDIA hosts.

    \b
    Example:
      agent run .github/workflows/test.yml

    \b
    For completion, add this to ~/.bashrc; zsh and fish have zsh_source and fish_source:
      eval "$(_AGENT_COMPLETE=bash_source agent)"
    """


def main() -> None:
    # Imports, and a large fleet's open polls, make many objects and little garbage.
    gc.set_threshold(50_000, 10, 100)
    try:
        with usable_streams():
            agent()
    except AgentError as error:
        click.echo(printable(str(error), keep="\n"), err=True)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # spares the interpreter a last collection on its way out
