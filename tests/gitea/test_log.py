"""Frames into rows and steps, and whose log comes next."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from agent.forges.gitea.claims import next_job
from agent.forges.gitea.messages import Result
from agent.forges.gitea.transcript import Transcript
from agent.protocol.frames import Frame, Kind, StepMark


def feed(transcript, *pieces):
    frames = [
        Frame(Kind.OUTPUT, 0, p) if isinstance(p, bytes) else Frame(Kind.STEP_MARK, 0, p.encode())
        for p in pieces
    ]
    return [row["content"] for frame in frames for row in transcript.add(frame)]


def ranges(steps):
    return [(step.log_index, step.log_length, step.result) for step in steps]


@given(st.lists(st.text("aé€ \0")), st.integers(1, 9))
def test_lines_are_rows_however_they_were_cut(lines, size):
    data = "".join(f"{line}\r\n" for line in lines).encode()
    assert feed(Transcript(0), *(data[i : i + size] for i in range(0, len(data), size))) == lines


def test_an_endless_line_is_sent_whole_in_rows_that_the_server_does_not_cut():
    data, transcript = ("a" + "𝄞" * 100_000).encode(), Transcript(0)
    rows = feed(transcript, *(data[i : i + 70_001] for i in range(0, len(data), 70_001)))
    assert len(rows) > 5
    rows += feed(transcript, b"\n")
    assert "".join(rows).encode() == data
    assert max(len(row.encode()) for row in rows) <= 64 << 10


def test_steps_are_contiguous_and_all_get_a_result():
    transcript = Transcript(3)
    feed(transcript, b"set up\n", StepMark(0), b"a\nb", StepMark(0, "success"), b"between\n")
    feed(transcript, StepMark(1), b"c\n")
    first = (1, 2, Result.SUCCESS)
    assert ranges(transcript.steps()) == [first, (3, 2, None)]
    ended = [first, (3, 2, Result.FAILURE), (5, 0, Result.SKIPPED)]
    assert ranges(transcript.steps(Result.FAILURE)) == ended


def test_a_call_has_no_steps():
    feed(transcript := Transcript(0), StepMark(0), b"a\n", StepMark(0, "success"))
    assert transcript.steps(Result.SUCCESS) == []


def test_a_job_is_shown_to_its_end_unless_one_halts():
    running, other, halted, done = (
        SimpleNamespace(id=id, state=state)
        for id, state in enumerate(("running", "running", "halted", "succeeded"))
    )
    assert next_job([other], running) is None
    assert next_job([other, done], done) is done
    assert next_job([other], done) is other
    assert next_job([running, halted], running) is halted
    assert next_job([other], halted) is other
