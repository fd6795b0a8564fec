"""Turns the wait of the stock `ci_connection` action into a halt.

That action listens on a fixed port of the job's loopback. The halt's limits then apply in place of
its own: we keep it alive while the halt lasts, and close it when the halt ends.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from agent.containers.engine import EngineError
from agent.containers.launcher import Process
from agent.containers.sandbox import Sandbox
from agent.protocol.waiting import first_of, wait
from agent.worker.debug.halts import Halts
from agent.worker.runner.hooks import scene
from agent.worker.runner.requests import MAX_REQUEST_BYTES, Variables

PORT = 12455
LOOK_SECONDS = 1
KEEP_ALIVE_SECONDS = 30
ANSWER_SECONDS = 10
# The kernel lists listeners first, and a job may have a great many connections after them.
_TABLE_BYTES = 64 << 10
_LISTENING = re.compile(rf": 0100007F:{PORT:04X} 0{{8}}:0000 0A ".encode())
# The action is a bash step, so the image has bash.
_SAY = f'exec 3<>/dev/tcp/127.0.0.1/{PORT} && echo "$0" >&3 && IFS= read -r a <&3; printf %s "$a"'


class Waiter:
    def __init__(self, halts: Halts, sandbox: Callable[[], Sandbox]) -> None:
        self._halts = halts
        self._sandbox = sandbox
        self._pids: dict[str, int] = {}

    async def watch(self) -> None:
        while True:
            await self._until(waiting=True)
            if not self._halts.hold and await self._take_its_variables():
                await first_of(self._halt(), self._keep_alive(), self._until(waiting=False))
                await self._say("connection_closed")
            await self._until(waiting=False)

    async def _halt(self) -> None:
        await self._halts.halt("as the ci_connection action is waiting")

    async def _take_its_variables(self) -> bool:
        """False if what listens there is some other program."""
        try:
            env = TypeAdapter(Variables).validate_json(await self._say("env_state_requested"))
        except ValidationError:
            return False
        if here := self._halts.scene:
            self._halts.at(scene("ci_connection", env, here.cwd))
        return True

    async def _keep_alive(self) -> None:
        while True:
            arrived = await wait(self._halts.arrived, KEEP_ALIVE_SECONDS)
            self._halts.arrived.clear()
            await self._say("connection_established" if arrived else "keep_alive")

    async def _until(self, waiting: bool) -> None:
        while await self._is_waiting() != waiting:
            await asyncio.sleep(LOOK_SECONDS)

    async def _is_waiting(self) -> bool:
        """Seen from outside, so that looking starts no process in the job."""
        sandbox = self._sandbox()
        engine, container = sandbox.engine, sandbox.container
        with suppress(EngineError, OSError):
            if container not in self._pids:
                details = await engine.call(engine.api.inspect_container, container)
                self._pids[container] = details["State"]["Pid"]
            with Path(f"/proc/{self._pids[container]}/net/tcp").open("rb") as table:
                return bool(_LISTENING.search(table.read(_TABLE_BYTES)))
        return False

    async def _say(self, message: str) -> bytes:
        answer, process = bytearray(), Process(["bash", "-c", _SAY, message], "/")
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS), self._sandbox().visit(process) as running:
                async for is_error, data in running.output():
                    if not is_error and len(answer) < MAX_REQUEST_BYTES:
                        answer += data
        return bytes(answer)
