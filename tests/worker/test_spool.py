from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from agent.protocol import frames
from agent.protocol.frames import Kind
from agent.worker.masking import Masker
from agent.worker.spool import Spool, cut_to_whole_frames


def stored(path):
    return [(frame.kind, frame.data) for frame in frames.decode(path.read_bytes())]


def test_past_the_cap_output_is_dropped_and_the_ending_is_kept(tmp_path):
    with closing(Spool(path := tmp_path / "log", Masker(["hunter2"]), 100, lambda: None)) as spool:
        for _ in range(3):
            spool.output(b"x" * 60)
        spool.error("failed with hunter2")
    kinds, data = zip(*stored(path), strict=True)
    assert kinds == (Kind.OUTPUT, Kind.OUTPUT, Kind.WARNING, Kind.ERROR)
    assert len(data[0] + data[1]) <= 100
    assert data[-1] == b"failed with ***"


def test_no_frame_is_too_large_to_ship(tmp_path):
    with closing(Spool(path := tmp_path / "log", Masker(), 1 << 30, lambda: None)) as spool:
        spool.output(text := b"y" * (2 * frames.MAX_BYTES))
    assert b"".join(data for _, data in stored(path)) == text
    assert max(frame.size for frame in frames.decode(path.read_bytes())) <= frames.MAX_BYTES


@given(st.lists(st.binary(max_size=30), max_size=6), st.data())
def test_a_torn_spool_keeps_its_whole_frames(tmp_path_factory, pieces, data):
    encoded = [frames.encode(Kind.OUTPUT, piece) for piece in pieces]
    cut = data.draw(st.integers(0, len(b"".join(encoded))))
    (path := tmp_path_factory.getbasetemp() / "torn").write_bytes(b"".join(encoded)[:cut])
    cut_to_whole_frames(path)
    whole = sum(len(b"".join(encoded[: n + 1])) <= cut for n in range(len(pieces)))
    assert [piece for _, piece in stored(path)] == pieces[:whole]
