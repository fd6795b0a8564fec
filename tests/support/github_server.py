"""A strict stand-in for GitHub's REST and scale-set APIs.

It takes what the official client, actions/scaleset, sends, and complains of anything else. Where
that client is lenient, it uses the leeway: a BOM, a path and a query in its addresses, `null`.
Tests may call its methods from another thread than the server's.
"""

import asyncio
import itertools
import json
import secrets
import threading
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from agent.serving import listening
from tests.support.fleet import free_port
from tests.support.github_runner import RunService

APP_ID, INSTALLATION, TOKEN = "Iv23liTest", 77, "ghp_test"
SCOPES = {"acme": "orgs/acme", "acme/iree": "repos/acme/iree", "enterprises/big": "enterprises/big"}
GROUPS = {"Default": 1, "GPU hosts": 4}
POLL_SECONDS = 50
_SERVICE = "/tenant/_apis"
_SETS = f"{_SERVICE}/runtime/runnerscalesets"
_RUNNERS = f"{_SERVICE}/distributedtask/pools/0/agents"


@cache
def app_key():
    return rsa.generate_private_key(65537, 2048)


def pem(key):
    """In the form that GitHub hands out."""
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())


@dataclass(eq=False)
class ScaleSet:
    id: int
    name: str
    labels: list
    group: int = 1
    session: str | None = None
    queue_token: str | None = None
    capacities: list = field(default_factory=list)  # of each poll
    available: dict = field(default_factory=dict)  # jobs, by request
    jobs: list = field(default_factory=list)  # that are assigned, and have not ended
    items: list = field(default_factory=list)  # that are in no message yet
    messages: list = field(default_factory=list)  # that are not acknowledged
    acknowledged: int = 0  # the last, in this session
    miscount: int = 0  # is added to totalAssignedJobs

    @property
    def capacity(self):
        return self.capacities[-1] if self.capacities else None

    @property
    def statistics(self):
        return {
            "totalAvailableJobs": len(self.available),
            "totalAssignedJobs": len(self.jobs) + self.miscount,
            "totalRunningJobs": sum(job.runner is not None for job in self.jobs),
        }


class GitHub:
    """`complaints` must stay empty. Operations are named as the methods that serve them."""

    def __init__(self):
        self.url = ""
        self.runs = RunService()
        self.runs.on_started, self.runs.on_completed = self._started, self._completed
        self.complaints = self.runs.complaints
        self.sets = {}  # by name
        self.queued = []  # (job, labels)
        self.calls = []  # (operation, time)
        self.faults = defaultdict(list)  # by operation: the next answers. None loses a real one.
        self.must_acquire = False  # as on GHES
        self.has_rights = True
        self.admin_seconds = 3600
        self._tokens = {"rest": {TOKEN}, "registration": set(), "admin": set(), "expired": set()}
        self._registering = {}  # the scope of each registration token
        self._numbers = itertools.count(100)
        self._lock = threading.RLock()
        scope = "/api/v3/{scope:(orgs|enterprises)/[^/]+|repos/[^/]+/[^/]+}"
        routes = [
            ("GET", f"{scope}/installation", self.installation),
            ("POST", f"/api/v3/app/installations/{INSTALLATION}/access_tokens", self.access_token),
            ("POST", f"{scope}/actions/runners/registration-token", self.registration_token),
            ("POST", "/api/v3/actions/runner-registration", self.admin_token),
            ("GET", f"{_SERVICE}/runtime/runnergroups/", self.find_group),
            ("GET", _SETS, self.find_set),
            ("POST", _SETS, self.create_set),
            ("POST", _SETS + "/{set}/sessions", self.open_session),
            ("PATCH", _SETS + "/{set}/sessions/{session}", self.refresh_session),
            ("DELETE", _SETS + "/{set}/sessions/{session}", self.close_session),
            ("GET", _SETS + "/{set}/acquirablejobs", self.acquirable),
            ("POST", _SETS + "/{set}/acquirejobs", self.acquire),
            ("POST", _SETS + "/{set}/generatejitconfig", self.register),
            ("GET", _RUNNERS, self.find_runner),
            ("DELETE", _RUNNERS + "/{runner}", self.remove_runner),
            ("GET", "/queue/{set}", self.poll),
            ("DELETE", "/queue/{set}/{message}", self.acknowledge),
        ]
        self.app = web.Application(client_max_size=16 << 20)
        self.app.add_subapp("/runs", self.runs.app)
        self.app.add_routes(web.route(m, path, self._handler(h)) for m, path, h in routes)
        self.app.router.add_route("*", "/{other:.*}", self._unknown)

    # For tests

    def settings(self, folder, scope="acme", app=True):
        """A `[github]` section."""
        (file := folder / "github-secret").write_bytes(pem(app_key()) if app else TOKEN.encode())
        credential = {"app_id": APP_ID, "key_file": str(file)} if app else {"token_file": str(file)}
        return {"url": f"{self.url}/{scope}", **credential}

    def submit(self, job, *labels):
        self.queued.append((job, {label.lower() for label in labels}))
        return job

    def assign(self, job, scale_set, at=None):
        """Whatever the set's capacity."""
        with self._lock:
            scale_set.jobs.append(self.runs.queue(job, scale_set))
            when = datetime.fromtimestamp(at or time.time(), UTC).isoformat()
            self.tell(scale_set, "JobAssigned", job, scaleSetAssignTime=when)
        return job

    def cancel(self, job):
        with self._lock:
            self.queued = [entry for entry in self.queued if entry[0] is not job]
            self.runs.cancel(job)
            if not job.runner:
                self._completed(job)

    def tell(self, scale_set, kind, job, **more):
        owner, _, repository = job.repository.partition("/")
        item = {
            "messageType": kind,
            "jobId": job.id,
            "runnerRequestId": 0,
            "ownerName": owner,
            "repositoryName": repository,
            "jobWorkflowRef": f"{job.repository}/.github/workflows/ci.yml@refs/heads/main",
            "jobDisplayName": job.name,
            "eventName": job.event_name,
            "requestLabels": None,
            "scaleSetAssignTime": "0001-01-01T00:00:00Z",
        }
        if job.runner:
            item |= {"runnerId": job.runner.id, "runnerName": job.runner.name}
        scale_set.items.append(item | more)

    def take(self, name):
        """Play the runner of that name. Returns the job that it gets."""
        runner = self.runner(name)
        entry = next(entry for entry in self.runs.queued if entry[0] is runner.pool)
        self.runs.queued.remove(entry)
        runner.job = job = entry[1]
        job.runner = runner
        self._started(job)
        return job

    def complete(self, job, conclusion="succeeded"):
        job.conclusion, job.runner.removed = conclusion, True
        self._completed(job)

    def runner(self, name):
        return next(runner for runner in self.runs.runners.values() if runner.name == name)

    def add_set(self, name, *labels, group=1):
        self.sets[name] = ScaleSet(next(self._numbers), name, [*labels], group)
        return self.sets[name]

    def expire_tokens(self):
        self._tokens["expired"] |= self._tokens["admin"] | {
            s.queue_token for s in self.sets.values()
        }

    def count(self, operation):
        return sum(name == operation for name, _ in self.calls)

    def _started(self, job):
        self.tell(job.runner.pool, "JobStarted", job)

    def _completed(self, job):
        with self._lock:
            for scale_set in [s for s in self.sets.values() if job in s.jobs]:
                scale_set.jobs.remove(job)
                self.tell(scale_set, "JobCompleted", job, result=job.conclusion)

    # Checks

    def _handler(self, operation):
        async def handle(request):
            self.calls.append((name := operation.__name__, time.monotonic()))
            self._require(json.loads(request.headers["User-Agent"])["system"], "no User-Agent")
            if request.path.startswith(_SERVICE):
                self._require(request.query.get("api-version") == "6.0-preview", "no api-version")
                self._require(request.query.get("shard") == "a b", "the service's query was lost")
                self._require(request.content_type == "application/json", f"{name}: Content-Type")
                if name != "acquire":
                    self._authorize(request, self._tokens["admin"])
            if not self.faults[name]:
                return await operation(request)
            if (fault := self.faults[name].pop(0)) is None:
                await operation(request)
                return web.Response(status=502)
            return fault

        return handle

    async def _unknown(self, request):
        self._require(False, f"there is no {request.method} {request.path}", web.HTTPNotFound)

    def _require(self, condition, complaint, error=web.HTTPBadRequest):
        if not condition:
            self.complaints.append(complaint)
            raise error(text=complaint)

    def _authorize(self, request, tokens, scheme="Bearer"):
        given, _, token = request.headers.get("Authorization", "").partition(" ")
        if token in self._tokens["expired"]:
            raise web.HTTPUnauthorized
        complaint = f"{request.method} {request.path} came with a wrong token"
        self._require(given == scheme and token in tokens, complaint, web.HTTPUnauthorized)
        return token

    def _as_app(self, request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        try:
            claims = jwt.decode(token, app_key().public_key(), ["RS256"], issuer=APP_ID)
        except jwt.InvalidTokenError:
            raise _rest_error(
                web.HTTPUnauthorized, "A JSON web token could not be decoded"
            ) from None
        self._require(claims["iat"] < time.time() - 30, "the JWT allows for no skew")
        self._require(claims["exp"] <= time.time() + 600, "the JWT lasts too long")

    def _scope(self, request):
        if (scope := request.match_info["scope"]) not in SCOPES.values():
            raise _rest_error(web.HTTPNotFound, "Not Found")
        return scope

    def _set(self, request):
        found = [s for s in self.sets.values() if str(s.id) == request.match_info["set"]]
        if not found:
            raise _exception(web.HTTPNotFound, "RunnerScaleSetNotFoundException")
        return found[0]

    def _session(self, request, id):
        if (scale_set := self._set(request)).session != id:
            raise _exception(web.HTTPBadRequest, "RunnerScaleSetSessionExpiredException")
        return scale_set

    def _queue(self, request):
        self._require("sessionId" in request.query, "the queue's query was lost")
        scale_set = self._session(request, request.query["sessionId"])
        self._authorize(request, {scale_set.queue_token})
        return scale_set

    def _issue(self, kind, token=None):
        self._tokens[kind].add(token := token or secrets.token_hex(8))
        return token

    # REST

    async def installation(self, request):
        self._as_app(request)
        self._scope(request)
        return _reply({"id": INSTALLATION})

    async def access_token(self, request):
        self._as_app(request)
        return _reply({"token": self._issue("rest")}, 201)

    async def registration_token(self, request):
        if request.headers["Authorization"] not in {f"Bearer {t}" for t in self._tokens["rest"]}:
            raise _rest_error(web.HTTPUnauthorized, "Bad credentials")
        scope = self._scope(request)
        if not self.has_rights:
            raise _rest_error(web.HTTPForbidden, "Resource not accessible by integration")
        self._registering[token := self._issue("registration")] = scope
        return _reply({"token": token}, 201)

    async def admin_token(self, request):
        token = self._authorize(request, self._tokens["registration"], "RemoteAuth")
        path = next(path for path, scope in SCOPES.items() if scope == self._registering[token])
        expected = {"url": f"{self.url}/{path}", "runner_event": "register"}
        self._require(await request.json() == expected, "a registration for another scope")
        claims = {"exp": int(time.time() + self.admin_seconds), "jti": secrets.token_hex(8)}
        token = self._issue("admin", jwt.encode(claims, secrets.token_hex(32)))
        return _reply({"url": f"{self.url}/tenant/?shard=a+b", "token": token})

    # Scale sets

    async def find_group(self, request):
        name = request.query["groupName"]
        return _listing([{"id": GROUPS[name], "name": name}] if name in GROUPS else [])

    async def find_set(self, request):
        found = self.sets.get(request.query["name"])
        is_there = found and str(found.group) == request.query["runnerGroupId"]
        return _listing([_described(found)] if is_there else [])

    async def create_set(self, request):
        body = await request.json()
        self._require(body["name"] not in self.sets, "a second set of one name")
        self._require(body["runnerGroupId"] in GROUPS.values(), "a set in no group")
        self._require(body["RunnerSetting"] == {"disableUpdate": True}, "runners would update")
        self._require({label["type"] for label in body["labels"]} == {"System"}, "a label's type")
        labels = [label["name"] for label in body["labels"]]
        return _reply(_described(self.add_set(body["name"], *labels, group=body["runnerGroupId"])))

    async def open_session(self, request):
        self._require((await request.json())["ownerName"], "a session with no owner")
        if (scale_set := self._set(request)).session:
            raise _exception(web.HTTPConflict, "RunnerScaleSetSessionConflictException")
        scale_set.session, scale_set.acknowledged = str(uuid.uuid4()), 0
        return self._renewed(scale_set)

    async def refresh_session(self, request):
        return self._renewed(self._session(request, request.match_info["session"]))

    def _renewed(self, scale_set):
        scale_set.queue_token = secrets.token_hex(8)
        session = {
            "sessionId": scale_set.session,
            "messageQueueUrl": f"{self.url}/queue/{scale_set.id}?sessionId={scale_set.session}",
            "messageQueueAccessToken": scale_set.queue_token,
        }
        return _reply(session | {"statistics": scale_set.statistics})

    async def close_session(self, request):
        self._session(request, request.match_info["session"]).session = None
        return web.Response(status=204)

    async def poll(self, request):
        scale_set, headers = self._queue(request), request.headers
        self._require(headers["Accept"] == "application/json; api-version=6.0-preview", "Accept")
        last = str(scale_set.acknowledged) if scale_set.acknowledged else None
        self._require(request.query.get("lastMessageId") == last, "a wrong lastMessageId")
        self._require(headers["X-ScaleSetMaxCapacity"].isdecimal(), "a capacity that is no count")
        scale_set.capacities.append(int(headers["X-ScaleSetMaxCapacity"]))
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline:
            with self._lock:
                self._route(self._queue(request))
                if scale_set.items and not scale_set.messages:
                    batch, scale_set.items = scale_set.items[:50], scale_set.items[50:]
                    kind = {"messageType": "RunnerScaleSetJobMessages", "body": json.dumps(batch)}
                    scale_set.messages.append(kind | {"messageId": next(self._numbers)})
                if scale_set.messages:
                    return _reply({"statistics": scale_set.statistics} | scale_set.messages[0])
            await asyncio.sleep(0.01)
        return web.Response(status=202)

    def _route(self, scale_set):
        labels = {label.lower() for label in scale_set.labels}
        for entry in [entry for entry in self.queued if entry[1] <= labels]:
            if self.must_acquire:
                scale_set.available[request := next(self._numbers)] = entry[0]
                self.tell(scale_set, "JobAvailable", entry[0], runnerRequestId=request)
            elif scale_set.statistics["totalAssignedJobs"] < scale_set.capacity:
                self.assign(entry[0], scale_set)
            else:
                return
            self.queued.remove(entry)

    async def acknowledge(self, request):
        scale_set, id = self._queue(request), int(request.match_info["message"])
        self._require(request.content_type == "application/json", "acknowledge: Content-Type")
        if id == scale_set.acknowledged:
            raise web.HTTPNotFound
        self._require(id == scale_set.messages[0]["messageId"], "a message that was not sent")
        scale_set.acknowledged = scale_set.messages.pop(0)["messageId"]
        return web.Response(status=204)

    async def acquirable(self, request):
        jobs = [{"runnerRequestId": id} for id in self._set(request).available]
        return _listing(jobs) if jobs else web.Response(status=204)

    async def acquire(self, request):
        self._authorize(request, {(scale_set := self._set(request)).queue_token})
        won = [id for id in await request.json() if id in scale_set.available]
        for id in won:
            self.assign(scale_set.available.pop(id), scale_set)
        return _listing(won)

    # Runners

    def _registered(self):
        return [runner for runner in self.runs.runners.values() if not runner.removed]

    async def register(self, request):
        scale_set, body = self._set(request), await request.json()
        self._require(len(body["name"]) <= 64, "a runner's name is too long")
        used = [runner.name for runner in self.runs.runners.values()]
        self._require(body["name"] not in used, "a runner's name was used twice")
        runner = self.runs.register(body["name"], scale_set, body["workFolder"])
        return _reply({"runner": _reference(runner), "encodedJITConfig": runner.config})

    async def find_runner(self, request):
        name = request.query["agentName"]
        return _listing([_reference(r) for r in self._registered() if r.name == name])

    async def remove_runner(self, request):
        found = [r for r in self._registered() if str(r.id) == request.match_info["runner"]]
        if not found:
            raise _exception(web.HTTPNotFound, "AgentNotFoundException")
        if not self.runs.remove(found[0]):
            raise _exception(web.HTTPBadRequest, "JobStillRunningException")
        return web.Response(status=204)


def _exception(error, name):
    kind = f"GitHub.Actions.Runtime.WebApi.{name}, GitHub.Actions.Runtime.WebApi"
    return error(text=json.dumps({"typeName": kind, "message": name}), headers={"ActivityId": "a1"})


def _rest_error(error, message):
    return error(text=json.dumps({"message": message}), headers={"X-GitHub-Request-Id": "R1"})


def _reply(value, status=200):
    body = json.dumps(value).encode("utf-8-sig")
    return web.Response(body=body, status=status, content_type="application/json")


def _listing(values):
    return _reply({"count": len(values), "value": values})


def _described(scale_set):
    labels = [{"type": "System", "name": label.lower()} for label in scale_set.labels]
    return {"id": scale_set.id, "name": scale_set.name, "labels": labels, "statistics": None}


def _reference(runner):
    return {"id": runner.id, "name": runner.name, "RunnerScaleSetId": runner.pool.id}


@asynccontextmanager
async def serving(bridge=None):
    """Hubs reach it on loopback, and runners at the address of the engine's `bridge`."""
    github, port = GitHub(), free_port()
    github.url, github.runs.url = f"http://127.0.0.1:{port}", f"http://{bridge}:{port}/runs"
    async with listening(github.app, *(f"{host}:{port}" for host in ("127.0.0.1", bridge) if host)):
        yield github
    assert github.complaints == []


@contextmanager
def serving_on_a_thread(engine):
    bridge = engine.networks.get("bridge").attrs["IPAM"]["Config"][0]
    address = bridge.get("Gateway") or bridge["Subnet"].rpartition(".")[0] + ".1"
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def call(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    try:
        yield call(stack.enter_async_context(serving(address)))
    finally:
        try:
            call(stack.aclose())
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
