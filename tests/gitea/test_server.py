"""From a push to a result, with a real Gitea and engine. Results are read from Gitea."""

import io
import zipfile
from contextlib import closing

import pytest

from agent.cli.doctor_forges import forge_checks
from agent.config import Settings
from agent.forges.errors import ForgeError
from tests.support.fleet import HOLD, Agent, until
from tests.support.gitea import GITEA, running_gitea
from tests.support.hosts import amd_host

pytestmark = [pytest.mark.gitea, pytest.mark.skipif(not GITEA, reason="Gitea is not installed")]

PROFILES = {
    "cpu": {},
    "pair": {"devices": "amd-x2"},
    "halting": {"devices": "amd-x2", "halt": "failure"},
    "granted": {"allow": ["repo:ada/*"], "grants": {"host_pid": True}},
    "personal": {"allow": ["user:ada"]},
}


@pytest.fixture(scope="module")
def gitea():
    with running_gitea() as server:
        yield server


@pytest.fixture(scope="module")
def agent(engine, gitea, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    patient = {"interrupt_seconds": 600, "terminate_seconds": 600}
    settings = {"gitea": gitea.settings(folder), "profiles": PROFILES, "jobs": patient}
    with closing(Agent(folder, **settings)) as agent:
        amd_host(agent.root)
        yield agent.start()


@pytest.fixture
def repo(gitea, agent):
    return gitea.repository()


def our_id(repo, job):
    return repo.wait_for_row(job, r"as job (\d+\.\d+)")[1]


PIPELINE = """
on: push
permissions: {code: read}
env: {WHERE: "${{ gitea.ref_name }}"}
jobs:
  build:
    runs-on: [self-hosted, Linux, cpu]
    timeout-minutes: 5
    strategy: {fail-fast: false, max-parallel: 2, matrix: {py: ["3.10", 4]}}
    outputs: {said: "${{ steps.say.outputs.said }}"}
    steps:
      - uses: https://gitea.example/actions/checkout@v4
      - id: say
        name: Say
        env: {KEY: "${{ secrets.KEY }}", TOKEN: "${{ github.token }}"}
        run: |
          echo "$KEY ${#KEY} $TOKEN ${{ vars.COLOUR }} $WHERE $GITHUB_SHA"
          mkdir out; cp data.txt out/${{ matrix.py }}.txt
          echo said=hello >> $GITHUB_OUTPUT
          printf unfinished
      - {if: gitea.event_name != 'push', run: exit 1}
      - uses: actions/upload-artifact@v4
        with: {name: "wheel-${{ matrix.py }}", path: out}
  test:
    needs: build
    runs-on: pair
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - run: |
          echo ${{ needs.build.result }} ${{ needs.build.outputs.said }} $(cat 3.10.txt 4.txt)
          echo cards: $(ls /dev/dri | grep -c render)
  never:
    needs: build
    if: needs.build.outputs.said == 'goodbye'
    runs-on: pair
    steps: [run: exit 1]
"""


def test_a_push_goes_green_and_so_does_its_rerun(gitea, agent, repo):
    repo.api("PUT", "/actions/secrets/KEY", {"data": "hunter2-hunter2"})
    repo.api("POST", "/actions/variables/COLOUR", {"value": "teal"})
    commit = repo.push({"data.txt": "payload\n"}, ci=PIPELINE)
    green = dict.fromkeys(("build (3.10)", "build (4)", "test"), "success") | {"never": "skipped"}
    assert repo.conclusions() == green, [repo.log(job) for job in green]

    checkout, say, skipped, upload = repo.steps("build (3.10)")
    assert say == ("success", ["▶ Say", f"*** 15 *** teal main {commit}", "unfinished"])
    assert (checkout[0], skipped, upload[0]) == ("success", ("skipped", []), "success")
    assert repo.steps("test")[1][1][1:] == ["success hello payload payload", "cards: 2"]
    assert "its condition is false" in repo.log("never")[-1]
    ours = {job["name"]: job for job in agent.json("jobs") if job["repository"] == repo.name}
    assert ours.keys() == green.keys()
    assert ours["never"]["host"] is None
    until(lambda: repo.api("GET", f"/commits/{commit}/status")["state"] == "success")

    def wheel():
        listed = {a["name"]: a["id"] for a in repo.api("GET", "/actions/artifacts")["artifacts"]}
        assert listed.keys() == {"wheel-3.10", "wheel-4"}
        content = repo.api("GET", f"/actions/artifacts/{listed['wheel-4']}/zip")
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    assert wheel() == {"4.txt": b"payload\n"}
    repo.press("rerun")
    assert repo.conclusions() == green, [repo.log(job) for job in green]
    assert not [row for job in green for row in repo.log(job) if row.startswith("warning")]
    assert wheel() == {"4.txt": b"payload\n"}
    assert gitea.runners().keys() == {"fleet-cpu", "fleet-pair", "fleet-halting", "fleet-granted"}


FAILING = """
on:
  workflow_dispatch:
    inputs:
      loud: {type: boolean, default: true}
      word: {type: string, required: true}
      count: {type: number, required: true}
jobs:
  fail:
    runs-on: cpu
    steps:
      - {name: Inputs, run: "echo ${{ inputs.word }} ${{ inputs.loud && 'loud' || 'quiet' }}"}
      - {name: Fail, run: exit 3, timeout-minutes: 2, continue-on-error: false}
      - run: echo unreached
  rescue: {needs: fail, if: failure(), runs-on: cpu, steps: [run: "echo ${{ needs.fail.result }}"]}
  deploy: {needs: fail, if: "1 == 1", runs-on: cpu, steps: [run: echo deployed]}
  invalid: {runs-on: cpu, steps: [run: "echo ${{ nonsense.x }}"]}
  computed:
    runs-on: cpu
    strategy: {matrix: "${{ fromJSON(inputs.word) }}"}
    steps: [run: "echo ${{ matrix.n }}"]
  imageless: {runs-on: cpu, container: absent, steps: [run: echo]}
"""


def test_failures_say_why(repo):
    repo.push(ci=FAILING)
    repo.dispatch("ci", word="hi", loud="false")
    failed = dict.fromkeys(("fail", "invalid", "computed", "imageless"), "failure")
    assert repo.conclusions() == failed | {"rescue": "success", "deploy": "skipped"}
    inputs, fail, unreached = repo.steps("fail")
    assert (inputs, unreached) == (("success", ["▶ Inputs", "hi quiet"]), ("skipped", []))
    assert fail[0] == "failure"
    assert "3" in fail[1][-1]
    assert "failure" in repo.log("rescue")
    assert "nonsense" in repo.log("invalid")[0]
    assert "Gitea drops a matrix" in repo.log("computed")[0]
    assert "absent" in repo.log("imageless")[-1]
    assert repo.steps("imageless") == [("skipped", [])]


STUBBORN = """
on: {push: {branches: [main]}}
jobs:
  first:
    if: always()
    runs-on: pair
    steps:
      - run: trap '' INT TERM; echo waiting; sleep 600
      - {if: always(), run: sleep 600}
"""


def test_a_job_is_fetched_only_with_room_which_a_cancel_frees(agent, engine, repo):
    repo.push(first=STUBBORN)
    repo.wait_for_row("first", "^waiting$")
    until(lambda: repo.steps("first")[0][0] == "running")
    job = "{runs-on: %s, steps: [run: echo]}"
    repo.push(
        branch="more", more=f"on: push\njobs: {{second: {job % 'pair'}, free: {job % 'cpu'}}}"
    )
    until(lambda: repo.jobs().get("free", {}).get("status") == "completed")
    assert repo.jobs()["second"]["status"] == "queued"

    first = our_id(repo, "first")
    repo.press("cancel")
    assert agent.wait_for(first, "cancelled")["reason"] == "cancelled in Gitea"
    assert repo.conclusions() == {"first": "cancelled", "second": "success", "free": "success"}
    until(lambda: not agent.leftovers(engine), "the containers to go")


RIVALS = """
on: push
jobs:
  many: {runs-on: pair, strategy: {matrix: {n: [1, 2, 3]}}, steps: [run: echo]}
  one: {runs-on: halting, steps: [run: echo]}
"""


def test_profiles_that_share_devices_take_turns(agent, repo):
    repo.push(ci=RIVALS)
    assert set(repo.conclusions().values()) == {"success"}
    runs = {job: int(our_id(repo, job).partition(".")[0]) for job in repo.jobs()}
    assert "one" in sorted(runs, key=runs.get)[:2]


HALTING = """
on: push
jobs:
  halt:
    runs-on: halting
    steps: [run: test -e mended]
"""


def test_a_halted_job_stays_alive_and_can_be_mended(gitea, agent, repo):
    repo.push(ci=HALTING)
    job = repo.wait_for_row("halt", r"agent attach (\S+)$")[1]
    newest = "SELECT updated FROM action_task ORDER BY id DESC LIMIT 1"
    [(halted_at,)] = gitea.sql(newest)
    until(lambda: gitea.sql(newest)[0][0] > halted_at + 1, "a heartbeat")
    assert repo.jobs()["halt"]["status"] == "in_progress"
    agent("attach", job, "--", "touch", "mended")
    agent("retry", job)
    assert repo.conclusions() == {"halt": "success"}


CALLER = """
on: push
jobs:
  call:
    uses: ./.gitea/workflows/called.yml
    with: {label: pair, fast: true}
    secrets: inherit
  after: {needs: call, runs-on: cpu, steps: [run: "echo got ${{ needs.call.outputs.cards }}"]}
  lost: {uses: ./.gitea/workflows/absent.yml}
"""
CALLED = """
on:
  workflow_call:
    inputs: {label: {type: string}, fast: {type: boolean}}
    outputs: {cards: {value: "${{ jobs.big.outputs.cards }}"}}
jobs:
  big:
    needs: small
    runs-on: ${{ inputs.label }}
    outputs: {cards: "${{ steps.count.outputs.cards }}"}
    steps: [{id: count, run: "echo cards=$(ls /dev/dri | grep -c render) >> $GITHUB_OUTPUT"}]
  small:
    runs-on: ubuntu-latest
    strategy: {matrix: {n: [1, 2]}}
    steps:
      - run: test ! -e /dev/dri; echo leg ${{ matrix.n }} ${{ inputs.fast }} ${{ gitea.ref_name }}
"""


def test_a_called_workflows_jobs_each_get_their_devices(repo):
    repo.push(ci=CALLER, called=CALLED)
    expected = {"call": "success", "after": "success", "lost": "failure"}
    assert repo.conclusions() == expected, repo.log("call")
    assert "got 2" in repo.log("after")
    rows = repo.log("call")
    assert sorted(row for row in rows if row.startswith("leg")) == [
        "leg 1 true main",
        "leg 2 true main",
    ]
    assert sum(row.startswith("▷ call / ") for row in rows) == 3
    assert sum(row.startswith("· call / ") and row.endswith(" succeeded") for row in rows) == 3
    assert "absent.yml: HTTP 404" in repo.log("lost")[0]


PULL = """
on: pull_request
jobs:
  plain: {runs-on: cpu, steps: [uses: actions/checkout@v4, run: cat new.txt]}
  granted: {runs-on: granted, steps: [run: echo]}
"""


def test_a_forks_pull_request_gets_no_grants(gitea, repo):
    repo.push(ci=PULL)
    gitea.api("POST", "/orgs", {"username": "other"})
    fork = type(repo)(gitea, repo.api("POST", "/forks", {"organization": "other"})["full_name"])
    fork.push({"new.txt": "from the fork\n"}, branch="topic")
    repo.api("POST", "/pulls", {"title": "Change", "base": "main", "head": "other:topic"})
    assert repo.conclusions() == {"plain": "success", "granted": "failure"}
    assert "from the fork" in repo.log("plain")
    assert "never serves a fork" in repo.log("granted")[-1]


COUNTING = f"""
on: push
jobs:
  count:
    runs-on: cpu
    steps:
      - {{name: Flood, run: seq 30000}}
      - name: Trickle
        run: |
          n=30000
          {HOLD.replace("do sleep", "do n=$((n + 1)); echo $n; sleep")}
          echo last $n
"""


def test_the_log_resumes_after_each_restart(gitea, agent, repo):
    def wait_for_more():
        before = len(repo.log("count"))
        until(lambda: len(repo.log("count")) > before + 2, "the log to grow")

    repo.push(ci=COUNTING)
    repo.wait_for_row("count", "^30002$")
    runners = {runner["id"] for runner in gitea.runners().values()}
    agent.stop(kill=True)
    agent.start()
    wait_for_more()
    assert [status for status, _ in repo.steps("count")] == ["success", "running"]
    gitea.kill()
    gitea.start()
    wait_for_more()
    agent.release(our_id(repo, "count"))

    assert repo.conclusions() == {"count": "success"}
    (_, flood), (_, [_, *trickle, last]) = repo.steps("count")
    assert flood[1:] + trickle == [str(n) for n in range(1, int(last.split()[1]) + 1)]
    assert {runner["id"] for runner in gitea.runners().values()} == runners
    assert 'fleet_forge_errors_total{forge="gitea"} 0.0' not in agent.http("/metrics")[1]


async def test_the_doctor_tries_the_server_and_the_token_file(gitea, tmp_path):
    async def findings(**changes):
        settings = Settings(gitea=gitea.settings(tmp_path) | changes, profiles=PROFILES)
        return [finding async for finding in forge_checks(settings)["gitea"](settings)]

    server, profiles, token = await findings()
    assert {server.level, profiles.level, token.level} == {"ok"}
    assert profiles.message.endswith("cpu, pair, halting, granted.")
    assert (await findings(token_file=tmp_path / "absent"))[-1].level == "warning"
    with pytest.raises(ForgeError, match=r"HTTP 404.*gitea\.url"):
        await findings(url=f"{gitea.url}/elsewhere")


def test_a_deleted_runner_loses_its_job_and_registers_again(gitea, agent, repo):
    repo.push(ci=f"on: push\njobs: {{held: {{runs-on: cpu, steps: [run: '{HOLD}']}}}}")
    job, old = our_id(repo, "held"), gitea.runners()["fleet-cpu"]["id"]
    gitea.api("DELETE", f"/admin/actions/runners/{old}")
    assert "unregistered runner" in agent.wait_for(job, "cancelled")["reason"]
    until(lambda: "fleet-cpu" in gitea.runners(), "a new runner")


def test_a_job_that_the_server_times_out_is_stopped(gitea, agent, repo):
    """The last test, as it leaves the server with no patience."""
    repo.push(ci="on: push\njobs: {long: {runs-on: pair, steps: [run: sleep 600]}}")
    job = our_id(repo, "long")
    gitea.kill()
    gitea.configure(
        "[actions]\nENDLESS_TASK_TIMEOUT = 1s\n[cron.stop_endless_tasks]\nSCHEDULE = @every 1s"
    )
    gitea.start()
    assert "ENDLESS_TASK_TIMEOUT" in agent.wait_for(job, "cancelled")["reason"]
    assert repo.conclusions() == {"long": "failure"}
    until(
        lambda: f'"run": {job.partition(".")[0]}, "result"' in agent.daemon_log(), "its last report"
    )
