"""The settings, their errors, and the example file."""

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import pytest
from pydantic import BaseModel

from agent.config import Settings, load_settings
from agent.protocol.errors import UsageError

EXAMPLE = Path(__file__).parents[1] / "config.example.toml"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (file := tmp_path / "config.toml").write_bytes(
            text.encode() if isinstance(text, str) else text
        )
        return load_settings(file)

    return load


def undocumented(kind, table, prefix=""):
    """The settings of the model `kind` that `table` lacks."""
    if get_origin(kind) is dict:
        inner = get_args(kind)[1]
        if is_section(inner):
            yield from undocumented(inner, next(iter(table.values()), {}), f"{prefix}NAME.")
    elif is_section(kind):
        hints = get_type_hints(kind)
        for name in getattr(kind, "model_fields", None) or hints:
            if name not in table:
                yield prefix + name
            elif name != "grants" or not prefix.startswith("profiles"):  # as under [host.grants]
                yield from undocumented(hints[name], table[name], f"{prefix}{name}.")


def is_section(kind):
    return dataclasses.is_dataclass(kind) or (
        isinstance(kind, type) and issubclass(kind, BaseModel)
    )


def test_the_example_shows_the_defaults(load):
    assert load_settings(EXAMPLE).model_dump() == load("").model_dump()


def test_the_example_has_every_setting_and_its_examples_are_valid(load):
    text = re.sub(r"^#: ", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    assert load(text).profiles["iree-w7900"].memory == 64 << 30
    assert list(undocumented(Settings, tomllib.loads(text))) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[host]\nname = 'a'\nmax_job = 3", r":3: there is no setting 'host.max_job'.*'max_jobs'"),
        ("\n[contianers]\npull = 'never'", r":2: .*Did you mean 'containers'"),
        ("[devices]\n\ntpu_subslice = true", r":3: .*Did you mean 'tpu_subslices'"),
        ("[profiles.a]\n[profiles.'b.c']\nimgae = 'x'", r":3: .*Did you mean 'image'"),
        ("[health.probes.amd]\nimage = 'x'\ncomand = []", r":3: .*Did you mean 'command'"),
        ("[host]\nMax_Jobs = 3", r":2: .*Did you mean 'max_jobs'"),
        ("[containers]\npull = 'sometimes'", r":2: 'containers.pull' is wrong: .*'missing'"),
        ("\nhost.max_jobs = 0", r":2: 'host.max_jobs' is wrong: .*greater than 0"),
        ("[metrics]\nlisten = '9464'", r":2: .*HOST:PORT"),
        ("[host]\nlabels = ['a', 3]", r":2: 'host.labels' is wrong"),
        ("[profiles.p]\ngrants = { privileged = true }", r":1: .*who may use it"),
        ("[hub]\ndatabase = 'mysql://a:hunter2@b/c'", r":2: (?!.*hunter2).*postgresql://"),
        ("[host]\nname = w7900", r":2: this is not valid TOML"),
        ("[host]".encode("utf-16"), r": this is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(UsageError, match=f"config.toml{message}"):
        load(text)


def test_a_file_from_windows_is_read(load):
    assert load("\ufeff[host]\r\nmax_jobs = 3\r\n").host.max_jobs == 3


def test_the_environment_wins_and_leaves_the_rest_of_the_section(load, monkeypatch):
    monkeypatch.setenv("FLEET_HOST__MAX_JOBS", "2")
    host = load("[host]\nmax_jobs = 5\nlabels = ['a']").host
    assert (host.max_jobs, host.labels) == (2, ["a"])


@pytest.mark.parametrize(
    "variable", ["FLEET_HOST__MAX_JOBS", "FLEET_HOST__MAX_JOB", "FLEET_HOST__LABELS"]
)
def test_a_bad_variable_is_named(load, monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(UsageError, match=f"^{variable}: "):
        load("")


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.toml: No such file"):
        load_settings(tmp_path / "absent.toml")
