"""Drives a plan as the hub does: from stored nodes, of which it rewrites only those changed."""

from dataclasses import asdict
from textwrap import dedent

from pydantic import TypeAdapter

from agent.protocol.states import Cause, JobState
from agent.workflow.node import Node, RunContext
from agent.workflow.parse import parse_workflow
from agent.workflow.plan import Plan

NODE = TypeAdapter(Node)
STEPS = "steps: [{run: 'true'}]"


def load(main, **called):
    """`ci.yml`, and a `NAME.yml` for each keyword. `JOB` stands for what every job must have."""
    sources = {"ci": main, **called}
    return {
        f"{name}.yml": parse_workflow(
            dedent(source).replace("JOB", f"runs-on: cpu, {STEPS}").replace("STEPS", STEPS),
            f"{name}.yml",
        )
        for name, source in sources.items()
    }


class StoredRun:
    def __init__(self, workflows, file="ci.yml", **context):
        self.context, self.workflows = RunContext(file=file, **context), workflows
        self.rows = {}
        self._store(Plan.start(self.context, workflows))

    def _store(self, plan):
        self.rows |= {node.number: NODE.dump_json(node) for node in plan.changed}
        self.plan = Plan(self.context, self.workflows, map(NODE.validate_json, self.rows.values()))
        stored = {number: asdict(node) for number, node in self.plan.nodes.items()}
        assert stored == {number: asdict(node) for number, node in plan.nodes.items()}
        self.plan.advance()
        assert not self.plan.changed, "advance stopped short of a fixed point"

    def _advance(self):
        self.plan.advance()
        self._store(self.plan)

    def __getitem__(self, name):
        """The node of that name, or of that number."""
        nodes = self.plan.nodes.values()
        return next(node for node in nodes if name in (node.name, node.number))

    @property
    def states(self):
        return {node.name: node.state for node in self.plan.nodes.values() if node.number}

    @property
    def queued(self):
        return [name for name, state in self.states.items() if state is JobState.QUEUED]

    def contexts(self, name):
        return self.plan.contexts(self[name].number)

    def begin(self, *names):
        for node in map(self.__getitem__, names):
            assert node.state is JobState.QUEUED
            node.state = JobState.RUNNING
            self.plan.changed.add(node)
        self._advance()

    def end(self, name, state, cause=None, outputs=None):
        assert self[name].state in (JobState.QUEUED, JobState.RUNNING)
        self.plan.finish(self[name].number, state, None, cause, outputs)
        self._advance()

    def succeed(self, name, outputs=None):
        self.end(name, JobState.SUCCEEDED, outputs=outputs)

    def fail(self, name):
        self.end(name, JobState.FAILED, Cause.STEP)

    def cancel(self, name):
        self.plan.cancel(self[name].number, "Asked to.")
        self._advance()

    def admit(self, name):
        assert self[name].awaits_group
        self.plan.admit(self[name].number)
        self._advance()
