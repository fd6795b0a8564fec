"""Times a halted job's shell beside `docker exec -it` in the same container.

scripts/testbed python -m benchmarks.attach
"""

import os
import pty
import select
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click
import docker

from tests.support.fleet import AGENT, DEBIAN, Agent

PROMPT = b"# "  # root's, in both shells
PATIENCE_SECONDS = 60
KEY_GAP_SECONDS = 0.02  # as between a person's keys, everything on the way goes back to sleep
ROW = "| {:<22} | {:>24} | {:>24} | {:>13} |"


@contextmanager
def terminal(command: list[str], env: dict[str, str]) -> Iterator[int]:
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *command]
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            yield ours
            os.write(ours, b"\x15exit\r")  # Ctrl-U drops what was typed
            process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def wait_for(screen: int, text: bytes) -> None:
    seen = b""
    while text not in seen:
        if not select.select([screen], [], [], PATIENCE_SECONDS)[0]:
            raise click.ClickException(f"{text!r} did not appear. The terminal got {seen!r}.")
        seen += os.read(screen, 1 << 16)


def visit(command: list[str], env: dict[str, str], keys: int) -> tuple[float, float]:
    """Seconds from the start of the process to the prompt, and the median for a key's echo."""
    began, echoes = time.perf_counter(), []
    with terminal(command, env) as screen:
        wait_for(screen, PROMPT)
        prompt = time.perf_counter() - began
        os.write(screen, b"echo $((6 * 7))x\r")  # proves that it is the shell that answers
        wait_for(screen, b"42x")
        for _ in range(keys):
            time.sleep(KEY_GAP_SECONDS)
            began = time.perf_counter()
            os.write(screen, b"Q")
            wait_for(screen, b"Q")
            echoes.append(time.perf_counter() - began)
    return prompt, statistics.median(echoes)


def milliseconds(seconds: list[float]) -> str:
    times = [1000 * each for each in seconds]
    return f"{statistics.median(times):.2f} ({min(times):.2f}-{max(times):.2f})"


@click.command()
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--keys", type=click.IntRange(1, 50), default=40, show_default=True, help="In a run.")
def main(runs: int, keys: int) -> None:
    """The goals are a prompt within 1 s, and an echo within twice the time of Docker's."""
    with (
        tempfile.TemporaryDirectory(prefix="fleet-bench-") as folder,
        closing(Agent(Path(folder), halt={"leave_seconds": 600})) as agent,
        closing(docker.from_env()) as engine,
    ):
        job = agent.start().background("true", "--halt", "start", "--image", DEBIAN)
        agent.wait_for(job, "halted")
        (container,) = agent.containers(engine)
        commands = [AGENT, "attach", job], ["docker", "exec", "-it", container.id, "bash"]
        env = agent.env | {"TERM": "xterm"}
        rounds = [[visit(command, env, keys) for command in commands] for _ in range(1 + runs)]

    click.echo(f"{os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}, an embedded hub.")
    click.echo(f"Milliseconds: median (least-most) of {runs} runs, after one not counted.\n")
    click.echo(ROW.format("", "agent attach", "docker exec -it", "Ours / theirs"))
    click.echo(ROW.replace(":", ":-").format(*[""] * 4))
    for index, name in enumerate(("Start to prompt", "A keystroke's echo")):
        ours, theirs = ([pair[side][index] for pair in rounds[1:]] for side in (0, 1))
        ratio = statistics.median(ours) / statistics.median(theirs)
        click.echo(ROW.format(name, milliseconds(ours), milliseconds(theirs), f"{ratio:.2f}x"))


main()
