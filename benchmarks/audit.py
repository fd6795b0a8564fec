"""Judges a fault campaign. Apart from the logs under test, none of the evidence is the hub's."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple


class Job(NamedTuple):
    lines: int
    reruns: int


class Evidence(NamedTuple):
    """An attempt goes by a random name that it gives itself, in its container."""

    jobs: dict[int, Job]  # those accepted, by run
    endings: list[tuple[int, str]]  # from a trigger: the run, and the cause or else the state
    began: list[tuple[int, str]]  # written by the attempts themselves, as are the next two
    ended: set[str]
    devices: dict[str, list[str]]  # who signed for each device, in order
    logs: dict[int, str]


def audit(evidence: Evidence) -> list[str]:
    """The violations."""
    endings, attempts = defaultdict(list), defaultdict(list)
    for run, outcome in evidence.endings:
        endings[run].append(outcome)
    for run, attempt in evidence.began:
        attempts[run].append(attempt)
    found = [
        f"job {run}.1 {problem}"
        for run, job in evidence.jobs.items()
        for problem in _problems(
            job, endings[run], attempts[run], evidence.logs[run], evidence.ended
        )
    ]
    for device, signatures in evidence.devices.items():
        turns = Counter(attempt for attempt, _ in groupby(signatures))
        found += [f"{device} had another holder beside {a}" for a, n in turns.items() if n > 1]
    return found


def _problems(
    job: Job, endings: list[str], attempts: list[str], log: str, ended: set[str]
) -> Iterator[str]:
    if endings not in (["succeeded"], ["host_lost"]):
        yield f"ended as {endings}"
    if len(attempts) > 1 + job.reruns:
        yield f"began {len(attempts)} times"
    # An attempt that was written off keeps as much of its log as the hub had by then.
    turns = [(me, [*said]) for me, said in groupby(log.splitlines(), lambda line: line[:36])]
    for me, said in turns:
        if me not in attempts or said != [f"{me} {n + 1}" for n in range(len(said))]:
            yield f"has a gap, a repeat or a stranger in its log, at {me}"
    if len(dict(turns)) < len(turns):
        yield "has an attempt's lines among another's"
    last, lines = turns[-1] if turns else ("", [])
    if endings == ["succeeded"] and (last not in ended or len(lines) != job.lines):
        yield f"succeeded with {len(lines)} of {job.lines} lines, or without reaching its end"
