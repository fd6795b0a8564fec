import random
from itertools import pairwise

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from agent.protocol.archives import DamagedError, Decompressor

# Blocks of all three types: raw, compressed, and one repeated byte.
PLAIN = random.Random(0).randbytes(140_000) + b"some text " * 20_000 + bytes(400_000)
PACKED = zstandard.ZstdCompressor(write_checksum=True).compress(PLAIN)


def decompress(*chunks):
    decompressor = Decompressor()
    plain = b"".join(piece for chunk in chunks for piece in decompressor.feed(chunk))
    decompressor.finish()
    return plain


@given(st.lists(st.integers(-200, 20) | st.integers(0, len(PACKED))))
def test_it_does_not_matter_where_the_input_is_cut(cuts):
    cuts = [0, *sorted(cut % len(PACKED) for cut in cuts), len(PACKED)]
    assert decompress(*(PACKED[a:b] for a, b in pairwise(cuts))) == PLAIN


def test_a_bomb_comes_out_in_small_pieces():
    zstd = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(zstd.compress(bytes(1 << 20)) for _ in range(256)) + zstd.flush()
    sizes = [len(piece) for piece in Decompressor().feed(bomb)]
    assert (sum(sizes), max(sizes)) == (256 << 20, 128 << 10)


@pytest.mark.parametrize(
    "data",
    [b"", PACKED[:3], PACKED[:-1], PACKED[:99] + b"?" + PACKED[100:], PACKED * 2, b"not zstd"],
    ids=["empty", "stub", "short", "changed", "trailing", "foreign"],
)
def test_damage_is_noticed(data):
    with pytest.raises(DamagedError):
        decompress(data)
