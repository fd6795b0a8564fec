import io
import tarfile

import pytest

from agent.containers import build
from agent.protocol.errors import JobError


def context_of(members, ignore=""):
    """Each member is a file's content, or a type and a link's target."""
    with tarfile.open(fileobj=(source := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                tar.addfile(member)
    source.seek(0)
    with tarfile.open(fileobj=source) as tar:
        build.write_context(tar, "sub", "FROM scratch", ignore, target := io.BytesIO())
    target.seek(0)
    with tarfile.open(fileobj=target) as tar:
        return {m.name: m.linkname or tar.extractfile(m).read() for m in tar if m.name[0] != "."}


def test_a_context_holds_the_folders_files_and_links_less_what_is_ignored():
    members = {
        "./sub/a": b"a",
        "sub/hard": (tarfile.LNKTYPE, "./sub/a"),
        "sub/soft": (tarfile.SYMTYPE, "/etc/passwd"),
        "sub/pipe": (tarfile.FIFOTYPE, ""),
        "sub/../outside": b"",
        "subway/b": b"",
        "sub/logs/dropped": b"",
        "sub/logs/kept": b"kept",
    }
    assert context_of(members, "# why\r\nlogs\r\n!logs/kept\r\n") == {
        "a": b"a",
        "hard": b"a",
        "soft": "/etc/passwd",
        "logs/kept": b"kept",
    }


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_CONTEXT_BYTES", 4000), ("MAX_CONTEXT_FILES", 2)]
)
def test_a_context_is_bounded(monkeypatch, limit, value):
    monkeypatch.setattr(build, limit, value)
    with pytest.raises(JobError, match="smaller folder"):
        context_of({f"sub/{number}": bytes(2000) for number in range(3)})
