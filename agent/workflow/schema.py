"""What may stand where in a workflow and in an action, and what expressions may use there."""

from agent.workflow.expressions import HASH_FILES, JOB_STATUS, STEP_STATUS
from agent.workflow.shapes import (
    ANY,
    BOOLEAN,
    CONDITION,
    NAME,
    NULL,
    NUMBER,
    TEXT,
    Shape,
    list_of,
    map_of,
    one_of,
    record,
)

_SCALAR = TEXT | BOOLEAN | NUMBER
_NAMES = NAME | list_of(NAME)
_TEXTS = map_of(TEXT)

# Contexts, by the moment at which a value is evaluated. Each moment knows more than the last.
_RUN = frozenset({"github", "inputs", "vars"})
_NEEDS = _RUN | {"needs"}
_MATRIX = _NEEDS | {"strategy", "matrix"}
_RUNNER = _MATRIX | {"job", "runner", "env", "steps"}
_STEP = _RUNNER | {"secrets"}
# An action sees of its workflow only what it is given.
_ACTION_STEP = _RUNNER - {"needs", "vars"}
_STEP_TESTS = {**STEP_STATUS, **HASH_FILES}


def _event(types: str = "", filters: str = "") -> Shape:
    keys = dict.fromkeys(filters.split(), _NAMES)
    if types:
        keys["types"] = one_of(types) | list_of(one_of(types))
    return NULL | record(keys)


_BRANCHES = "branches branches-ignore"
_PATHS = "paths paths-ignore"
_EDITS = "created edited deleted"
_TRIAGE = "labeled unlabeled locked unlocked"
_TICKET = f"{_TRIAGE} opened edited closed reopened assigned unassigned milestoned demilestoned"
_PULL_REQUEST = _event(
    f"{_TICKET} synchronize ready_for_review converted_to_draft review_requested"
    " review_request_removed auto_merge_enabled auto_merge_disabled enqueued dequeued stacked",
    f"{_BRANCHES} {_PATHS}",
)
_DECLARATION = {"description": TEXT, "required": BOOLEAN}
_CALL_INPUT = record(
    _DECLARATION | {"type": one_of("string boolean number"), "default": _SCALAR.using(_RUN)},
    required="type",
)
_CALL_OUTPUT = record({"description": TEXT, "value": TEXT.using(_RUN | {"jobs"})}, required="value")
_DISPATCH_INPUT = record(
    _DECLARATION
    | {
        "type": one_of("string boolean number choice environment"),
        "default": _SCALAR,
        "options": list_of(TEXT),
    }
)
_EVENTS = {
    "push": _event(filters=f"{_BRANCHES} {_PATHS} tags tags-ignore"),
    "pull_request": _PULL_REQUEST,
    "pull_request_target": _PULL_REQUEST,
    "merge_group": _event("checks_requested", _BRANCHES),
    "schedule": list_of(record({"cron": NAME, "timezone": NAME}, required="cron")),
    "workflow_dispatch": NULL | record({"inputs": NULL | map_of(NULL | _DISPATCH_INPUT)}),
    "workflow_call": NULL
    | record(
        {
            "inputs": map_of(_CALL_INPUT),
            "secrets": map_of(NULL | record(_DECLARATION)),
            "outputs": map_of(_CALL_OUTPUT),
        }
    ),
    "workflow_run": _event("requested in_progress completed", f"{_BRANCHES} workflows"),
    "repository_dispatch": NULL | record({"types": list_of(NAME)}),
    "check_run": _event("created completed rerequested requested_action"),
    "check_suite": _event("completed"),
    "discussion": _event(
        f"{_EDITS} {_TRIAGE} pinned unpinned transferred category_changed answered unanswered"
    ),
    "image_version": _event("created ready deleted", "names versions"),
    "issues": _event(
        f"{_TICKET} deleted pinned unpinned transferred typed untyped field_added field_removed"
    ),
    "milestone": _event(f"{_EDITS} opened closed"),
    "project": _event(f"{_EDITS} closed reopened"),
    "project_card": _event(f"{_EDITS} moved converted"),
    "project_column": _event("created updated moved deleted"),
    "pull_request_review": _event("submitted edited dismissed"),
    "registry_package": _event("published updated"),
    "release": _event(f"{_EDITS} published unpublished prereleased released"),
    "watch": _event("started"),
    **dict.fromkeys(("branch_protection_rule", "label"), _event(_EDITS)),
    **dict.fromkeys(("discussion_comment", "issue_comment"), _event(_EDITS)),
    **dict.fromkeys(("pull_request_comment", "pull_request_review_comment"), _event(_EDITS)),
    **dict.fromkeys(("create", "delete", "deployment", "deployment_status"), NULL),
    **dict.fromkeys(("fork", "gollum", "page_build", "public", "status"), NULL),
}
_EVENT_NAME = one_of(" ".join(_EVENTS))

_SCOPES = (
    "actions artifact-metadata attestations checks code-quality contents deployments discussions"
    " drives issues packages pages pull-requests repository-projects security-events statuses"
)
_PERMISSIONS = one_of("read-all write-all") | record(
    dict.fromkeys(_SCOPES.split(), one_of("read write none"))
    | dict.fromkeys(("models", "vulnerability-alerts"), one_of("read none"))
    | dict.fromkeys(("id-token", "copilot-requests"), one_of("write none"))
)

_RUN_DEFAULTS = record({"shell": NAME, "working-directory": NAME})
RUNS_ON = _NAMES | record({"group": NAME, "labels": _NAMES})
CONCURRENCY = TEXT | record(
    {"group": NAME, "cancel-in-progress": BOOLEAN, "queue": one_of("single max")}, required="group"
)
_COMBINATIONS = list_of(map_of(ANY))
STRATEGY = record(
    {
        "matrix": record({"include": _COMBINATIONS, "exclude": _COMBINATIONS}, rest=list_of(ANY)),
        "fail-fast": BOOLEAN,
        "max-parallel": NUMBER,
    }
)
_CONTAINER_KEYS = {
    "image": NAME,
    "credentials": record({"username": NAME, "password": NAME}).using({"secrets", "env"}),
    "env": map_of(TEXT.using(_STEP)),
    "options": TEXT,
    "ports": list_of(NAME),
    "volumes": list_of(NAME),
}
CONTAINER = TEXT | record(_CONTAINER_KEYS)
SERVICE = NAME | record(_CONTAINER_KEYS | {"entrypoint": TEXT, "command": TEXT})


def _step_keys(contexts: frozenset[str]) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The keys that a `run` step and a `uses` step have both in a job and in an action."""
    text, texts = TEXT.using(contexts, HASH_FILES), _TEXTS.using(contexts, HASH_FILES)
    common = {
        "id": NAME,
        "name": text,
        "if": CONDITION.using(contexts - {"secrets"}, _STEP_TESTS),
        "env": texts,
        "continue-on-error": BOOLEAN.using(contexts, HASH_FILES),
    }
    return common | {"run": text, "working-directory": text}, common | {"uses": NAME, "with": texts}


def _job_step() -> Shape:
    run, uses = _step_keys(_STEP)
    timing = {"timeout-minutes": NUMBER.using(_STEP, HASH_FILES), "background": BOOLEAN}
    plain = record(run | timing | {"shell": NAME}, required="run")
    plain |= record(uses | timing, required="uses")
    label = {key: run[key] for key in ("id", "name", "continue-on-error")}
    return (
        plain
        | record(label | {"wait": _NAMES}, required="wait")
        | record(label | {"wait-all": NULL | BOOLEAN}, required="wait-all")
        | record(label | {"cancel": NAME}, required="cancel")
        | record({"parallel": list_of(plain)}, required="parallel")
    )


def _action_step() -> Shape:
    run, uses = _step_keys(_ACTION_STEP)
    run["shell"] = TEXT.using(_ACTION_STEP, HASH_FILES)
    return record(run, required="run shell") | record(uses, required="uses")


_ANY_JOB = {
    "name": TEXT.using(_MATRIX),
    "needs": _NAMES,
    "if": CONDITION.using(_NEEDS, JOB_STATUS),
    "strategy": STRATEGY.using(_NEEDS),
    "concurrency": CONCURRENCY.using(_MATRIX),
    "permissions": _PERMISSIONS,
}
_ENVIRONMENT = TEXT | record(
    {"name": TEXT, "url": TEXT.using(_RUNNER), "deployment": BOOLEAN}, required="name"
)
_SNAPSHOT = NAME | record(
    {"image-name": NAME, "version": NAME, "if": TEXT.using(_MATRIX)}, required="image-name"
)
_JOB = {
    "runs-on": RUNS_ON.using(_MATRIX),
    "container": CONTAINER.using(_MATRIX),
    "services": map_of(SERVICE).using(_MATRIX),
    "env": _TEXTS.using(_MATRIX | {"secrets"}),
    "defaults": record({"run": _RUN_DEFAULTS.using(_MATRIX | {"env"})}),
    "outputs": map_of(TEXT.using(_STEP)),
    "timeout-minutes": NUMBER.using(_MATRIX),
    "cancel-timeout-minutes": NUMBER.using(_MATRIX),
    "continue-on-error": BOOLEAN.using(_MATRIX),
    "environment": _ENVIRONMENT.using(_MATRIX),
    "snapshot": _SNAPSHOT,
    "steps": list_of(_job_step()),
}
_CALL = {
    "uses": NAME,
    "with": map_of(_SCALAR.using(_MATRIX)),
    "secrets": one_of("inherit") | map_of(_SCALAR.using(_MATRIX | {"secrets"})),
}
WORKFLOW = record(
    {
        "name": TEXT,
        "description": TEXT,
        "run-name": TEXT.using(_RUN),
        "on": _EVENT_NAME | list_of(_EVENT_NAME) | record(_EVENTS),
        "env": _TEXTS.using(_RUN | {"secrets"}),
        "defaults": record({"run": _RUN_DEFAULTS}),
        "concurrency": CONCURRENCY.using(_RUN),
        "permissions": _PERMISSIONS,
        "jobs": map_of(
            record(_ANY_JOB | _JOB, required="runs-on") | record(_ANY_JOB | _CALL, required="uses")
        ),
    },
    required="on jobs",
)

_HOOKS = dict.fromkeys(("pre-if", "post-if"), CONDITION.using(_ACTION_STEP, _STEP_TESTS))
_JAVASCRIPT = {"using": NAME, "main": NAME, "pre": NAME, "post": NAME}
_DOCKER = {
    "using": NAME,
    "image": NAME,
    "args": list_of(TEXT.using({"inputs"})),
    "env": _TEXTS.using({"inputs"}),
    **dict.fromkeys(("entrypoint", "pre-entrypoint", "post-entrypoint"), NAME),
}
_INPUT_DEFAULT = TEXT.using(_ACTION_STEP - {"inputs", "env", "steps"}, HASH_FILES)
_OUTPUT = record({"description": TEXT, "value": TEXT.using(_ACTION_STEP)})
ACTION = record(
    {
        "name": TEXT,
        "inputs": map_of(record({"default": _INPUT_DEFAULT}, rest=ANY)),
        "outputs": map_of(_OUTPUT),
        "runs": (
            record({"using": NAME, "steps": list_of(_action_step())}, required="steps using")
            | record(_JAVASCRIPT | _HOOKS, required="main using")
            | record(_DOCKER | _HOOKS, required="image using")
        ),
    },
    required="runs",
    rest=ANY,
)
