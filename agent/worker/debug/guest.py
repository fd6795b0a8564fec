"""One person's shell or command in the job's container."""

import asyncio
import json
import os
from collections.abc import Coroutine
from contextlib import ExitStack, closing, suppress
from typing import Any

import aiohttp

from agent.containers.execs import Exec
from agent.containers.fifo import Fifo
from agent.containers.launcher import PIPES, Process
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import AgentError, UsageError
from agent.protocol.messages import Session
from agent.protocol.sessions import Tag, tagged
from agent.worker.debug import shell
from agent.worker.debug.halts import Halts, Scene
from agent.worker.site import Site

Ending = dict[str, object]  # the JSON of Tag.EXIT


class Guest:
    def __init__(
        self, site: Site, halts: Halts, session: Session, link: aiohttp.ClientWebSocketResponse
    ) -> None:
        self.is_shell = session.request.argv is None
        self.gone = asyncio.Event()
        self._site = site
        self._halts = halts
        self._session = session
        self._link = link
        self._ending: asyncio.Future[Ending] = asyncio.Future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_done = False  # the person closed their shell

    def dismiss(self, ending: Ending) -> None:
        if not self._ending.done():
            self._ending.set_result(ending)

    def tell(self, text: str) -> None:
        self._spawn(self._send(Tag.NOTICE, text.encode()))

    async def stay(self, sandbox: Sandbox, scene: Scene, bash: str) -> Ending:
        request, user = self._session.request, self._session.user
        self._site.log.note(f"{user} connected ({request.purpose}).")
        self._halts.arrive(user)
        try:
            with ExitStack() as files:
                process = self._process(sandbox, scene, bash, files)
                async with sandbox.visit(process, request.size) as running:
                    await self._send(Tag.READY)
                    self._spawn(self._inward(running))
                    self._spawn(self._outward(running))
                    try:
                        ending = await self._ending
                    finally:
                        for task in self._tasks:
                            task.cancel()
                        await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            self._halts.leave(for_good=self._is_done)
            self.gone.set()
        if self._is_done and request.size and (hold := self._halts.hold):
            ending["message"] = shell.farewell(self._site.assignment.job, hold)
        return ending

    def _process(self, sandbox: Sandbox, scene: Scene, bash: str, files: ExitStack) -> Process:
        site, request, job = self._site, self._session.request, self._site.assignment.job
        suspect = {} if site.settings.halt.secrets else scene.env
        withheld = sorted(
            name
            for name, value in suspect.items()
            if name in scene.private or site.log.masker.reveals(value)
        )
        env = {name: value for name, value in scene.env.items() if name not in withheld}
        # The step may have failed for lack of its very folder.
        missing = scene.cwd.startswith(f"{site.workspace}/") and not site.folder.has(scene.cwd)
        cwd = site.workspace if missing else scene.cwd
        if not request.size:
            return Process(request.argv or [bash or "sh"], cwd, env)
        env["TERM"] = request.term
        if request.argv:
            return Process(request.argv, cwd, env)

        self.tell(site.log.masked(shell.banner(job, scene, self._halts.hold, withheld)))
        name = self._session.id
        (startup := sandbox.pipes / f"{name}.rc").write_text(shell.startup_file(job, name, scene))
        startup.chmod(0o644)
        asked, answers = (
            files.enter_context(closing(Fifo(sandbox.pipes / f"{name}.{end}", os.O_RDWR)))
            for end in ("ask", "answer")
        )
        self._spawn(self._obey(asked, answers))
        if bash:
            return Process([bash, "--rcfile", f"{PIPES}/{startup.name}", "-i"], cwd, env)
        return Process(["sh", "-i"], cwd, env | {"ENV": f"{PIPES}/{startup.name}"})

    async def _inward(self, running: Exec) -> None:
        async for message in self._link:
            if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
                break
            tag, data = message.data[0], message.data[1:]
            self._halts.activity()
            if tag == Tag.RESIZE:
                await running.resize(tuple(json.loads(data)))
            elif tag == Tag.END_OF_INPUT or data:
                await running.send(data)
        self.dismiss({})  # the link has dropped

    async def _outward(self, running: Exec) -> None:
        async for is_error, data in running.output():
            self._halts.activity()
            await self._send(Tag.ERRORS if is_error else Tag.DATA, data)
        status = await running.status()
        self._is_done = self.is_shell
        self.dismiss({"status": status})

    async def _obey(self, asked: Fifo, answers: Fifo) -> None:
        """Serves the shell's `agent` function."""
        async for line in asked.chunks():
            try:
                action, minutes = shell.parse_action(line[:200].decode(errors="replace"))
                answer = "+" + self._halts.act(action, self._session.user, minutes)
                if action in ("continue", "retry"):
                    continue  # the shell is about to be closed, with that answer
            except UsageError as error:
                answer = f"-{error}"
            await answers.write(f"{answer}\n".encode())

    async def _send(self, tag: Tag, data: bytes = b"") -> None:
        with suppress(ConnectionError):  # `_inward` sees it too
            await self._link.send_bytes(tagged(tag, data))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.dismiss({"status": AgentError.exit_status, "error": str(error)})

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
