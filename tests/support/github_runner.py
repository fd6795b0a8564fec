"""GitHub's real runner, and a strict stand-in for the services that it talks to.

Mount `RunService.app` anywhere, and set `url` to where containers reach it. Tests may call its
methods from another thread than the server's.
"""

import asyncio
import base64
import itertools
import json
import re
import secrets
import textwrap
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from aiohttp import web

INSTALLED = Path(__file__).parents[2] / ".cache/actions-runner/lib/actions-runner"
POLL_SECONDS = 20
_RESULTS = "/twirp/results.services.receiver.Receiver"
_STEPS = "/twirp/github.actions.results.api.v1.WorkflowStepUpdateService/WorkflowStepsUpdate"


def runner_folder(folder):
    """For the setting `runner.folder`. This build has no Node 20, so the image's Node stands in."""
    if not INSTALLED.exists():
        pytest.skip("GitHub's runner is not installed. Run `scripts/setup tools` with micromamba.")
    (node := folder / "externals/node20/bin/node").parent.mkdir(parents=True)
    node.symlink_to("/usr/bin/node")
    (folder / "bin").symlink_to(INSTALLED / "bin")
    return str(folder)


@dataclass(eq=False)
class Job:
    """`steps`, `container` and `services` are written as in a workflow, and a string is a script.

    `uses` takes docker://IMAGE or ./FOLDER. A whole value may be one `${{ expression }}`.
    """

    steps: list
    name: str = "test"
    repository: str = "acme/iree"
    workflow: str = "CI"
    event_name: str = "push"
    event: dict = field(default_factory=dict)
    container: dict | str | None = None
    services: dict | None = None
    secrets: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    # What the service has seen of it.
    runner: "Runner | None" = None
    conclusion: str | None = None
    outcomes: list = field(default_factory=list)  # of its steps: (name, conclusion)
    log: str = ""


@dataclass(eq=False)
class Runner:
    id: int
    name: str
    pool: object
    token: str
    config: str = ""  # `encodedJITConfig`
    session: str | None = None
    starts: int = 0
    job: Job | None = None
    removed: bool = False
    inbox: list = field(default_factory=list)

    @property
    def busy(self):
        return self.job is not None and self.job.conclusion is None


class RunService:
    """The broker, the run service and the store of logs. `complaints` must stay empty."""

    def __init__(self):
        self.url = ""
        self.runners = {}  # by id, removed ones included
        self.queued = []  # (pool, job)
        self.complaints = []
        self.refuses_version = False
        self.on_started = self.on_completed = lambda job: None  # called on the server's loop
        self._numbers = itertools.count(1)
        self.app = web.Application(client_max_size=16 << 20)
        self.app.add_routes(
            [
                web.post("/session", self._open_session),
                web.delete("/session", self._close_session),
                web.get("/message", self._poll),
                web.post("/acquirejob", self._acquire),
                web.post("/renewjob", self._renew),
                web.post("/completejob", self._complete),
                web.post(_RESULTS + "/{method}", self._results),
                web.post(_STEPS, self._results),
                web.put("/logs/{runner}/{method}", self._upload),
            ]
        )

    def register(self, name, pool=None, work_folder="_work"):
        runner = Runner(next(self._numbers), name, pool, _token())
        settings = {
            "AgentId": str(runner.id),
            "AgentName": name,
            "PoolId": "1",
            "Ephemeral": "True",
            "UseV2Flow": "True",
            "WorkFolder": work_folder,
            **dict.fromkeys(("ServerUrl", "ServerUrlV2", "GitHubUrl"), self._base),
        }
        credentials = {"scheme": "OAuthAccessToken", "data": {"token": runner.token}}
        files = {".runner": _encode(settings), ".credentials": _encode(credentials)}
        runner.config = _encode(files)
        self.runners[runner.id] = runner
        return runner

    def remove(self, runner):
        """False if it is busy, which GitHub answers with JobStillRunningException."""
        runner.removed = runner.removed or not runner.busy
        return runner.removed

    def queue(self, job, pool=None):
        """Any idle runner of the pool may get it."""
        self.queued.append((pool, job))
        return job

    def cancel(self, job):
        if job.runner:
            body = {"jobId": job.id, "timeout": "00:01:00"}
            job.runner.inbox.append(("JobCancellation", body))
        else:
            self.queued = [entry for entry in self.queued if entry[1] is not job]
            job.conclusion = "canceled"

    @property
    def _base(self):
        return self.url.rstrip("/") + "/"

    def _require(self, condition, complaint, error=web.HTTPBadRequest):
        if not condition:
            self.complaints.append(complaint)
            raise error(text=complaint)

    def _caller(self, request):
        given = request.headers.get("Authorization")
        found = [r for r in list(self.runners.values()) if given == f"Bearer {r.token}"]
        self._require(found, f"{request.path} came with a wrong token", web.HTTPUnauthorized)
        return found[0]

    async def _open_session(self, request):
        runner, body = self._caller(request), await request.json()
        self._require(body["agent"]["id"] == runner.id, "a session for another runner")
        runner.starts += 1
        self._require(runner.starts == 1, f"the config of {runner.name} was used twice")
        runner.session = str(uuid.uuid4())
        return web.json_response({"sessionId": runner.session})

    async def _close_session(self, request):
        self._caller(request).session = None
        return web.json_response({})

    async def _poll(self, request):
        runner = self._caller(request)
        self._require(request.query["disableUpdate"] == "true", "a runner would update itself")
        if self.refuses_version:
            version = request.query["runnerVersion"]
            text = f"Runner version v{version} is deprecated and cannot receive messages."
            return _broker_error(403, "RunnerVersionTooOld", text)
        deadline = time.monotonic() + POLL_SECONDS
        while request.transport and runner.session and time.monotonic() < deadline:
            if runner.removed and not runner.job:
                return _broker_error(404, "RunnerNotFound", "The runner was removed.")
            self._offer(runner)
            if runner.inbox:
                kind, body = runner.inbox.pop(0)
                message = {"messageType": kind, "body": json.dumps(body)}
                return web.json_response(message | {"messageId": next(self._numbers)})
            await asyncio.sleep(0.02)
        return web.Response(status=202)

    def _offer(self, runner):
        entry = next((entry for entry in self.queued if entry[0] == runner.pool), None)
        if entry and not runner.job:
            self.queued.remove(entry)
            runner.job = job = entry[1]
            job.runner = runner
            body = {"runner_request_id": job.id, "run_service_url": self._base}
            runner.inbox.append(("RunnerJobRequest", body | {"billing_owner_id": "owner"}))

    async def _job(self, request, key):
        job, body = self._caller(request).job, await request.json()
        self._require(job and body[key] == job.id, f"{request.path} is for another runner's job")
        return job, body

    async def _acquire(self, request):
        job, _ = await self._job(request, "jobMessageId")
        self.on_started(job)
        return web.json_response(job_message(job, self._base, job.runner.token))

    async def _renew(self, request):
        await self._job(request, "jobId")
        until = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 600))
        return web.json_response({"lockedUntil": until})

    async def _complete(self, request):
        job, body = await self._job(request, "jobId")
        job.outcomes = [(step["name"], step["conclusion"]) for step in body.get("stepResults", ())]
        job.conclusion = job.conclusion or body["conclusion"]
        job.runner.removed = True
        self.on_completed(job)
        return web.json_response({})

    async def _results(self, request):
        runner, method = self._caller(request), request.match_info.get("method")
        url = f"{self._base}logs/{runner.id}/{method}"
        urls = dict.fromkeys(("logs_url", "summary_url", "diag_logs_url"), url)
        return web.json_response(urls | {"ok": True, "soft_size_limit": 1 << 20})

    async def _upload(self, request):
        text = (await request.read()).decode("utf-8-sig")
        if request.match_info["method"].startswith("GetStepLogs"):
            job = self.runners[int(request.match_info["runner"])].job
            job.log += re.sub(r"(?m)^\S+Z ", "", text)
        return web.Response(status=201)


def job_message(job, url, token):
    owner = job.repository.partition("/")[0]
    github = {
        "repository": job.repository,
        "repository_owner": owner,
        "workflow": job.workflow,
        "run_id": "4242",
        "run_attempt": "1",
        "event_name": job.event_name,
        "event": job.event,
        "ref": "refs/heads/main",
        "sha": "5" * 40,
        "actor": "octocat",
        "server_url": url,
        "api_url": url,
    }
    variables = {
        "DistributedTask.AllowRunnerContainerHooks": "true",
        "system.github.job": job.name,
        "system.github.results_endpoint": url,
        "system.github.launch_endpoint": url,
    }
    hidden = job.secrets | {"system.github.token": f"ghs_{secrets.token_hex(8)}"}
    authorization = {"scheme": "OAuth", "parameters": {"AccessToken": token}}
    return {
        "messageType": "RunnerJobRequest",
        "plan": {"planId": str(uuid.uuid4()), "planType": "actions", "version": 8},
        "timeline": {"id": str(uuid.uuid4())},
        "jobId": job.id,
        "jobName": job.name,
        "jobDisplayName": job.name,
        "requestId": 0,
        "resources": {
            "endpoints": [
                {"name": "SystemVssConnection", "url": url, "authorization": authorization}
            ]
        },
        "variables": {name: {"value": value} for name, value in variables.items()}
        | {name: {"value": value, "isSecret": True} for name, value in hidden.items()},
        "contextData": {"github": _context(github)},
        "jobContainer": _template(job.container),
        "jobServiceContainers": _template(job.services),
        "steps": [_step(number, step) for number, step in enumerate(job.steps, 1)],
    }


def _step(number, step):
    step = {"run": step} if isinstance(step, str) else step
    if "run" in step:
        reference, inputs = {"type": "script"}, {"script": textwrap.dedent(step["run"])}
    elif step["uses"].startswith("docker://"):
        reference = {"type": "containerRegistry", "image": step["uses"].removeprefix("docker://")}
        inputs = step.get("with", {})
    else:
        reference = {"type": "repository", "repositoryType": "self", "path": step["uses"]}
        inputs = step.get("with", {})
    return {
        "type": "action",
        "id": str(uuid.uuid4()),
        "name": f"step{number}",
        "contextName": step.get("id", f"step{number}"),
        "displayNameToken": _template(step.get("name", f"Step {number}")),
        "condition": step.get("if", "success()"),
        "continueOnError": step.get("continue-on-error"),
        "environment": _template(step.get("env")),
        "reference": reference,
        "inputs": _template(inputs),
    }


def _template(value):
    match value:
        case dict():
            return {"type": 2, "map": [{"key": k, "value": _template(v)} for k, v in value.items()]}
        case list():
            return {"type": 1, "seq": [_template(item) for item in value]}
        case str() if expression := re.fullmatch(r"\$\{\{ (.*) \}\}", value):
            return {"type": 3, "expr": expression[1]}
    return value


def _context(value):
    if isinstance(value, dict):
        return {"t": 2, "d": [{"k": key, "v": _context(item)} for key, item in value.items()]}
    return value


def _broker_error(status, kind, message):
    body = {"source": "actions-broker-listener", "errorKind": kind, "errorMessage": message}
    return web.json_response(body | {"statusCode": status}, status=status)


def _encode(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def _token():
    """The runner reads its tokens as JWTs, and does not check their signatures."""
    claims = {"exp": int(time.time()) + 86400, "jti": secrets.token_hex(8)}
    parts = (json.dumps(part).encode() for part in ({"typ": "JWT", "alg": "None"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)
