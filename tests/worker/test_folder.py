"""Whatever a job does to its folder, reading it stays inside."""

import os

import pytest

from agent.protocol.errors import JobError
from agent.worker.folder import JobFolder


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(tmp_path / "job")
    folder.create_mounts()
    (folder.mounts / "work/sub").mkdir()
    (folder.mounts / "work/sub/file").write_text("inside")
    folder.record.write_text("outside")
    return folder


@pytest.mark.parametrize("target", ["sub", "/__w/sub", "../__w/sub", "sub/../sub"])
def test_a_link_is_followed_as_the_job_would_follow_it(folder, target):
    (folder.mounts / "work/link").symlink_to(target)
    assert folder.read("/__w/link/file", 100) == b"inside"


@pytest.mark.parametrize("target", ["../..", "{host}", "/proc/self/root/{host}", "link"])
def test_no_link_leads_to_the_host(folder, target):
    (folder.mounts / "work/link").symlink_to(target.format(host=folder.path))
    assert folder.read("/__w/link/record.json", 100) is None


def test_dots_do_not_either(folder):
    assert folder.read("/__w/../../record.json", 100) is None


def test_only_regular_files_are_opened(folder):
    os.mkfifo(folder.mounts / "work/pipe")
    assert folder.read("/__w/pipe", 100) is None
    assert folder.read("/__w/sub", 100) is None


def test_a_file_over_the_limit_is_refused(folder):
    with pytest.raises(JobError, match="the limit is 3"):
        folder.read("/__w/sub/file", 3)


def test_a_step_file_is_never_written_through_a_link(folder):
    (folder.mounts / "steps/next").symlink_to(folder.record)
    with pytest.raises(FileExistsError):
        folder.create_step_file("next", b"overwritten")
    assert folder.record.read_text() == "outside"
