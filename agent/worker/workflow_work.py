"""The work of a workflow job: our own executor runs its steps."""

import json

from agent.containers.cgroup import MemoryGauge
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import JobError
from agent.protocol.messages import Lease
from agent.protocol.states import Cause
from agent.worker.actions.loader import Actions
from agent.worker.containers import JobContainers
from agent.worker.deadlines import Deadlines
from agent.worker.debug.halts import Halts
from agent.worker.ledger import Ledger
from agent.worker.site import Site
from agent.worker.steps import StepRunner
from agent.worker.variables import EVENT_FILE
from agent.worker.work import Findings
from agent.workflow.model import Defaults, Job, Workflow
from agent.workflow.parse import parse_workflow
from agent.workflow.sections import evaluate_container, evaluate_services

MAX_OUTPUT_BYTES = 1 << 20


class WorkflowWork:
    is_heard = True
    _workflow: Workflow
    _job: Job
    _actions: Actions

    def __init__(self, site: Site, deadlines: Deadlines, halts: Halts) -> None:
        self.memory = MemoryGauge()
        self._site = site
        self._deadlines = deadlines
        self._halts = halts
        self._ledger = Ledger(site, deadlines)
        self._containers = JobContainers(site)
        self._outputs: dict[str, str] = {}

    @property
    def sandbox(self) -> Sandbox:
        return self._containers.sandbox

    async def fetch(self) -> None:
        site, ledger, assignment = self._site, self._ledger, self._site.assignment
        self._workflow = parse_workflow(assignment.source, assignment.file)
        job = self._workflow.jobs[assignment.key]
        assert isinstance(job, Job)
        if job.unsupported:
            raise JobError("\n".join(map(str, job.unsupported)), Cause.WORKFLOW)
        for env in filter(None, (self._workflow.env, job.env)):
            ledger.env |= env.strings(ledger.scope(ledger.top))

        event = json.dumps(assignment.contexts["github"].get("event", {}), indent=2)
        site.folder.create_step_file(EVENT_FILE, event.encode())
        self._job, self._actions = job, Actions(site, self._containers)
        scope = ledger.scope(ledger.top)
        await self._containers.prepare(
            evaluate_container(job.container, scope), evaluate_services(job.services, scope)
        )
        await self._actions.prepare(job.steps)

    async def start(self, lease: Lease) -> None:
        self._ledger.job |= await self._containers.start(lease)
        self.memory = await self.sandbox.gauge()

    async def run(self) -> JobError | None:
        steps = StepRunner(
            self._site,
            self._containers,
            self._actions,
            self._ledger,
            self._deadlines,
            self._halts,
            self.memory,
            _defaults(self._workflow, self._job),
        )
        await steps.run(self._job.steps)
        await self._halts.if_wanted()
        self._collect_outputs()
        return self._ledger.top.failure

    def findings(self) -> Findings:
        return Findings(self._outputs, self._ledger.annotations, self._ledger.summary)

    async def remove(self, gently: bool) -> None:
        await self._containers.remove(gently)

    def _collect_outputs(self) -> None:
        scope = self._ledger.scope(self._ledger.top)
        for name, template in self._job.outputs.items():
            if self._site.log.masker.reveals(value := template.text(scope)):
                self._site.log.warning(f"The output '{name}' is left out: it holds a secret.")
            else:
                self._outputs[name] = value
        if (size := sum(map(len, self._outputs.values()))) > MAX_OUTPUT_BYTES:
            self._outputs.clear()
            raise JobError(
                f"The job's outputs hold {size:,} bytes, and the limit is {MAX_OUTPUT_BYTES:,}. "
                "Pass large values as an artifact.",
                Cause.WORKFLOW,
            )


def _defaults(workflow: Workflow, job: Job) -> Defaults:
    return Defaults(
        *(own or shared for own, shared in zip(job.defaults, workflow.defaults, strict=True))
    )
