"""Each example runs on a simulated host of its kind, in an image that records the calls."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.fleet import make_repository
from tests.support.hosts import amd_host, nvidia_host, tpu_host
from tests.support.nvml import nvml, nvml_library  # noqa: F401
from tests.support.recording import calls_in, recording_image, run_jobs

EXAMPLES = Path(__file__).parents[2] / "examples"
IMAGES = (
    "python:3.11",
    "python:3.12",
    "rocm/pytorch:latest",
    "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime",
)


@pytest.fixture
def agent(new_agent, engine):
    image = recording_image(engine, "examples", ["python", "nvidia-smi"])
    agent = new_agent(containers={"image_aliases": dict.fromkeys(IMAGES, image)})
    shutil.copytree(EXAMPLES, agent.project / "examples")
    make_repository(agent.project, {"test_model.py": ""})
    return agent


def accelerators_under_test(jobs):
    """For each job, how many its pytest could open."""
    counts = {}
    for name, job in jobs.items():
        tests = calls_in(job["log"])[-1]
        assert tests.line == "python -m pytest"
        assert "test_model.py" in tests.files
        counts[name] = sum(bool(re.search(r"\d$", node)) for node in tests.devices)
    return counts


def test_tpu(agent):
    tpu_host(agent.root)
    jobs = run_jobs(agent.start(), "run", "examples/tpu.yml", "--input", "libtpu=0.0.21")
    assert accelerators_under_test(jobs) == {"test": 8}
    assert calls_in(jobs["test"]["log"])[1].line == "python -m pip install libtpu==0.0.21"


def test_amd_and_cpu(agent):
    amd_host(agent.root)
    jobs = run_jobs(agent.start(), "run", "examples/amd.yml")
    assert accelerators_under_test(jobs) == {"one-gpu": 1, "two-gpus": 2}
    jobs = run_jobs(agent, "run", "examples/cpu.yml")
    assert accelerators_under_test(jobs) == {"test (3.11)": 0, "test (3.12)": 0}


def test_nvidia(agent, nvml):  # noqa: F811
    nvidia_host(agent.root, nvml)
    jobs = run_jobs(agent.start(), "run", "examples/nvidia.yml")
    assert accelerators_under_test(jobs) == {"test (1)": 1, "test (2)": 2}
