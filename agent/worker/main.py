"""A worker's life: take an assignment, run it, clean up, and leave a result for the daemon."""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack

from agent import uplink
from agent.config import Settings
from agent.containers.engine import Engine
from agent.protocol.errors import AgentError
from agent.protocol.messages import Assignment, Result
from agent.protocol.states import Cause
from agent.worker.control import Control
from agent.worker.folder import JobFolder, write_whole
from agent.worker.job import JobRun
from agent.worker.masking import Masker
from agent.worker.site import Site
from agent.worker.spool import Spool


async def work(folder: JobFolder, listener: socket.socket, settings: Settings) -> None:
    control = Control()
    await control.listen(listener)
    first = await control.instructions.get()
    if first is None or first.assignment is None:
        return  # the daemon died before it could tell us
    try:
        result = await _run(first.assignment, folder, control, settings)
    except AgentError as error:
        result = Result.failure(Cause.HOST_LOST, str(error))
    write_whole(folder.result, result.model_dump_json())


async def _run(
    assignment: Assignment, folder: JobFolder, control: Control, settings: Settings
) -> Result:
    masker = Masker(assignment.secrets.values())
    async with AsyncExitStack() as stack:
        job = JobRun(
            Site(
                assignment=assignment,
                settings=settings,
                folder=folder,
                log=Spool(folder.log, masker, settings.jobs.max_log_size, control.spool_grew),
                engine=Engine.connect(),
                hub=await stack.enter_async_context(uplink.connect(settings)),
                report=control.report,
            )
        )
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM,
            job.deadlines.interrupt,
            Cause.HOST_LOST,
            "the host is shutting down",
            True,
        )
        stack.callback(asyncio.create_task(_obey(control, job)).cancel)
        return await job.run()


async def _obey(control: Control, job: JobRun) -> None:
    while True:
        if (instruction := await control.instructions.get()) is None:
            continue
        if instruction.lease:
            job.grant(instruction.lease)
        if instruction.session:
            job.sessions.open(instruction.session)
        if cancel := instruction.cancel:
            job.deadlines.interrupt(cancel.cause, cancel.reason, force=cancel.count > 1)
