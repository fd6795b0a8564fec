"""A real Prometheus with the shipped configuration, and readers for what it scrapes."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import free_port, until

REPOSITORY = Path(__file__).parents[2]
SHIPPED = REPOSITORY / "deploy/prometheus"
DASHBOARDS = sorted((REPOSITORY / "deploy/grafana/dashboards").glob("*.json"))


def program(name):
    found = shutil.which(name) or shutil.which(REPOSITORY / ".cache/tools/usr/bin" / name)
    assert found, f"{name} is missing. Run `scripts/setup tools`."
    return found


def promtool(*arguments, text=None):
    command = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def values(text, name, *by, **having):
    """The samples of one metric, keyed by the values of the labels `by`."""
    return {
        " ".join(sample.labels[label] for label in by): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and having.items() <= sample.labels.items()
    }


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def get(self, path, **query):
        """None until it is ready."""
        try:
            with urlopen(f"http://{self.address}/api/v1/{path}?{urlencode(query)}") as response:
                return json.load(response)["data"]
        except HTTPError as error:
            with error:
                if error.code != 503:
                    raise AssertionError(f"{query}: {error.read()}") from None
        except OSError:
            pass
        return None

    def query(self, expression, by="instance"):
        found = self.get("query", query=expression)["result"]
        return {series["metric"].get(by): float(series["value"][1]) for series in found}


@contextmanager
def running_prometheus(folder, name, replacements):
    """With the shipped file `name`, in which a site's own values are replaced."""
    shutil.copytree(SHIPPED, folder)
    settings = (folder / name).read_text()
    for old, new in {"30s": "1s", **replacements}.items():
        assert old in settings
        settings = settings.replace(old, str(new))
    (folder / name).write_text(settings)
    prometheus, log = Prometheus(), folder / "log"
    command = [
        program("prometheus"),
        f"--config.file={folder / name}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={prometheus.address}",
    ]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:

        def ready():
            assert process.poll() is None, log.read_text()
            return prometheus.get("query", query="1")

        try:
            until(ready, "Prometheus")
            yield prometheus
        finally:
            process.kill()
