"""A tiny run of the scale benchmark, which checks each job's claim, log and result as it goes."""

import pytest

from benchmarks.scale import PARTS, Size, measure


@pytest.mark.postgres
async def test_every_part_runs_its_jobs_exactly_once(postgres, tmp_path, capsys):
    size = Size(hosts=6, samples=20, seconds=0.5, legs=12, chain=4, jobs=300)
    await measure(PARTS, size, postgres, tmp_path)
    shown = capsys.readouterr().out
    for measured in ("Submit to claim", "One-job runs", "chain of 4", "300 queued", "past, SQLite"):
        assert measured in shown
    logs = [log.read_text() for log in tmp_path.glob("*/hub.log")]
    assert len(logs) == 3
    assert not [log for log in logs if '"level": "error"' in log or "job_queued_again" in log]
