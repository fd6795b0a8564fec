"""These tests use the installed `agent` command and the test bed's engine."""

from contextlib import ExitStack, closing

import pytest

from tests.support.fleet import Agent
from tests.support.hosts import amd_host


@pytest.fixture
def new_agent(engine, tmp_path_factory):
    """Makes agents with settings of the test's own. Their daemons are not started."""
    with ExitStack() as stack:

        def make(**settings):
            return stack.enter_context(closing(Agent(tmp_path_factory.mktemp("agent"), **settings)))

        yield make


@pytest.fixture(scope="module")
def shared_agent(engine, tmp_path_factory, request):
    """A module's `SETTINGS` are added to the usual ones."""
    settings = getattr(request.module, "SETTINGS", {})
    with closing(Agent(tmp_path_factory.mktemp("agent"), **settings)) as agent:
        amd_host(agent.root)
        yield agent.start()


@pytest.fixture
def agent(shared_agent, tmp_path):
    """A daemon with two simulated W7900s, which a module's tests share, and an empty project."""
    shared_agent.project = tmp_path / "project"
    shared_agent.project.mkdir()
    yield shared_agent
    if list(shared_agent.state.glob("jobs/*")):
        shared_agent.cancel_all()
