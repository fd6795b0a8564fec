"""Short ways to write a workflow in a test, and to see what is wrong with it."""

from textwrap import dedent, indent

import pytest

from agent.workflow.parse import parse_workflow
from agent.workflow.problems import WorkflowError


def with_job(body):
    """A workflow with the one job `test`, whose body starts at line 4, column 5."""
    return "on: push\njobs:\n  test:\n" + indent(dedent(body).strip("\n"), "    ") + "\n"


def parse_job(body):
    return parse_workflow(with_job(body), "ci.yml").jobs["test"]


def errors_of(source, parse=parse_workflow):
    with pytest.raises(WorkflowError) as caught:
        parse(source, "ci.yml")
    return str(caught.value).splitlines()
