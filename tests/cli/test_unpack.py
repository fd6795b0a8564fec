"""What `agent cp` takes from a job lands where it was asked to, and nowhere else."""

import io
import tarfile

import pytest

from agent.cli.unpack import unpack
from agent.protocol.errors import AgentError


def archive(*members):
    """A member is (name, content), or (name, "->", target) for a link, or (name,) for a folder."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            info.mode = 0o4755
            if len(rest) == 1:
                info.size = len(rest[0])
            else:
                info.type = tarfile.SYMTYPE if rest else tarfile.DIRTYPE
                info.linkname = str(rest[1]) if rest else ""
            tar.addfile(info, io.BytesIO(rest[0]) if len(rest) == 1 else None)
    return io.BytesIO(data.getvalue())


def test_a_tree_is_renamed_and_loses_its_setuid_bits(tmp_path):
    unpack(archive(("./a",), ("./a/f", b"x"), ("./a/l", "->", "f")), "a", tmp_path / "b")
    assert (tmp_path / "b/l").read_text() == "x"
    assert not (tmp_path / "b/f").stat().st_mode & 0o4000


@pytest.mark.parametrize(
    "members",
    [
        [("./mine", b"x")],
        [("./a/../mine", b"x")],
        [("./a",), ("./a/l", "->", ".."), ("./a/l/mine", b"x")],
        [("./a", "->", "."), ("./a/mine", b"x")],
    ],
)
def test_nothing_else_is_written(tmp_path, members):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(AgentError, match="The job sent"):
        unpack(archive(*members), "a", tmp_path / "a")
    assert (tmp_path / "mine").read_text() == "mine"


def test_a_link_from_an_earlier_copy_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "mine").write_text("mine")
    unpack(archive(("./a", "->", tmp_path / "mine")), "a", tmp_path / "a")
    unpack(archive(("./a", b"theirs")), "a", tmp_path / "a")
    assert [(tmp_path / name).read_text() for name in ("mine", "a")] == ["mine", "theirs"]
