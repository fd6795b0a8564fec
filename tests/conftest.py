"""What every test shares: the Hypothesis profile, the engine, PostgreSQL, and no skips in CI."""

import os
from contextlib import closing

import docker
import pytest
from hypothesis import HealthCheck, settings

from tests.support.postgres import postgres  # noqa: F401

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def engine():
    """A client of the test bed's engine, which parallel tests share. Never the machine's own."""
    if "TESTBED_GROUP" not in os.environ:
        pytest.fail(
            "This test needs the test bed. Run `make test ARGS=PATH`, "
            "or `scripts/testbed .venv/bin/pytest PATH`.",
            pytrace=False,
        )
    with closing(docker.from_env(version="auto")) as client:
        yield client


class ForbidSkips:
    """Fails a run that skipped anything. xdist passes its workers' reports on to these hooks."""

    def __init__(self):
        self.skipped = set()

    def pytest_collectreport(self, report):
        if report.skipped:
            self.skipped.add(report.nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            self.skipped.add(report.nodeid)

    def pytest_sessionfinish(self, session):
        if self.skipped and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for name in sorted(self.skipped):
            terminalreporter.line(f"FAILED {name} - skipped, which CI=true forbids", red=True)


def pytest_configure(config):
    if os.environ.get("CI") == "true":
        config.pluginmanager.register(ForbidSkips())
