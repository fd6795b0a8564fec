"""Rewrites Gitea's workflows as GitHub's, which is what the executor reads. Pure.

It works on YAML's nodes and not on Python's values, so every other scalar stays as it was written.
"""

import re
from collections.abc import Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode

from agent.protocol.errors import UsageError
from agent.workflow.problems import Problems
from agent.workflow.reader import read_yaml

_TAG = "tag:yaml.org,2002:"
_EXPRESSION = re.compile(r"\$\{\{(?>(?:'[^']*+'|[^'}]++|\}(?!\}))*)(?:\}\})?")
_STRING_OR_ALIAS = re.compile(r"('[^']*')|(?<![\w.-])(?:gitea|forgejo|forge)(?![\w-])", re.I)
_STRING_OR_MATRIX = re.compile(r"('[^']*')|(?<![\w.-])matrix(?![\w-])", re.I)
# An action can be named by its URL. The built-in ones are the same wherever they are mirrored.
_BUILT_IN = r"https://[^/]+/(?=actions/(?:checkout|cache|(?:up|down)load-artifact)[/@])"
_DATA = ("with", "env", "matrix", "outputs", "secrets")
_TYPED = re.compile(r"true|false|[0-9.]+")


def called_workflow(source: str, file: str, actions_url: str) -> str:
    """Unless it needs a change, it keeps its text, and so the line numbers in any error."""
    root = _compose(source, file)
    return _serialize(root) if _translate(root, actions_url) else source


def task_workflow(payload: str, file: str, event: str, actions_url: str) -> str:
    """A task's payload, less the marks that the server's own round trip has left on it."""
    root = _compose(payload, file)
    if len(jobs := _members(_members(root).get("jobs"))) != 1:
        raise UsageError(f"{file}: Gitea sent {len(jobs)} jobs in one task.")
    _translate(root, actions_url)
    _set(root, "run-name", None)  # evaluated already, so what is left of it is anyone's text
    # The server has matched the event. All that we need of it is the types of its inputs.
    declared = _members(_members(_members(root).get("on")).get(event)).get("inputs")
    _set(root, "on", _mapping(event, _mapping("inputs", declared)) if declared else _text("push"))

    (job,) = jobs.values()
    keys = _members(job)
    if "uses" in keys:
        _set(job, "runs-on", None)
    elif "runs-on" not in keys or not keys["runs-on"].value:
        _set(job, "runs-on", _text("self-hosted"))
    if isinstance(name := keys.get("name"), ScalarNode) and "${{" not in name.value:
        # It has its matrix's values already, and the planner adds none to a computed name.
        _set(job, "name", _text("${{ format('{0}', '" + name.value.replace("'", "''") + "') }}"))
    strategy = _members(keys.get("strategy"))
    if not _members(strategy.get("matrix")) and _reads_matrix(job):
        raise UsageError(
            f"{file}: the job reads `matrix`, and Gitea sent it none. Gitea drops a matrix that "
            "comes from an expression, such as fromJSON(needs...). Write it out, or move the job "
            "into a called workflow."
        )
    limits = [node for key, node in _scalars(job, "") if key == "timeout-minutes"]
    for node in (*limits, *map(strategy.get, ("fail-fast", "max-parallel"))):
        if isinstance(node, ScalarNode) and _TYPED.fullmatch(node.value):
            node.tag, node.style = _compose(node.value, file).tag, None
    return _serialize(root)


def _translate(root: Node, actions_url: str) -> bool:
    """Returns whether anything changed."""
    changed = False
    for holder in (root, *_members(_members(root).get("jobs")).values()):
        changed |= "permissions" in _members(holder)
        _set(holder, "permissions", None)  # they are the server's business, and it has its own
    for key, node in _scalars(root, ""):
        text = node.value
        if key == "uses":
            text = re.sub(f"^(?:{re.escape(actions_url.rstrip('/'))}/|{_BUILT_IN})", "", text)
        elif key == "if" and "${{" not in text:
            text = _with_github(text)
        else:
            text = _EXPRESSION.sub(lambda found: _with_github(found[0]), text)
        changed |= text != node.value
        node.value = text
    return changed


def _reads_matrix(job: Node) -> bool:
    """Such a job would otherwise run once, with empty values, and could pass."""
    return any(
        not found[1]
        for key, node in _scalars(job, "")
        for expression in ([node.value] if key == "if" else _EXPRESSION.findall(node.value))
        for found in _STRING_OR_MATRIX.finditer(expression)
    )


def _with_github(expression: str) -> str:
    """`gitea`, `forgejo` and `forge` are other names for the `github` context."""
    return _STRING_OR_ALIAS.sub(lambda found: found[1] or "github", expression)


def _scalars(node: Node, key: str) -> Iterator[tuple[str, ScalarNode]]:
    """Each with the key that it is under. Names that the user chose do not count as keys."""
    if isinstance(node, ScalarNode):
        yield key, node
    elif isinstance(node, MappingNode):
        for name, value in _members(node).items():
            yield from _scalars(value, key if key in _DATA else "" if key == "jobs" else name)
    else:
        for item in node.value:
            yield from _scalars(item, key)


def _compose(source: str, file: str) -> Node:
    read_yaml(source, file, Problems())  # for its limits, which the composer lacks
    root: Node | None = yaml.compose(source, yaml.CSafeLoader)
    return root or _text("")


def _serialize(root: Node) -> str:
    text: str = yaml.serialize(root, Dumper=yaml.CSafeDumper, allow_unicode=True, width=1 << 30)
    return text


def _members(node: Node | None) -> dict[str, Node]:
    pairs = node.value if isinstance(node, MappingNode) else ()
    return {key.value: value for key, value in pairs if isinstance(key, ScalarNode)}


def _set(mapping: Node, key: str, value: Node | None) -> None:
    if isinstance(mapping, MappingNode):
        mapping.value = [pair for pair in mapping.value if pair[0].value != key]
        mapping.value += [(_text(key), value)] if value else []


def _text(text: str) -> ScalarNode:
    return ScalarNode(f"{_TAG}str", text)


def _mapping(key: str, value: Node) -> MappingNode:
    return MappingNode(f"{_TAG}map", [(_text(key), value)])
