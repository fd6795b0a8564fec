import io
import tarfile

import pytest

from agent.protocol.errors import JobError
from agent.worker.tars import adopt, joined
from tests.support.tars import tar_of


async def join(data, size):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return b"".join([chunk async for chunk in joined(chunks())])


@pytest.mark.parametrize("size", [1, 511, 512, 700, 10**6])
async def test_joined_tars_read_as_one(size):
    files = [("zeros", bytes(2000)), ("long" * 60, b"x"), ("empty", b""), ("last", b"y" * 512)]
    whole = await join(tar_of(*files[:2]) + tar_of(*files[2:]), size)
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        assert [(member.name, tar.extractfile(member).read()) for member in tar] == files


async def test_what_is_not_a_tar_is_refused():
    with pytest.raises(JobError, match="something else than a tar"):
        await join(b"x" * 512, 512)


def test_adopt_sets_owner_and_time_and_names_the_missing_folders():
    long = "c/" + "d" * 200 + "/e"
    file = io.BytesIO(tar_of(("./a", tarfile.DIRTYPE, ""), ("./a/b", b"1"), (long, b"2")))
    assert adopt(file, 1_000_000_000, 7, mtime=99) == {long[:-2]}
    with tarfile.open(fileobj=file) as tar:
        assert [(m.uid, m.gid, m.mtime) for m in tar] == [(1_000_000_000, 7, 99)] * 3


@pytest.mark.parametrize("member", [("../a", b""), ("/a", b""), ("a", tarfile.CHRTYPE, "")])
def test_the_engine_is_given_no_device_and_no_way_out(member):
    with pytest.raises(JobError, match="outside its folder"):
        adopt(io.BytesIO(tar_of(member)), 0, 0, None)
