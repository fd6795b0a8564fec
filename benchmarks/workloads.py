"""What is timed, and what each program must print to show that it did the work.

Every proof is a value that the job computes, so a runner that only echoes a script gives none.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

# How many times each regular expression must match a program's output.
Proof = Mapping[str, int]


@dataclass(frozen=True)
class Job:
    """A workflow of one job, which `agent run` and act both run."""

    steps: list[str]
    proof: Proof
    extra_keys: Mapping[str, object] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    daemon: bool = True

    def workflow(self) -> dict[str, object]:
        steps = [{"run": script} for script in self.steps]
        job = {"runs-on": "self-hosted", **self.extra_keys, "steps": steps}
        return {"on": "push", "jobs": {"bench": job}}


@dataclass(frozen=True)
class Query:
    """A client command, timed beside the least that any Click program costs.

    `{job}` stands for the id of a job that ran ANSWER.
    """

    arguments: str
    proof: Proof


ANSWER = 'echo "answer $((6 * 7))"'
ANSWERED = {"answer 42": 1}

# Each step reads what the one before it wrote, so none can be left out.
COUNT = 'echo "COUNT=$((COUNT + 1))" >> "$GITHUB_ENV"; echo "count $((COUNT + 1))"'

LINE = "Building CXX object runtime/src/hal/drivers/local/queue.cc.o ... ok %07d"  # 76 bytes
FLOOD = f"""awk 'BEGIN {{ for (n = 1; n <= 1000000; n++) printf "{LINE}\\n", n }}'"""
FLOODED = {r"ok \d{7}\b": 1_000_000, "ok 1000000": 1}

SECRETS = {f"TOKEN_{n}": hashlib.sha1(bytes([n])).hexdigest() for n in range(20)}
PRINT_SECRETS = "for n in $(seq 0 19); do echo secret $n is $(printenv TOKEN_$n); done"

WORKLOADS: dict[str, Job | Query] = {
    "one-step": Job([ANSWER], ANSWERED),
    "50-steps": Job([COUNT] * 50, {r"count \d+": 50, "count 50": 1}),
    "log": Job([FLOOD], FLOODED),
    "log-secrets": Job(
        [FLOOD, PRINT_SECRETS],
        {**FLOODED, r"secret \d+ is \*\*\*": 20},
        extra_keys={"env": {name: f"${{{{ secrets.{name} }}}}" for name in SECRETS}},
        secrets=SECRETS,
    ),
    "matrix": Job(
        [COUNT, COUNT, 'echo "cell $((${{ matrix.n }} * COUNT))."'],
        {rf"cell {n * 2}\.": 1 for n in range(16)},
        extra_keys={"strategy": {"max-parallel": 4, "matrix": {"n": list(range(16))}}},
    ),
    "no-daemon": Job([ANSWER], ANSWERED, daemon=False),
    "help": Query("--help", {"Usage:": 1}),
    "status": Query("status", {"bench-host": 1}),
    "status-json": Query("status --json", {'"devices"': 1}),
    "jobs": Query("jobs", {"{job}": 1}),
    "logs": Query("logs {job}", ANSWERED),
}
