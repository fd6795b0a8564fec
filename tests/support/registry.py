"""A real registry on loopback, and a way to it that can be made to stall."""

import json
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

from tests.support.fleet import free_port, until

LOGIN = {"username": "ci", "password": "open-sesame"}
_HTPASSWD = "ci:$2b$04$gVSN9rvPrFAcZE4fL.fzyOKM65PEy3wn/sv.abkzRKvGVXqJyj3fa\n"


@contextmanager
def registry(folder, private=False):
    """Its port."""
    port = free_port()
    config = {
        "version": 0.1,
        "http": {"addr": f"127.0.0.1:{port}"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
    }
    if private:
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", folder / "config.yml"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            until(lambda: _listens(port), "the registry")
            yield port
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def throttled(port):
    """Another port for `port`, and an event. Until that is set, answers come as a trickle."""
    released = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                other = {self.request: far, far: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(8192):
                    other[ready].sendall(data)
                    released.wait(0.05)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1], released
        finally:
            server.shutdown()
