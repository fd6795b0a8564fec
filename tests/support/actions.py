"""Small actions, written as data."""

import json

from tests.support.fleet import git, make_repository

CHECKOUT = {"uses": "actions/checkout@v4"}


def action(runs, folder=".", **keys):
    """Its files, by name."""
    return {f"{folder}/action.yml": json.dumps({"name": "Test", "runs": runs, **keys}, indent=1)}


def composite(steps, **keys):
    """A step that is a string is a script."""
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    steps = [{"shell": "sh"} | step if "run" in step else step for step in steps]
    return action({"using": "composite", "steps": steps}, **keys)


def publish(agent, repository, files):
    """Commit to a repository in the agent's folder `server`, and move its tag v1 there."""
    folder = make_repository(agent.folder / "server" / repository, files)
    git(folder, "tag", "--force", "v1")
    return folder


def said(log):
    """The lines that start with '> ', without it."""
    return [line[2:] for line in log.splitlines() if line.startswith("> ")]
