"""A stand-in NVML for the real nvidia-ml-py to load. Import both fixtures where you need `nvml`."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

GPU_IS_LOST = "!15"
HANG = "hang"
IDLE_H100 = {
    "busy": 0,
    "used_mib": 0,
    "celsius": 29,
    "milliwatts": 68_920,
    "corrected": 0,
    "uncorrected": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "recovery": 0,
    "compute_pids": "",
    "graphics_pids": "",
    "xids": "",
}


class FakeNvml:
    """Change `system` or `gpus`, then `save()`. A value of "!N" makes its call fail with error N.

    A GPU's `links` are the far ends of its NVLinks: a bus id, "switch" or "down".
    """

    def __init__(self, state):
        self.state = state
        self.system = {"driver": "580.105.08", "cuda": 13000}
        self.gpus = []
        self.save()

    def save(self):
        values = {**self.system, "count": len(self.gpus)}
        for index, gpu in enumerate(self.gpus):
            links = {f"link{number}": end for number, end in enumerate(gpu.get("links", ()))}
            own = {key: value for key, value in gpu.items() if key != "links"}
            values |= {f"{index}.{key}": v for key, v in {"handle": 1, **own, **links}.items()}
        draft = self.state.with_suffix(".draft")
        lines = "".join(f"{key} {value}\n" for key, value in values.items())
        draft.write_text(lines, errors="surrogateescape")
        draft.replace(self.state)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    ctypes.CDLL(str(library))  # once it is loaded, this process finds it by its name alone
    return library


@pytest.fixture
def nvml(nvml_library, tmp_path_factory, monkeypatch):
    """The NVML of this process and of its children. It starts with no GPUs."""
    state = tmp_path_factory.mktemp("nvml-state") / "state"
    monkeypatch.setenv("FAKE_NVML_STATE", str(state))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent), prepend=os.pathsep)
    yield FakeNvml(state)
    state.unlink(missing_ok=True)  # which ends any call that hangs
