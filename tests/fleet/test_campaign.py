"""A short fault campaign, and proof that its audit can fail."""

import pytest

from benchmarks.audit import Evidence, Job, audit
from benchmarks.faults import Campaign
from tests.support.cluster import new_cluster

A, B = "a" * 36, "b" * 36
SOUND = Evidence(
    jobs={1: Job(lines=2, reruns=1)},
    endings=[(1, "succeeded")],
    began=[(1, A), (1, B)],
    ended={B},
    devices={"card": [A, A, B, B]},
    logs={1: f"{A} 1\n{B} 1\n{B} 2\n"},
)


@pytest.mark.postgres
def test_a_short_campaign(engine, tmp_path):
    with new_cluster(tmp_path) as cluster:
        evidence = (campaign := Campaign(cluster, seed=1)).run(20)
    assert audit(evidence) == []
    assert len(campaign.faults) == 6
    assert len(evidence.devices) > 1


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({"endings": []}, "ended as []"),
        ({"endings": [(1, "host_lost"), (1, "succeeded")]}, "ended as"),
        ({"endings": [(1, "step")]}, "ended as"),
        ({"jobs": {1: Job(lines=2, reruns=0)}}, "began 2 times"),
        ({"ended": {A}}, "without reaching its end"),
        ({"devices": {"card": [A, B, A]}}, "another holder"),
        ({"logs": {1: f"{B} 1\n"}}, "1 of 2 lines"),
        ({"logs": {1: f"{B} 1\n{B} 1\n"}}, "a repeat"),
        ({"logs": {1: f"{A} 2\n{B} 1\n{B} 2\n"}}, "a gap"),
        ({"logs": {1: f"{B} 1\n{A} 1\n{B} 1\n{B} 2\n"}}, "among another's"),
    ],
)
def test_the_audit_finds(change, violation):
    assert audit(SOUND) == []
    (found,) = audit(SOUND._replace(**change))
    assert violation in found
