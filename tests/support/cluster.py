"""A fleet of real processes: PostgreSQL, hubs and daemons, each hub and daemon in its own network
namespace. They share the test bed's engine, and talk TLS over a switch whose cables can be cut.
"""

import itertools
import os
import shlex
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from urllib.request import Request, urlopen

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.cli.client import Client
from agent.protocol.endpoint import endpoint
from agent.protocol.errors import UnreachableError
from tests.support.fleet import AGENT, Agent, until, write_files
from tests.support.hosts import amd_host
from tests.support.postgres import running_postgres

HUB_NAME, HUB_PORT = "hub.test", 8443
WEED = shutil.which("weed") or shutil.which(Path(__file__).parents[2] / ".cache/seaweedfs/bin/weed")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def together(action, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(action, items))


class Switch:
    """A bridge in a namespace of its own, where the engine's firewall does not apply."""

    def __init__(self):
        assert "TESTBED_GROUP" in os.environ, "a cluster needs the test bed: see scripts/testbed"
        number = next(
            n
            for n in range(250)
            if not subprocess.call(["ip", "netns", "add", f"sw{n}"], stderr=subprocess.DEVNULL)
        )
        self.name = f"sw{number}"
        self._addresses = (f"10.77.{number}.{n}" for n in itertools.count(1))
        self._namespaces = [self.name]
        ip(f"-n {self.name} link add name switch up type bridge")
        ip(f"link add {self.name} type veth peer name bed netns {self.name}")
        self.address = self._connect("", self.name, "bed")

    def add(self, port):
        """Returns the new machine's namespace and address."""
        self._namespaces.append(namespace := f"{self.name}-{port}")
        ip(f"netns add {namespace}")
        ip(f"-n {namespace} link set lo up")
        ip(f"-n {namespace} link add eth0 type veth peer name {port} netns {self.name}")
        return namespace, self._connect(f"-n {namespace}", "eth0", port)

    def _connect(self, within, device, port):
        ip(f"{within} address add {(address := next(self._addresses))}/24 dev {device}")
        ip(f"{within} link set dev {device} up")
        self.mend(port)
        return address

    def cut(self, port):
        """Packets vanish, and neither end is told."""
        ip(f"-n {self.name} link set dev {port} nomaster")

    def mend(self, port):
        ip(f"-n {self.name} link set dev {port} master switch up")

    def close(self):
        ip(f"link delete {self.name}")
        for namespace in reversed(self._namespaces):
            ip(f"netns delete {namespace}")


def write_certificates(folder, addresses):
    """An authority's ca.pem, and hub.pem and hub.key for HUB_NAME and `addresses`."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def issue(name, key, *extensions):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=1),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate = builder.sign(ca_key, hashes.SHA256())
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    issue("ca", ca_key, x509.BasicConstraints(True, None), signs_certificates)
    names = [x509.DNSName(HUB_NAME), *(x509.IPAddress(ip_address(a)) for a in addresses)]
    issue("hub", key, x509.SubjectAlternativeName(names))
    (folder / "hub.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


class Machine(Agent):
    """A hub or a host. Its commands run in its own network namespace."""

    def __init__(self, cluster, name, command, **settings):
        super().__init__(cluster.folder / name, **settings)
        self.name = name
        self.variables = {}
        self._command = command
        self._switch = cluster.switch
        self._namespace, self.address = self._switch.add(name)
        self.url = f"https://{self.address}:{HUB_PORT}"
        self.confine()
        self.resolve_hub_to([])

    @property
    def env(self):
        return super().env | {"RESOLV_MULTI": "on"} | self.variables

    def configure(self, **settings):
        if self.config.exists():  # `agent join` has added to it
            self.settings = tomllib.loads(self.config.read_text())
        super().configure(**settings)

    def resolve_hub_to(self, hubs):
        lines = ["127.0.0.1 localhost", *(f"{hub.address} {HUB_NAME}" for hub in hubs), ""]
        (self.folder / "hosts").write_text("\n".join(lines))

    def inside(self, *command):
        own_names = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
        network = ["nsenter", f"--net=/run/netns/{self._namespace}"]
        return [*network, *own_names, self.folder / "hosts", *command]

    def confine(self, *wrapper):
        """From now on, `agent` runs in the machine's namespaces, and under `wrapper`."""
        command = shlex.join(map(str, self.inside(*wrapper, AGENT)))
        write_files(self.folder, {"agent": f'#!/bin/sh\nexec {command} "$@"\n'})

    def __call__(self, *arguments, **options):
        return super().__call__(*arguments, executable=self.folder / "agent", **options)

    def spawn(self, *arguments, **options):
        return super().spawn(*arguments, executable=self.folder / "agent", **options)

    def launch(self):
        with (self.folder / "daemon.log").open("a") as log:
            self.daemon = self.spawn(self._command, stdout=log)

    def start(self):
        earlier = self.daemon_log().count(self._ready_event)

        def ready():
            assert self.daemon.poll() is None, self.daemon_log()
            return self.daemon_log().count(self._ready_event) > earlier

        self.launch()
        until(ready, f"{self.name} to be ready")
        return self

    @property
    def _ready_event(self):
        return {"hub": '"event": "listening"', "serve": '"event": "registered"'}[self._command]

    def stop(self, kill=False):
        assert self.daemon.poll() is None, f"{self.name} had died:\n{self.daemon_log()[-3000:]}"
        super().stop(kill)

    def cut(self):
        self._switch.cut(self.name)

    def mend(self):
        self._switch.mend(self.name)

    def cancel_all(self):
        """The cluster does, since a host may not."""


class Cluster:
    """Hosts have two W7900s each, and their name as a label."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        self.switch = stack.enter_context(closing(Switch()))
        self.postgres = stack.enter_context(running_postgres(self.switch.address))
        self.database = self.postgres.new_database()
        self.ca_file = folder / "ca.pem"
        self.hubs = [self._machine(f"hub{n}", "hub") for n in (1, 2)]
        self.hosts = {}
        write_certificates(folder, [hub.address for hub in self.hubs])
        self.configure_hubs(
            hub={
                "listen": f"0.0.0.0:{HUB_PORT}",
                "public_url": f"https://{HUB_NAME}:{HUB_PORT}",
                "tls_cert": str(folder / "hub.pem"),
                "tls_key": str(folder / "hub.key"),
                "database": self.database,
                "blobs": str(folder / "blobs"),
                "key_file": str(folder / "secrets.key"),
            }
        )

    def _machine(self, name, command, **settings):
        return self._stack.enter_context(closing(Machine(self, name, command, **settings)))

    def configure_hubs(self, **settings):
        for hub in self.hubs:
            hub.configure(**settings)

    def start(self, hosts, **settings):
        """`hosts` gives the numbers of the hubs that each one reaches."""
        together(Machine.start, self.hubs)
        for name, numbers in hosts.items():
            self.add_host(name, numbers, **settings)
        together(lambda name: self.join(self.hosts[name]).start(), hosts)
        return self

    def add_host(self, name, hubs, **settings):
        self.hosts[name] = host = self._machine(name, "serve", **settings)
        host.configure(host={"name": name, "labels": [name]})
        host.resolve_hub_to([self.hubs[number] for number in hubs])
        amd_host(host.root)
        return host

    def join(self, host):
        token = self.hubs[0]("token", "join").stdout
        url = f"https://{HUB_NAME}:{HUB_PORT}"
        host("join", url, "--ca-file", self.ca_file, input=token)
        return host

    def user(self, name, hub, role="user"):
        """Someone at a machine of their own, who has logged in to one hub."""
        folder = next(
            f for n in itertools.count() if not (f := self.folder / f"{name}{n}").exists()
        )
        user = self._stack.enter_context(closing(Agent(folder)))
        token = self.hubs[hub]("token", "create", name, "--role", role).stdout
        user("login", self.hubs[hub].url, "--ca-file", self.ca_file, input=token)
        return user

    def client(self, hub, owner):
        """For calls to the API with the token of a host or a user."""
        token = (owner.folder / "token").read_text().strip()
        return Client(owner.state, endpoint(self.hubs[hub].url, token, self.ca_file, False))

    def sql(self, statement):
        return self.postgres.sql(self.database, statement)

    def states(self):
        """Of the hosts, by name."""
        views = Client(self.hubs[0].state).call("GET", "/fleet")["hosts"]
        return {view["host"]["name"]: view["host"]["state"] for view in views}

    def wait_until_ready(self):
        def ready():
            try:
                states = self.states()
            except UnreachableError:
                return False
            return all(states[name] == "ready" for name, host in self.hosts.items() if host.daemon)

        until(ready, "the hosts to be ready")

    def stop_jobs(self):
        hub = Client(self.hubs[0].state)
        for run in self.sql("SELECT id FROM runs WHERE finished_at IS NULL") * 2:
            hub.call("POST", f"/jobs/{run}/cancel")
        until(lambda: not list(self.folder.glob("*/state/jobs/*")), "the jobs to end")

    def use_s3(self):
        """Starts an S3 server for the hubs, in a namespace with no route beyond the switch."""
        namespace, address = self.switch.add("s3")
        (data := self.folder / "s3").mkdir()
        keys = {"AWS_ACCESS_KEY_ID": "fleet", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
        command = [
            *("nsenter", f"--net=/run/netns/{namespace}", WEED, "server", "-s3", f"-dir={data}"),
            *(f"-ip={address}", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=20", "-volume.minFreeSpace=0"),
        ]
        with (data / "log").open("w") as log:
            server = subprocess.Popen(
                command, env=os.environ | keys, cwd=data, stderr=log, stdout=log
            )
        self._stack.enter_context(server)
        self._stack.callback(server.kill)

        def has_bucket():
            assert server.poll() is None, (data / "log").read_text()
            try:
                urlopen(f"http://{address}:8333/healthz", timeout=10).close()
                urlopen(Request(f"http://{address}:8888/buckets/tests/", method="POST")).close()
            except OSError:
                return False
            return True

        until(has_bucket, "the S3 server")
        self.configure_hubs(hub={"blobs": "s3://tests/fleet"})
        for hub in self.hubs:
            hub.variables = keys | {
                "AWS_ENDPOINT": f"http://{address}:8333",
                "AWS_ALLOW_HTTP": "true",
            }


@contextmanager
def new_cluster(folder):
    """Nothing but PostgreSQL runs until `start`."""
    with ExitStack() as stack:
        yield Cluster(folder, stack)
