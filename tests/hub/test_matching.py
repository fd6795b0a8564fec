"""Whether a host could ever run a job."""

import pytest

from agent.config import Profile
from agent.hub.matching import Fit, Wants, fit, refusal
from tests.support.simulated_hosts import Machine

PROFILES = {
    "Big": Profile(devices=["gpu-x2"], cpus=32, memory="64GiB", image="rocm"),
    "wide": Profile(cpus=65),
    "deep": Profile(memory="300GiB"),
    "tpus": Profile(devices=["tpu-x4"]),
    "private": Profile(allow=["user:ann"]),
}
HOST = Machine("lab", labels=["Bench"], h100=4, w7900=2).registration()


def fitting(*labels, host=HOST, operator_of=None, avoid=(), **options):
    return fit(Wants(labels, None, operator_of, avoid), host, PROFILES, **options)


@pytest.mark.parametrize(
    ("labels", "count", "candidates"),
    [
        (["self-hosted", "LINUX", "x64", "bench"], 0, 0),
        (["ubuntu-latest"], 0, 0),
        (["gpu"], 1, 6),
        (["gfx1100", "bench"], 1, 2),
        (["gpu-x3"], 3, 4),
        (["nvidia", "gpu-x2"], 2, 4),
        (["big", "amd"], 2, 2),
    ],
)
def test_every_label_is_met_by_a_profile_the_host_or_its_devices(labels, count, candidates):
    request = fitting(*labels).request
    assert (request.count, len(request.candidates)) == (count, candidates)


def test_a_profile_gives_the_image_and_the_size():
    given = fitting("BIG").resources
    assert (given.profile, given.image) == ("Big", "rocm")
    assert (given.cpus, given.memory_bytes) == (32, 64 << 30)


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        ("arm64", "label 'arm64' matches no label or device of the host."),
        ("bnch", "label 'bnch' matches no label or device of the host. Did you mean 'Bench'?"),
        ("gpu-x5", "label 'gpu-x5' needs 5 devices and the host has 4 of one vendor."),
        ("tpus", "label 'tpu-x4' of 'tpus' matches no label or device of the host."),
        ("wide", "profile 'wide' needs 65 CPUs and the host has 64."),
        ("deep", "profile 'deep' needs 300 GiB of memory and the host has 256 GiB."),
    ],
)
def test_a_host_that_could_never_serve_says_what_it_lacks(label, reason):
    assert fitting(label).startswith(reason)
    assert "Did you mean" not in fitting(label, suggest=False)


def test_an_unguarded_host_takes_only_its_own_users_jobs():
    host = HOST.model_copy(update={"guarded": False})
    assert isinstance(fitting("gpu", host=host, operator_of="lab"), Fit)
    for operator_of in (None, "another-host"):
        assert "link-local" in fitting("gpu", host=host, operator_of=operator_of)


def test_a_job_does_not_go_back_to_a_host_that_failed_it():
    assert fitting("gpu", avoid=("lab",)) == "an earlier attempt failed."
    assert isinstance(fitting("gpu", avoid=("other",)), Fit)


def test_a_job_has_one_profile_and_must_be_allowed_it():
    assert refusal(["private"], PROFILES, "ann") is None
    assert "is not for bob" in refusal(["PRIVATE"], PROFILES, "bob")
    assert "'Big' and 'wide'" in refusal(["big", "wide"], PROFILES, "ann")
