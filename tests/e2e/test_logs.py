"""What reaches a log, and what must not."""

import base64
import json
import re
import subprocess
import textwrap
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from tests.support.fleet import DEBIAN, HOLD, one_job, until

SECRET = 'hunter2 "quoted"/&=\nsecond-line-of-it'
FORMS = [
    *SECRET.splitlines(),
    base64.b64encode(SECRET.encode()).decode()[:40],
    quote(SECRET, safe=""),
    json.dumps(SECRET)[1:-1],
    "made-at-run-time",
]


def holds_a_secret(data):
    return [form for form in FORMS if form.encode() in data]


def test_secrets_are_in_no_log_argv_inspect_data_or_stored_file(agent, engine):
    script = """
        import base64, json, os, sys, time, urllib.parse
        s = os.environ["S"]
        print(s, base64.b64encode(s.encode()).decode())
        print(urllib.parse.quote(s, safe=""), json.dumps(s))
        for character in s:
            os.write(1, character.encode()); time.sleep(0.002)
        late = "-".join(["made", "at", "run", "time"])
        print(f"\\n::add-mask::{late}\\n{late}\\n::warning::{late}")
    """
    steps = [
        {"run": textwrap.dedent(script), "shell": "python3 -u {0}", "name": "${{ secrets.S }}"},
        {"run": f"echo up; {HOLD}", "env": {"NEEDS-EXEC": "${{ secrets.S }}"}},
    ]
    container = {"image": DEBIAN, "env": {"S": "${{ secrets.S }}"}}
    file = agent.workflow(one_job(steps, container=container))
    job = agent("run", file, "--detach", "--secret", "S", env={"S": SECRET}).stdout.strip() + ".1"
    agent.wait_for_line(job, "up")

    (container,) = agent.containers(engine)
    execs = [engine.api.exec_inspect(id) for id in container.attrs["ExecIDs"]]
    seen = [json.dumps([container.attrs, execs]).encode()]
    for path in (*Path("/proc").glob("[0-9]*/cmdline"), *agent.state.rglob("*")):
        with suppress(OSError):
            seen += [path.read_bytes()] if path.is_file() else []
    agent.release(job)
    agent.wait_for(job, "succeeded")
    log = agent.log(job)
    assert not holds_a_secret(b"".join([*seen, log.encode(), agent.daemon_log().encode()]))
    assert log.count("***") >= 8


def test_an_output_that_holds_a_secret_is_left_out(agent):
    step = {
        "id": "a",
        "run": 'echo "x=${{ secrets.S }}" >> $GITHUB_OUTPUT; echo y=1 >> $GITHUB_OUTPUT',
    }
    outputs = {name: f"${{{{ steps.a.outputs.{name} }}}}" for name in "xy"}
    job = agent.results(one_job([step], outputs=outputs), "--secret", "S=swordfish")["test"]
    assert job["result"]["outputs"] == {"y": "1"}
    assert "The output 'x' is left out" in job["log"]


def test_exec_prints_the_commands_bytes_and_exits_with_its_status(agent):
    script = r"printf '::error::x\n\000\377\036no newline'; exit 42"
    done = agent("exec", "--", "sh", "-c", script, status=42, text=False)
    assert done.stdout == b"::error::x\n\0\xff\x1eno newline"


def test_exec_passes_its_arguments_as_they_are(agent):
    arguments = ["${{ secrets.X }}", "a'b", "$HOME", "", "--detach", "two\nlines"]
    out = agent("exec", "--", "printf", "[%s]", *arguments).stdout
    assert out == "".join(f"[{argument}]" for argument in arguments)
    agent("exec", "--", "no-such-program", status=127)


def test_logs_follows_a_running_job(agent):
    job = agent.background(f"echo before; {HOLD}; echo after")
    reader = agent.spawn("logs", "-f", job)
    assert "before\n" in iter(reader.stdout.readline, "")
    agent.release(job)
    assert re.fullmatch(r"after\n· Used: peak RAM \d+ .iB\n", reader.stdout.read())
    assert reader.wait() == 0


def test_the_lines_of_parallel_jobs_stay_whole_and_named(agent):
    script = "for i in $(seq 30); do printf ${{ matrix.n }}; sleep 0.01; echo -$i; done"
    out = agent.run(one_job([script], strategy={"matrix": {"n": ["a", "b"]}})).splitlines()
    for n in "ab":
        ours = [line for line in out if line.startswith(f"[test ({n})] {n}")]
        assert ours == [f"[test ({n})] {n}-{i}" for i in range(1, 31)]


def test_a_large_log_arrives_whole(agent):
    out = agent("exec", "--image", DEBIAN, "--", "seq", 3_000_000).stdout
    assert out == subprocess.check_output(["seq", "3000000"], text=True)


def test_a_flood_is_capped_and_memory_stays_flat(new_agent):
    agent = new_agent(jobs={"max_log_size": "200MB"}).start()
    steps = ["yes 0123456789012345678901234567890123456789 | head -c 400000000", HOLD]
    before = peak_memory(agent.daemon.pid)
    job = agent.submit(one_job(steps, container=DEBIAN)) + ".1"
    until(lambda: agent.job(job)["log_size"] > 200e6, "the cap")
    assert peak_memory(agent.worker(job)) < before + 60e6
    agent.release(job)
    assert agent.wait_for(job, "succeeded")["log_size"] < 201e6
    assert peak_memory(agent.daemon.pid) < before + 100e6
    assert "jobs.max_log_size" in agent.log(job)[-1000:]


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_a_secret_on_the_command_line_does_not_stay_there(new_agent):
    agent = new_agent()
    step = {"run": f'echo "${{#S}}"; {HOLD}', "env": {"S": "${{ secrets.S }}"}}
    client = agent.spawn("run", agent.workflow(one_job([step])), "--secret", "S=swordfish")
    assert "9\n" in iter(client.stdout.readline, "")
    for pid in (client.pid, agent.worker("1.1")):
        assert Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"--secret\0S=*********\0")
    agent.release("1.1")
    assert client.wait() == 0
