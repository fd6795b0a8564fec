import pytest

from agent.workflow.expressions import Scope
from agent.workflow.sections import (
    Concurrency,
    Container,
    Credentials,
    Strategy,
    evaluate_concurrency,
    evaluate_container,
    evaluate_image,
    evaluate_labels,
    evaluate_services,
    evaluate_strategy,
)
from agent.workflow.template import TemplateError
from tests.support.workflows import parse_job

WHOLE = "${{ vars.it }}"


def section(key, text):
    other = "" if key == "runs-on" else "\nruns-on: x"
    return getattr(parse_job(f"{key}: {text}{other}"), key.replace("-", "_"))


def given(value):
    return Scope({"vars": {"it": value}})


@pytest.mark.parametrize(
    ("text", "value", "labels"),
    [
        ("gpu", None, ("gpu",)),
        (f"[linux, '{WHOLE}']", ["gpu", "big"], ("linux", "gpu", "big")),
        (f"[linux, '{WHOLE}']", "", ("linux",)),
        ("{group: org/lab, labels: gpu}", None, ("lab", "gpu")),
        (WHOLE, ["a", "b"], ("a", "b")),
        (WHOLE, {"labels": ["a"]}, ("a",)),
    ],
)
def test_labels(text, value, labels):
    assert evaluate_labels(section("runs-on", text), given(value)) == labels


def test_a_container_written_out_or_computed():
    value = {
        "image": "docker://debian",
        "credentials": {"username": "me", "password": "pw"},
        "env": {"A": 1},
        "options": "--cpus 2",
        "ports": [80],
        "volumes": ["data:/data"],
    }
    expected = Container(
        "debian", Credentials("me", "pw"), {"A": "1"}, "--cpus 2", ("80",), ("data:/data",), "", ""
    )
    for text in (str(value), WHOLE, f"{{'${{{{ insert }}}}': '{WHOLE}'}}"):
        assert evaluate_container(section("container", text), given(value)) == expected


@pytest.mark.parametrize("text", [WHOLE, f"{{image: '{WHOLE}', options: -t}}", "''"])
@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_image_means_no_container(text, empty):
    assert evaluate_container(section("container", text), given(empty)) is None
    assert evaluate_image(section("container", text), given(empty)) is None


def test_the_image_is_evaluated_apart_from_what_needs_secrets():
    container = section("container", "{image: debian, env: {A: '${{ fromJSON(secrets.A) }}'}}")
    scope = Scope({"secrets": {"A": "not JSON"}})
    assert evaluate_image(container, scope) == "debian"
    with pytest.raises(TemplateError):
        evaluate_container(container, scope)


def test_without_its_secret_a_container_has_no_credentials():
    text = "{image: debian, credentials: {username: me, password: '${{ secrets.A }}'}}"
    assert evaluate_container(section("container", text), Scope({})).credentials is None


def test_services():
    text = f"{{cache: redis, db: {{image: postgres, command: -F}}, spare: '{WHOLE}'}}"
    services = evaluate_services(section("services", text), given(""))
    assert {name: (it.image, it.command) for name, it in services.items()} == {
        "cache": ("redis", ""),
        "db": ("postgres", "-F"),
    }
    assert evaluate_services(section("services", WHOLE), given({"a": "b"}))["a"].image == "b"


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        (f"ci-{WHOLE}", "main", Concurrency("ci-main", False)),
        (f"{{group: a, cancel-in-progress: '{WHOLE}'}}", True, Concurrency("a", True)),
        (WHOLE, {"group": "a", "cancel-in-progress": True}, Concurrency("a", True)),
        (WHOLE, "", None),
    ],
)
def test_concurrency(text, value, expected):
    assert evaluate_concurrency(section("concurrency", text), given(value)) == expected


def test_strategy():
    value = {"matrix": {"a": [1]}, "fail-fast": False, "max-parallel": 2}
    for text in (str(value), WHOLE):
        matrix, *rest = evaluate_strategy(section("strategy", text), given(value))
        assert (matrix.literal, rest) == ({"a": [1]}, [False, 2])
    assert evaluate_strategy(section("strategy", "{}"), given(None)) == Strategy(None, True, None)


@pytest.mark.parametrize(
    ("key", "evaluate", "value", "message"),
    [
        ("runs-on", evaluate_labels, None, "names no label"),
        ("container", evaluate_container, {"imgae": "a"}, "Did you mean 'image'"),
        ("container", evaluate_container, ["a"], "Expected text"),
        ("services", evaluate_services, "redis", "Expected a mapping"),
        ("strategy", evaluate_strategy, {"max-parallel": 0}, "1 or more"),
    ],
)
def test_a_bad_value_names_its_place(key, evaluate, value, message):
    with pytest.raises(TemplateError, match=rf"^ci.yml:4:\d+: .*{message}"):
        evaluate(section(key, WHOLE), given(value))
