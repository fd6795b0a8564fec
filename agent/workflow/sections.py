"""Evaluates the sections of a job that may be written out, or be one whole expression.

The parser has checked what is written out. What an expression gives is checked here, and a
`TemplateError` names its place.
"""

from collections.abc import Collection
from typing import NamedTuple

from agent.protocol.errors import did_you_mean
from agent.workflow import schema
from agent.workflow.expressions import Scope, Value
from agent.workflow.problems import quoted
from agent.workflow.shapes import fields, is_written_out
from agent.workflow.template import (
    Literal,
    MappingTemplate,
    SequenceTemplate,
    Template,
    TemplateError,
)


class Credentials(NamedTuple):
    username: str
    password: str


class Container(NamedTuple):
    image: str
    credentials: Credentials | None
    env: dict[str, str]
    options: str
    ports: tuple[str, ...]
    volumes: tuple[str, ...]
    entrypoint: str  # of a service; empty for the image's own
    command: str  # likewise


class Concurrency(NamedTuple):
    group: str
    cancel_in_progress: bool


class Strategy(NamedTuple):
    matrix: Template | None = None
    fail_fast: bool = True
    max_parallel: int | None = None


def evaluate_labels(runs_on: Template, scope: Scope) -> tuple[str, ...]:
    """The labels that a host must meet. A runner group counts as one more, by its bare name."""
    section = _Section(runs_on, scope, schema.RUNS_ON.keys, shorthand="labels")
    group = section["group"].text(scope).rpartition("/")[2]
    labels = tuple(label for label in (group, *section["labels"].texts(scope)) if label)
    if not labels:
        problem = f"'runs-on' names no label: {quoted(runs_on.source)} is empty."
        raise TemplateError(runs_on.place, problem)
    return labels


def evaluate_image(container: Template | None, scope: Scope) -> str | None:
    """The image alone, for which the scope needs no secrets. None if it is empty."""
    if container is None:
        return None
    section = _Section(container, scope, schema.CONTAINER.keys, shorthand="image")
    return _image(section, scope) or None


def evaluate_container(container: Template | None, scope: Scope) -> Container | None:
    """None if the image is empty, which is how one leg of a matrix does without a container."""
    return _container(container, scope, schema.CONTAINER.keys) if container else None


def evaluate_services(services: Template | None, scope: Scope) -> dict[str, Container]:
    """The services by name, less those whose image is empty."""
    written = _members(services, scope) if services else {}
    return {
        name: container
        for name, service in written.items()
        if (container := _container(service, scope, schema.SERVICE.keys))
    }


def evaluate_concurrency(concurrency: Template | None, scope: Scope) -> Concurrency | None:
    """None if the group is empty."""
    if concurrency is None:
        return None
    section = _Section(concurrency, scope, schema.CONCURRENCY.keys, shorthand="group")
    group = section["group"].text(scope)
    return Concurrency(group, section["cancel-in-progress"].flag(scope)) if group else None


def evaluate_strategy(strategy: Template | None, scope: Scope) -> Strategy:
    if strategy is None:
        return Strategy()
    section = _Section(strategy, scope, schema.STRATEGY.keys)
    fail_fast, limit = section["fail-fast"], section["max-parallel"]
    if limit.text(scope) and limit.number(scope) < 1:
        raise TemplateError(limit.place, "'max-parallel' must be 1 or more.")
    return Strategy(
        matrix=section.get("matrix"),
        fail_fast=fail_fast.flag(scope) if fail_fast.text(scope) else True,
        max_parallel=int(limit.number(scope)) if limit.text(scope) else None,
    )


class Member(Template):
    """One key of a mapping that is not known until it is evaluated."""

    __slots__ = ("_key", "_mapping")

    def __init__(self, mapping: Template, key: str) -> None:
        super().__init__(mapping.place)
        self._mapping = mapping
        self._key = key

    @property
    def source(self) -> str:
        return self._mapping.source

    def evaluate(self, scope: Scope) -> Value:
        return self._mapping.mapping(scope).get(self._key)


class _Section(dict[str, Template]):
    """A section's parts, each still to be evaluated. One that is absent reads as null."""

    def __init__(
        self, whole: Template, scope: Scope, known: Collection[str], shorthand: str | None = None
    ) -> None:
        """A section that is not a mapping is short for its part `shorthand`."""
        self._place = whole.place
        if not isinstance(whole, MappingTemplate | SequenceTemplate):
            whole = Literal(whole.evaluate(scope), whole.place, whole.source)
        is_mapping = isinstance(whole, MappingTemplate) or isinstance(whole.literal, dict)
        super().__init__(
            {shorthand: whole} if shorthand and not is_mapping else _members(whole, scope)
        )
        for key in self:
            if key not in known:
                problem = f"{quoted(whole.source)} gives the unknown key {quoted(key)}."
                raise TemplateError(whole.place, problem + did_you_mean(key, known))

    def __missing__(self, key: str) -> Template:
        return Literal(None, self._place)


def _members(mapping: Template, scope: Scope) -> dict[str, Template]:
    if is_written_out(mapping):
        return fields(mapping)
    return {
        key: Literal(value, mapping.place, mapping.source)
        for key, value in mapping.mapping(scope).items()
    }


def _image(section: _Section, scope: Scope) -> str:
    return section["image"].text(scope).strip().removeprefix("docker://")


def _container(whole: Template, scope: Scope, known: Collection[str]) -> Container | None:
    section = _Section(whole, scope, known, shorthand="image")
    if not (image := _image(section, scope)):
        return None
    login = _Section(section["credentials"], scope, Credentials._fields)
    credentials = Credentials(login["username"].text(scope), login["password"].text(scope))
    return Container(
        image=image,
        # A fork's pull request has no secrets, and may still pull a public image.
        credentials=credentials if all(credentials) else None,
        env=section["env"].strings(scope),
        options=section["options"].text(scope),
        ports=tuple(filter(None, section["ports"].texts(scope))),
        volumes=tuple(filter(None, section["volumes"].texts(scope))),
        entrypoint=section["entrypoint"].text(scope),
        command=section["command"].text(scope),
    )
