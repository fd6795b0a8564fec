"""GitHub's real runner on the test bed's engine, with a stand-in for GitHub itself."""

from contextlib import ExitStack, closing

import pytest

from tests.support.fleet import DEBIAN, FINAL, Agent, until
from tests.support.github_runner import runner_folder
from tests.support.github_server import serving_on_a_thread
from tests.support.hosts import amd_host


@pytest.fixture(scope="module")
def github(engine):
    with serving_on_a_thread(engine) as github:
        yield github


def github_agent(folder, github, cards=1, **settings):
    """Not started. Each profile's name must be new to `github`, unless its last hub has stopped."""
    agent = Agent(folder, containers={"default_image": DEBIAN, "network": "bridge"})
    agent.configure(
        github=github.settings(folder), runner={"folder": runner_folder(folder / "runner")}
    )
    agent.configure(**settings)
    amd_host(agent.root, cards)
    return agent


@pytest.fixture
def new_agent(github, tmp_path_factory):
    with ExitStack() as stack:

        def make(**settings):
            agent = github_agent(tmp_path_factory.mktemp("agent"), github, **settings)
            return stack.enter_context(closing(agent))

        yield make


def record_of(agent, job, *states):
    """The hub's record of one of GitHub's jobs, once it is in one of `states`, or has ended."""

    def reached():
        found = [row for row in agent.json("jobs") if row["name"] == job.name]
        return found and found[-1]["state"] in (states or FINAL) and found[-1]

    return until(reached, f"'{job.name}' to be {' or '.join(states or FINAL)}", seconds=120)
