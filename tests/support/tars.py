"""Tars that no well-behaved program would write."""

import io
import tarfile


def tar_of(*members):
    """Each member is (name, content), or (name, type, link's target)."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, *details in members:
            member, content = tarfile.TarInfo(name), b""
            if len(details) == 1:
                (content,) = details
            else:
                member.type, member.linkname = details
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return out.getvalue()
