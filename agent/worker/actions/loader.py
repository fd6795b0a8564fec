"""Finds what a `uses:` step runs."""

from collections.abc import Sequence

from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.builtin import find_builtin
from agent.worker.containers import JobContainers
from agent.worker.invocation import Handler
from agent.worker.site import Site
from agent.workflow.model import RemoteAction, Step, Uses


class Actions:
    def __init__(self, site: Site, containers: JobContainers) -> None:
        self._site = site
        self._containers = containers

    async def prepare(self, steps: Sequence[Step]) -> None:
        """Do the downloads that the steps will need, before the job takes its devices."""

    def prepared(self, uses: Uses) -> Handler | None:
        """The action, if `prepare` has fetched it."""
        return None

    async def load(self, uses: Uses) -> Handler:
        if isinstance(uses, RemoteAction) and (handler := find_builtin(uses)):
            return handler
        raise JobError(f"{uses} is not built in.", Cause.WORKFLOW)
