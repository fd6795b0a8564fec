"""The worker's end of sessions. Each dials the hub, so the host needs no inbound port."""

import asyncio
import json
from contextlib import suppress

import aiohttp

from agent.containers.launcher import Process
from agent.containers.sandbox import Sandbox
from agent.protocol.errors import AgentError, UsageError
from agent.protocol.messages import Session
from agent.protocol.sessions import Tag, tagged
from agent.worker.debug.guest import Ending, Guest
from agent.worker.debug.halts import Halts, Verdict
from agent.worker.site import Site
from agent.worker.work import Work

MAX_GUESTS = 64
PARTING_SECONDS = 2


class Sessions:
    def __init__(self, site: Site, work: Work, halts: Halts) -> None:
        self._site = site
        self._work = work
        self._halts = halts
        self._tasks: set[asyncio.Task[None]] = set()
        self._guests: set[Guest] = set()
        self._bash: dict[Sandbox, str] = {}  # its path there, or empty
        halts.audience = self

    def open(self, session: Session) -> None:
        self._tasks.add(task := asyncio.create_task(self._serve(session)))
        task.add_done_callback(self._tasks.discard)

    def tell(self, text: str) -> None:
        for guest in self._guests:
            guest.tell(text)

    async def close_shells(self, message: str, verdict: Verdict | None) -> None:
        """What a shell started may hold a device that the next step needs."""
        shells = [guest for guest in self._guests if guest.is_shell]
        site = self._site
        # With these, a client can go on to follow the log from here.
        where = {
            "job": site.assignment.job,
            "log_offset": site.assignment.log_start + site.log.size,
        }
        for guest in shells:
            guest.dismiss({"status": 0, "message": message, "verdict": verdict, **where})
        await asyncio.gather(*(guest.gone.wait() for guest in shells))

    async def close(self) -> None:
        self._halts.end()
        for guest in self._guests:
            guest.dismiss({"status": int(not guest.is_shell), "message": "The job has ended."})
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=PARTING_SECONDS)

    async def _serve(self, session: Session) -> None:
        path = f"/attempts/{self._site.assignment.ticket}/sessions/{session.id}"
        with suppress(AgentError, ConnectionError):
            async with self._site.hub.websocket(path) as link:
                try:
                    ending = await self._answer(session, link)
                except AgentError as error:
                    ending = {"status": error.exit_status, "error": str(error)}
                await link.send_bytes(tagged(Tag.EXIT, json.dumps(ending).encode()))
                # Hanging up first would lose what the hub has not yet passed on to a slow client.
                async for _ in link:
                    pass

    async def _answer(self, session: Session, link: aiohttp.ClientWebSocketResponse) -> Ending:
        request, halts, job = session.request, self._halts, self._site.assignment.job
        if request.action:
            answer = halts.act(request.action, session.user, request.minutes)
            return {"status": 0, "message": answer}
        await halts.begun.wait()
        bash = await self._find_bash() if halts.scene and request.argv is None else ""
        if halts.scene is None:
            raise UsageError(f"Job {job} has ended.")
        if request.if_halted and not halts.hold:
            return {"status": 0}
        if len(self._guests) >= MAX_GUESTS:
            raise UsageError(f"Job {job} has {MAX_GUESTS} sessions open. Close some.")
        self._guests.add(guest := Guest(self._site, halts, session, link))
        try:
            return await guest.stay(self._work.sandbox, halts.scene, bash)
        finally:
            self._guests.discard(guest)

    async def _find_bash(self) -> str:
        if (sandbox := self._work.sandbox) not in self._bash:
            async with sandbox.visit(Process(["sh", "-c", "command -v bash"], "/")) as probe:
                said = b""
                async for _, data in probe.output():
                    said = (said + data)[-256:]
            self._bash[sandbox] = said.decode(errors="replace").strip()
        return self._bash[sandbox]
