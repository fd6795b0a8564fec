import pytest

from agent.containers.images import aliased, same_registry, short_name


@pytest.mark.parametrize(
    ("image", "expected"),
    [("a", "m/a"), ("a:1", "m/a:1"), ("a:2", "two"), ("b:1", "m/b:9"), ("ab", "ab")],
)
def test_an_alias_keeps_the_tag_unless_it_has_one(image, expected):
    assert aliased(image, {"a": "m/a", "a:2": "two", "b": "m/b:9"}) == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("docker.io/library/app", "app:latest"),
        ("index.docker.io/acme/app:1", "acme/app:1"),
        ("host:5000/library/app", "host:5000/library/app:latest"),
        ("acme/app:1@sha256:ab", "acme/app@sha256:ab"),
    ],
)
def test_names_are_shortened_as_the_engine_lists_them(image, expected):
    assert short_name(image) == expected


def test_a_mirror_is_another_registry():
    assert same_registry("a.example/one:1", "a.example/two")
    assert not same_registry("acme/app", "mirror.example/acme/app")
