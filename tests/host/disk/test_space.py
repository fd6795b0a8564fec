from pathlib import Path

import pytest

from agent.config import Disk
from agent.host.disk import space
from agent.host.disk.space import engine_folder, marks

GB, GIB, MIB = 10**9, 1 << 30, 1 << 20


@pytest.mark.parametrize(
    ("size", "options", "standalone", "expected"),
    [
        (30 * GB, {}, False, (4.5 * GB, 0.6 * GB)),
        (4000 * GB, {}, False, (200 * GIB, 10 * GIB)),
        (500 * GB, {}, True, (2 * GIB, 256 * MIB)),
        (500 * GB, {"stop_below": "5GiB"}, True, (5 * GIB, 5 * GIB)),
        (30 * GB, {"clean_below": 0, "stop_below": 0}, False, (0, 0)),
    ],
    ids=["vm", "large-host", "laptop", "cleans-before-it-stops", "turned-off"],
)
def test_marks(size, options, standalone, expected):
    assert marks(size, Disk(**options), standalone) == expected


def test_an_engine_may_keep_its_images_in_containerds_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "CONTAINERD_ROOT", tmp_path)
    info = {"DockerRootDir": "/data/docker", "DriverStatus": [["Backing Filesystem", "extfs"]]}
    assert engine_folder(info) == Path("/data/docker")
    info["DriverStatus"] = [["driver-type", "io.containerd.snapshotter.v1"]]
    assert engine_folder(info) == tmp_path
