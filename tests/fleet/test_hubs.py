"""Two hubs serve one fleet, and whoever reaches either is held to their role."""

import random
import subprocess

import pytest

from agent.protocol.http import RefusedError
from tests.support.cluster import WEED, new_cluster
from tests.support.fleet import HOLD, Agent, one_job, until
from tests.support.terminal import Terminal

pytestmark = pytest.mark.postgres


@pytest.fixture(scope="module")
def shared_cluster(engine, tmp_path_factory):
    with new_cluster(tmp_path_factory.mktemp("fleet")) as cluster:
        yield cluster.start({"one": [0], "two": [1], "both": [0, 1]})


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.stop_jobs()


@pytest.fixture(scope="module")
def ada(shared_cluster):
    """She reaches the first hub, which the host `two` does not."""
    return shared_cluster.user("ada", 0)


def check_storage_across_hubs(ada):
    """The host `one` stores through one hub, and `two` reads through the other."""
    (ada.project / "tracked").write_text("from the snapshot\n")
    cache = {"uses": "actions/cache@v4", "with": {"path": "kept", "key": "k"}}
    make = [
        cache,
        {"run": "mkdir kept; head -c 20000000 /dev/urandom > kept/data; md5sum kept/data > sum"},
        {"uses": "actions/upload-artifact@v4", "with": {"name": "sums", "path": "sum"}},
    ]
    check = [
        {"uses": "actions/checkout@v4"},
        cache,
        {"uses": "actions/download-artifact@v4", "with": {"name": "sums"}},
        {"run": "cat tracked; md5sum -c sum; seq 200000"},
    ]
    jobs = {
        "make": {"runs-on": "one", "steps": make},
        "check": {"runs-on": "two", "needs": "make", "steps": check},
    }
    ended = ada.results({"on": "push", "jobs": jobs}, status=0)
    assert [job["host"] for job in ended.values()] == ["one", "two"]
    lines = ended["check"]["log"].splitlines()
    assert {"from the snapshot", "kept/data: OK"} <= set(lines)
    assert [line for line in lines if line.isdecimal()] == [str(n + 1) for n in range(200000)]
    ada("artifacts", ended["check"]["run"], "--download", "got")
    assert (ada.project / "got/sums/sum").read_text().endswith("kept/data\n")


def test_blobs_in_a_shared_folder(cluster, ada):
    check_storage_across_hubs(ada)
    assert list(cluster.folder.glob("blobs/runs/*/logs/*"))


@pytest.mark.skipif(not WEED, reason="needs SeaweedFS: see scripts/setup")
def test_blobs_in_s3(engine, tmp_path):
    with new_cluster(tmp_path) as cluster:
        cluster.use_s3()
        check_storage_across_hubs(cluster.start({"one": [0], "two": [1]}).user("ada", 0))
        assert sum(file.stat().st_size for file in tmp_path.glob("s3/*.dat")) > 20_000_000
        assert not (tmp_path / "blobs").exists()


def test_live_logs_shells_and_copies_cross_between_hubs(cluster, ada):
    job = ada.background(f"echo first; {HOLD}; echo second; cat /tmp/fix", "--runs-on", "two")
    follower = ada.spawn("logs", "-f", job)
    assert "first\n" in iter(follower.stdout.readline, "")

    data = random.Random(1).randbytes(3 << 20)  # several times the relay's window
    (ada.project / "sent").write_bytes(data)
    ada("cp", "sent", f"{job}:/tmp/there")
    ada("cp", f"{job}:/tmp/there", "back")
    assert (ada.project / "back").read_bytes() == data
    assert ada("attach", job, "--", "sh", "-c", "cat; exit 7", input="hi", status=7).stdout == "hi"
    with Terminal(ada, "attach", job) as terminal:
        terminal.prompt()
        assert terminal.ask("echo mended | tee /tmp/fix") == "mended"
    cluster.hosts["two"].release(job)
    assert "second\nmended\n" in follower.stdout.read()


def test_only_the_submitter_or_an_admin_reaches_into_a_job_until_revoked(cluster, ada):
    bob, admin = cluster.user("bob", 1), cluster.user("grace", 0, "admin")
    job = bob.background(f"echo up; {HOLD}", "--runs-on", "one")
    ada.wait_for_line(job, "up")
    for command in (["cancel", job], ["attach", job, "--", "true"], ["halt", job]):
        assert "is bob's. Only they or an admin" in ada(*command, status=2).stderr
    admin("attach", job, "--", "true")

    shell = bob.spawn("attach", job, "--", "sh", "-c", "echo in; sleep 999", stdin=subprocess.PIPE)
    assert shell.stdout.readline() == "in\n"
    assert admin("token", "revoke", "bob").stdout == "Revoked 1 token.\n"  # on the other hub
    assert shell.wait(60) == 3
    assert "revoked" in bob("jobs", status=2).stderr
    admin("cancel", job)
    assert ada.wait_for(job, "cancelled")["reason"] == "cancelled by grace"


def test_a_secret_goes_only_to_its_jobs_host_and_is_then_erased(cluster, ada):
    secret = "swordfish-9f8e7d"

    def files_with_it():
        command = ["grep", "-rlFs", "-D", "skip", secret, cluster.folder, cluster.postgres.data]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()

    step = {"run": f'echo "$T" | rev; echo "$T"; {HOLD}', "env": {"T": "${{ secrets.T }}"}}
    run = ada.submit(one_job([step], runs_on="two"), "--secret", f"T={secret}")
    ada.wait_for_line(job := f"{run}.1", "***")
    assert secret[::-1] in ada.log(job)
    is_stored = f"SELECT secrets IS NOT NULL FROM runs WHERE id = {run}"
    assert cluster.sql(is_stored) == ["t"]
    assert all(file.startswith(str(cluster.hosts["two"].state)) for file in files_with_it())

    stranger = cluster.client(0, cluster.hosts["one"])
    for method, path in [
        ("POST", "/hosts/two/orders"),
        ("POST", f"/attempts/{job}-1/log"),
        ("GET", f"/attempts/{job}-1/snapshot"),
    ]:
        with pytest.raises(RefusedError) as refusal:
            stranger.call(method, path)
        assert refusal.value.status == 403

    cluster.hosts["two"].release(job)
    ada.wait_for(job, "succeeded")
    until(lambda: not files_with_it(), "the secret to be erased")
    assert cluster.sql(is_stored) == ["f"]


def test_plain_http_and_unknown_authorities_are_refused(cluster, tmp_path):
    hub, stranger = cluster.hubs[0], Agent(tmp_path)
    for command in ("join", "login"):
        said = stranger(command, hub.url.replace("https", "http"), "token", status=2).stderr
        assert "in the clear" in said
    assert "Check hub.ca_file" in stranger("login", hub.url, "token", status=3).stderr
    assert not (tmp_path / "token").exists()
    stranger.configure(hub={"listen": f"{cluster.switch.address}:8443"})
    assert "Set hub.tls_cert and hub.tls_key" in stranger("hub", status=2).stderr
    (tmp_path / "token").write_text("token")
    stranger.configure(hub={"url": f"http://{hub.address}", "token_file": str(tmp_path / "token")})
    assert "in the clear" in stranger("serve", status=2).stderr


def test_a_hosts_credential_is_private_and_a_login_does_not_replace_it(cluster, ada):
    file = (host := cluster.hosts["one"]).folder / "token"
    before = file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    said = host("login", cluster.hubs[0].url, (ada.folder / "token").read_text(), status=2).stderr
    assert "this host's credential" in said
    assert file.read_text() == before


def test_a_host_without_the_link_local_block_takes_no_jobs_until_that_is_waived(cluster, ada):
    containers = {"network": "bridge", "blocked_ranges": [f"{cluster.switch.address}/32"]}
    host = cluster.add_host("bare", [0], containers=containers)
    host.confine("setpriv", "--bounding-set", "-net_admin")
    cluster.join(host).start()
    jobs = [who.background("true", "--runs-on", "bare") for who in (ada, cluster.hubs[0])]
    for job in jobs:
        until(lambda job=job: "cannot block link-local" in (ada.job(job)["reason"] or ""), "why")
    host.stop()
    host.configure(containers={"waive_block": True})
    host.start()
    for job in jobs:
        ada.wait_for(job, "succeeded")

    assert "is online" in cluster.hubs[0]("forget", "bare", status=2).stderr
    host.stop()
    until(lambda: cluster.states()["bare"] == "offline", "the hub to notice")
    cluster.hubs[1]("forget", "bare")
    assert "bare" not in cluster.states()
    assert "bare" not in [token["name"] for token in cluster.hubs[0].json("token", "list")]
