import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.containers.program import command_line, split_arguments


@pytest.mark.parametrize(
    ("entrypoint", "args", "expected"),
    [
        (None, [], "own default"),
        (None, ["a"], "own a"),
        ("other", [], "other"),
        ("other", ["a"], "other a"),
        ("", ["a"], "a"),
    ],
)
def test_the_command_is_what_docker_run_would_start(entrypoint, args, expected):
    image = {"Entrypoint": ["own"], "Cmd": ["default"]}
    assert command_line(image, entrypoint, args) == expected.split()


def test_only_double_quotes_group_arguments():
    text = """ it's "a b"c  \\"d 'e f' "" g\\h "open end\n"""
    assert split_arguments(text) == ["it's", "a bc", '"d', "'e", "f'", "", "g\\h", "open end"]


@given(st.lists(st.text("a '\"\\\t")))
def test_splitting_undoes_the_quoting_that_dotnet_expects(words):
    assert split_arguments(subprocess.list2cmdline(words)) == words
