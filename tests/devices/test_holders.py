"""Who holds a node, mostly among real processes in the real /proc."""

import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from agent.devices.discovery import discover
from agent.devices.holders import Processes
from agent.protocol.devices import DeviceOptions
from tests.support.hosts import amd_host

IDLE = {"amd-13", "amd-23"}


@contextmanager
def python():
    """Yields its pid, and a function that runs a line in it."""
    argv = [sys.executable, "-Suc", "import os, sys\nfor line in sys.stdin: exec(line); print()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, bufsize=1, **pipes) as process:

        def run(line):
            print(line, file=process.stdin)
            assert process.stdout.readline() == "\n"

        yield process.pid, run


@pytest.fixture
def devices(tmp_path):
    return discover(amd_host(tmp_path), DeviceOptions()).devices


def test_a_node_is_known_under_any_name_from_its_opening_to_its_closing(tmp_path, devices):
    (tmp_path / "proc").symlink_to("/proc")
    (node := tmp_path / "dev/dri/renderD129").unlink()
    node.symlink_to("/dev/full")
    os.mknod(alias := tmp_path / "gpu0", stat.S_IFCHR, node.stat().st_rdev)
    processes = Processes(tmp_path)

    def holders():
        return processes.census(devices, IDLE).pids.get("amd-23", set())

    with python() as (pid, run):
        run("pass")
        assert pid not in holders()
        run(f"file = os.open('{alias}', os.O_PATH)")
        assert pid in holders()
        assert pid in holders()
        run("os.close(file)")
        assert pid not in holders()


def test_a_mapping_counts_without_a_descriptor(tmp_path, devices):
    (process := tmp_path / "proc/70/fd").mkdir(parents=True)
    (process.parent / "root").symlink_to(tmp_path)
    (process.parent / "maps").write_text(
        "7f00-7f10 r-xp 00000000 08:01 12        /usr/lib/libc.so.6\n"
        "7f10-7f20 rw-s 100000000 00:05 613       /dev/dri/renderD129\n"
        "7f20-7f30 rw-s 00000000 00:01 14        /dev/zero (deleted)\n"
    )
    census = Processes(tmp_path).census(devices, IDLE)
    assert (census.pids, census.complete) == ({"amd-23": {70}}, True)


def test_a_process_that_cannot_be_read_leaves_the_census_incomplete(tmp_path, devices):
    (tmp_path / "proc/70").mkdir(parents=True)
    (tmp_path / "proc/70/fd").symlink_to("fd")  # unreadable even for root
    assert not Processes(tmp_path).census(devices, IDLE).complete


def test_nodes_that_stand_for_nothing_have_no_holders(tmp_path, devices):
    (tmp_path / "proc").symlink_to("/proc")
    (tmp_path / "dev/stand-in").symlink_to(os.devnull)
    with open(os.devnull):
        census = Processes(tmp_path).census([replace(devices[0], nodes=("/dev/stand-in",))], IDLE)
    assert census.pids == {}
