import pytest

from agent.workflow.expressions import Scope
from agent.workflow.matrix import expand_matrix, narrow
from agent.workflow.template import Literal, Place, TemplateError


def expand(**matrix):
    return expand_matrix(Literal(matrix, Place("ci.yml", 5, 7)), Scope({}))


def labels(**matrix):
    return [leg.label for leg in expand(**matrix)]


def test_the_last_axis_changes_fastest():
    assert labels(gpu=["amd", "nv"], py=[3.9, 3.11]) == [
        "amd, 3.9",
        "amd, 3.11",
        "nv, 3.9",
        "nv, 3.11",
    ]


def test_a_label_shows_every_scalar_that_is_not_empty():
    assert labels(a=[{"x": [1, True], "y": None, "z": ""}], b=["b"]) == ["1, true, b"]


def test_include_extends_matching_legs_and_otherwise_adds_one():
    legs = expand(
        gpu=["amd", "nv"],
        py=[11],
        include=[
            {"image": "base"},
            {"GPU": "NV", "Image": "cuda"},
            {"slow": True, "gpu": "tpu"},
            {"gpu": "tpu", "py": 12},
        ],
    )
    assert legs == [
        ({"gpu": "amd", "py": 11, "image": "base"}, "amd, 11"),
        ({"gpu": "nv", "py": 11, "Image": "cuda"}, "nv, 11"),
        ({"gpu": "tpu", "slow": True}, "tpu, true"),
        ({"gpu": "tpu", "py": 12}, "tpu, 12"),
    ]


def test_include_alone_lists_the_legs():
    assert labels(include=[{"a": 1}, {"a": 1, "b": 2}]) == ["1", "1, 2"]


def test_exclude_matches_a_part_of_a_value_and_compares_loosely():
    hosts = [{"chip": "v4", "cores": 8}, {"chip": "v5e", "cores": 8}]
    exclude = [{"host": {"chip": "V4"}, "py": "11"}]
    assert labels(host=hosts, py=[11, 12], exclude=exclude) == [
        "v4, 8, 12",
        "v5e, 8, 11",
        "v5e, 8, 12",
    ]


def test_include_brings_an_excluded_leg_back_at_the_end():
    assert labels(n=[1, 2], exclude=[{"n": 1}], include=[{"n": 1, "x": "y"}]) == ["2", "1, y"]


def test_the_limit_counts_the_legs_that_are_left():
    assert len(expand(a=list(range(17)), b=list(range(16)), exclude=[{"a": 0}])) == 256


HUGE = {f"axis{n}": list(range(10)) for n in range(30)}


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ({}, "is empty"),
        ({"include": []}, "is empty"),
        ({"a": []}, "no values for 'a'"),
        ({"a": "[1]"}, "a list for 'a', not text"),
        ({"include": {"a": 1}}, "a list for 'include'"),
        ({"a": [1], "exclude": [{}]}, "must be a mapping with a key"),
        ({"python": [1], "exclude": [{"pyton": 1}]}, "Did you mean 'python'"),
        (HUGE, "over 256 legs"),
        ({"a": list(range(256)), "include": [{"a": -1}]}, "over 256 legs"),
        (HUGE | {"exclude": [{"axis0": 0}]}, "before 'exclude'"),
        ({"a": list(range(2000))}, "over 1,024 values"),
        ({"a": [1], "exclude": [{"a": 2}] * 513}, "over 512 items"),
        ({"a": list(range(20)), "include": [{"b": "x" * 2**20}]}, "legs hold over"),
    ],
)
def test_a_bad_matrix_names_its_place_and_cause(matrix, message):
    with pytest.raises(TemplateError, match=f"^ci.yml:5:7: .*{message}"):
        expand(**matrix)


@pytest.mark.parametrize(
    ("narrowing", "positions"),
    [
        ({"py": ["3.10"]}, [0]),
        ({"py": ["3.1", "3.12"]}, [0, 1]),
        ({"py": ["3.12"], "slow": ["false"]}, []),
        ({"slow": ["True"]}, [1]),
        ({"host.chip": ["V4"]}, [2]),
        ({"elsewhere": ["x"]}, [0, 1, 2]),
    ],
)
def test_narrowing(narrowing, positions):
    legs = [{"py": 3.1, "slow": False}, {"py": "3.12", "slow": True}, {"host": {"chip": "v4"}}]
    assert narrow(legs, narrowing) == positions
