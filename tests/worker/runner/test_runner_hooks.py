"""The hooks' socket and requests, as a job that means harm could use them."""

import asyncio
import json
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.protocol.errors import JobError
from agent.worker.runner import server
from agent.worker.runner.hooks import scene
from agent.worker.runner.requests import parse_request
from agent.worker.runner.server import Ending, HookServer, StepLog
from tests.support.github_runner import INSTALLED

NODE = INSTALLED / "externals/node16/bin/node"
SECRET = "hunter2"
STEP = {"command": "run_script_step", "entryPoint": "sh", "workingDirectory": "/__w"}


def parsed(request):
    return parse_request(json.dumps(request).encode())


@pytest.mark.parametrize(
    "request_",
    [
        [SECRET],
        {"command": "mount"},
        STEP | {"entryPoint": None},
        STEP | {"workingDirectory": SECRET},
        STEP | {"entryPointArgs": [f"{SECRET}\0"]},
        STEP | {"environmentVariables": {"A=B": SECRET}},
        STEP | {"environmentVariables": {f"V{n}": SECRET for n in range(10_001)}},
        {"command": "prepare_job", "services": [{"image": SECRET}] * 21},
        {"command": "run_container_step", "dockerfile": "/__w/../etc/Dockerfile"},
        {"command": "job_started", "job": {"repository": "acme/.."}},
        {"command": "job_started", "job": {"repository": "acme/a/../../b"}},
    ],
)
def test_a_bad_request_is_refused_without_its_values(request_):
    with pytest.raises(JobError, match="not valid") as raised:
        parsed(request_)
    assert SECRET not in str(raised.value)


def test_a_command_line_is_put_together_again():
    pieces = ["-c", '"echo', "", '\\"a\\""', "", "it's"]
    assert parsed(STEP | {"entryPointArgs": pieces}).argv == ["sh", "-c", 'echo  "a"', "it's"]


def test_only_the_workflows_own_mounts_reach_the_policy():
    socket = {"sourceVolumePath": "/var/run/docker.sock", "targetVolumePath": "/docker.sock"}
    container = {
        "systemMountVolumes": [socket],
        "userMountVolumes": [socket | {"userProvidedValue": "data:/data"}],
        "registry": None,
    }
    written = parsed({"command": "prepare_job", "container": container}).container.as_written()
    assert written.volumes == ("data:/data",)
    assert "docker.sock" not in repr(written)


@pytest.mark.parametrize(
    ("found", "names"), [(["a", "b"], ["a", "b"]), (["a"], ["redis", "redis-2"])]
)
def test_services_whose_names_are_not_known_go_by_their_images(found, names):
    services = [{"image": "host:5000/library/redis:7"}, {"image": "redis@sha256:00"}]
    request = parsed({"command": "prepare_job", "services": services, "serviceNames": found})
    assert list(request.named_services()) == names


def test_a_shell_gets_only_variables_that_cannot_be_secrets():
    names = ["PATH", "GITHUB_SHA", "RUNNER_TEMP", "GITHUB_TOKEN", "INPUT_KEY", "OWN"]
    assert scene("", dict.fromkeys(names, ""), "/").private == set(names[3:])


@pytest.fixture
async def hooks(tmp_path, monkeypatch):
    """A step prints a line and waits. Every other request ends with status 3."""
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 1000)
    writers, stopped = [], asyncio.Event()

    async def handle(request):
        if request.command == "run_script_step":
            log.note("running")
            try:
                await asyncio.Future()
            finally:
                log.note("stopped")
                stopped.set()
        return Ending(3)

    async def send(request):
        reader, writer = await asyncio.open_unix_connection(tmp_path / "socket")
        writers.append(writer)
        writer.write(json.dumps(request).encode() + b"\n")
        return reader, writer

    with closing(StepLog()) as log:
        async with HookServer(handle, log).serving(tmp_path / "socket"):
            yield SimpleNamespace(send=send, stopped=stopped, log=log, path=tmp_path / "socket")
    for writer in writers:
        writer.close()
        await writer.wait_closed()


async def frame(reader):
    _, size = struct.unpack("!BI", await reader.readexactly(5))
    return await reader.readexactly(size)


async def test_a_hook_that_hangs_up_stops_its_step_and_gets_no_status(hooks):
    reader, writer = await hooks.send(STEP)
    assert await frame(reader) == b"running\n"
    writer.write_eof()
    assert (await frame(reader), await reader.read()) == (b"stopped\n", b"")

    hooks.log.warning("between steps")
    reader, _ = await hooks.send({"command": "cleanup_job"})
    assert await frame(reader) == b"::warning::between steps\n"
    assert json.loads(await frame(reader))["status"] == 3


async def test_size_and_connections_are_limited(hooks):
    reader, _ = await hooks.send(STEP | {"entryPoint": "x" * 1000})
    assert b"may hold 1,000 bytes" in await frame(reader)
    assert json.loads(await frame(reader))["status"] == 1
    await reader.read()

    for _ in range(server.MAX_CONNECTIONS):
        await hooks.send(STEP)
    reader, writer = await asyncio.open_unix_connection(hooks.path)
    with closing(writer):
        assert await reader.read() == b""
    assert not hooks.stopped.is_set()


def hook_script(path):
    if not NODE.exists():
        pytest.skip("GitHub's runner is not installed. Run `scripts/setup tools` with micromamba.")
    return shutil.copy(Path(server.__file__).with_name("hook.js"), path)


@pytest.mark.parametrize("status", [0, 4, None])
async def test_the_hook_passes_on_all_output_and_only_a_real_status(tmp_path, status):
    lines = b"".join(b"%d\n" % number for number in range(500_000))

    async def chunks():
        for start in range(0, len(lines), 50_001):
            yield lines[start : start + 50_001]

    async def handle(_):
        await log.consumer()(chunks())
        if status is None:
            raise asyncio.CancelledError
        return Ending(status)

    script = hook_script(tmp_path / "container.js")
    given = json.dumps({"command": "cleanup_job", "args": {}}).encode()
    with closing(StepLog()) as log:
        async with HookServer(handle, log).serving(tmp_path / "socket"):
            done = await asyncio.to_thread(
                subprocess.run, [NODE, script], input=given, capture_output=True, env={}
            )
    assert done.returncode == (1 if status is None else status), done.stderr
    assert done.stdout == lines


@pytest.mark.parametrize(
    ("changes", "goes_on"),
    [
        ({}, True),
        ({"GITHUB_WORKFLOW": "x" + "\N{ROCKET}" * 1000}, True),
        ({"GITHUB_REPOSITORY": "nameless"}, False),
        ({"GITHUB_EVENT_PATH": "absent"}, False),
    ],
)
async def test_a_runner_goes_no_further_unless_its_job_is_admitted(tmp_path, changes, goes_on):
    async def handle(_):
        return Ending()

    script = hook_script(tmp_path / "job_started.js")
    (event := tmp_path / "event.json").write_text("{}")
    env = {"GITHUB_REPOSITORY": "acme/iree", "GITHUB_EVENT_PATH": str(event)} | changes
    runner = ["/bin/sh", "-c", '"$@"; echo always', "sh", NODE, script]
    with closing(StepLog()) as log:
        async with HookServer(handle, log).serving(tmp_path / "socket"):
            done = await asyncio.to_thread(subprocess.run, runner, capture_output=True, env=env)
    assert (b"always" in done.stdout) == goes_on, done
