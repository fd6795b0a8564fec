"""Turns a job's frames into the rows of Gitea's log, and the ranges of them that are steps. Pure.

The same frames always make the same rows. That is how a report resumes: it reads them all again,
and sends what lies past the server's acknowledgement.
"""

from collections.abc import Iterator
from typing import Any

from agent.forges.gitea.messages import Result, Step, timestamp
from agent.protocol.frames import Frame, Kind, StepMark

Row = dict[str, Any]

# The server cuts a row at 64 KiB, and a character takes up to four bytes.
MAX_ROW_CHARACTERS = 16_000
_MAX_HELD_BYTES = 4 * MAX_ROW_CHARACTERS
_STYLES: dict[int, str] = {
    Kind.STEP: "\x1b[1m▶ {}\x1b[0m",
    Kind.GROUP: "\x1b[1m▷ {}\x1b[0m",
    Kind.NOTE: "· {}",
    Kind.HALT: "\x1b[1;33m⏸ {}\x1b[0m",
    Kind.WARNING: "\x1b[33mwarning: {}\x1b[0m",
    Kind.ERROR: "\x1b[31merror: {}\x1b[0m",
}


class Transcript:
    def __init__(self, step_count: int) -> None:
        """A call has no steps, whatever its jobs have."""
        self.rows = 0  # made so far
        self._step_count = step_count
        self._steps: dict[int, Step] = {}
        self._held = b""  # a line that has not ended
        self._time = ""

    def add(self, frame: Frame) -> Iterator[Row]:
        self._time = timestamp(frame.time)
        if frame.kind == Kind.OUTPUT:
            data = self._held + frame.data
            end = data.rfind(b"\n") + 1
            if len(data) - end > _MAX_HELD_BYTES:
                end = _start_of_last_character(data)
            self._held = data[end:]
            yield from self._lines(data[:end])
            return
        held, self._held = self._held, b""
        yield from self._lines(held)
        if frame.kind == Kind.STEP_MARK:
            self._mark(StepMark.decode(frame.data))
        elif style := _STYLES.get(frame.kind):
            yield from self._lines(frame.data, style)

    def steps(self, ending: Result | None = None) -> list[Step]:
        """Those that have begun; or, given the job's `ending`, all, each with a result."""
        steps = [
            step if step.result else self._ended(step, ending) for step in self._steps.values()
        ]
        end = steps[-1].log_index + steps[-1].log_length if steps else self.rows
        unreached = range(len(steps), self._step_count if ending else 0)
        return steps + [Step(id=id, log_index=end, result=Result.SKIPPED) for id in unreached]

    def _lines(self, data: bytes, style: str = "") -> Iterator[Row]:
        for line in data.decode(errors="replace").removesuffix("\n").split("\n") if data else ():
            text = line.removesuffix("\r")
            for start in range(0, len(text) or 1, MAX_ROW_CHARACTERS):
                piece = text[start : start + MAX_ROW_CHARACTERS]
                self.rows += 1
                yield {"time": self._time, "content": style.format(piece) if style else piece}

    def _mark(self, mark: StepMark) -> None:
        if mark.position >= self._step_count:
            return
        if mark.conclusion:
            if step := self._steps.get(mark.position):
                self._steps[mark.position] = self._ended(step, Result[mark.conclusion.upper()])
            return
        # The server adds the steps' lengths up, so each must begin where the last one ended.
        last = self._steps.get(mark.position - 1)
        start = last.log_index + last.log_length if last else self.rows
        self._steps[mark.position] = Step(id=mark.position, log_index=start, started_at=self._time)

    def _ended(self, step: Step, result: Result | None) -> Step:
        ending = {"result": result, "stopped_at": self._time} if result else {}
        return step.model_copy(update={"log_length": self.rows - step.log_index, **ending})


def _start_of_last_character(data: bytes) -> int:
    """Or the end, if that is not UTF-8."""
    starts = (at for at in range(len(data) - 1, len(data) - 5, -1) if data[at] & 0xC0 != 0x80)
    return next(starts, len(data))
