import tarfile

import pytest
import zstandard

from agent.cli.extract import extract, new_folder
from agent.protocol.errors import AgentError
from tests.support.tars import tar_of


def packed(tar):
    return zstandard.ZstdCompressor(write_checksum=True).compress(tar)


def claiming(kind, size):
    header = tarfile.TarInfo("big")
    header.type, header.size = kind, size
    return header.tobuf(tarfile.GNU_FORMAT)


def test_later_parts_replace_files_but_not_their_other_names(tmp_path):
    first = tar_of(("./d/a", b"old"), ("./b", tarfile.LNKTYPE, "./d/a"))
    extract([[packed(first)], [packed(tar_of(("./d/a", b"new")))]], tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("d/a", "b")] == ["new", "old"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (packed(tar_of(("../../escaped", b""))), "outside its folder"),
        (packed(tar_of(("a", tarfile.LNKTYPE, "../../../other"))), "outside its folder"),
        (packed(tar_of(("a", tarfile.SYMTYPE, ".."), ("a/b", b""))), "not a plain file"),
        (packed(tar_of(("a", tarfile.FIFOTYPE, ""))), "not a plain file"),
        (packed(tar_of(("a", b""), ("a/b", b""))), "Cannot unpack"),
        (packed(claiming(tarfile.REGTYPE, 1 << 60)), "no room"),
        (packed(claiming(tarfile.GNUTYPE_LONGNAME, 1 << 32)), "the header"),
        (packed(tar_of(("a", bytes(2000)))[:1024]), "unexpected end"),
        (packed(tar_of(("a", b"whole")))[:-1], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_artifact_leaves_nothing(tmp_path, data, cause):
    with pytest.raises(AgentError, match=cause):
        extract([[data]], tmp_path / "downloads/out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "downloads"]


def test_a_name_is_not_a_path(tmp_path):
    for name in ("..", ".", str(tmp_path / "other")):
        with pytest.raises(AgentError, match="outside its folder"):
            new_folder(tmp_path, name)
