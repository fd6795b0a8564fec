import json

import pytest

from agent.hub.snapshots import snapshot_wanted
from agent.workflow.parse import parse_workflow
from tests.support.fleet import one_job


def checkout(**inputs):
    return {"uses": "actions/checkout@v4", "with": {k.replace("_", "-"): inputs[k] for k in inputs}}


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        (["true", {"uses": "actions/cache@v4"}, {"uses": "docker://alpine"}], None),
        ([checkout(repository="other/app", fetch_depth=0)], None),
        ([{"uses": "Actions/Checkout@v4"}], (1, False)),
        ([{"uses": "acme/setup@v1"}], (1, False)),
        ([{"uses": "./setup"}], (1, False)),
        ([checkout(Fetch_Depth=5), checkout(repository="ACME/app", submodules=True)], (5, True)),
        ([checkout(fetch_depth=5), checkout(fetch_depth=0, submodules=False)], (0, False)),
        ([checkout(fetch_tags=True)], (0, False)),
        ([checkout(fetch_depth="${{ vars.D }}", submodules="${{ vars.S }}")], (0, True)),
        ([checkout(repository="${{ github.repository }}")], (1, False)),
    ],
)
def test_the_snapshot_serves_every_checkout_of_the_repository(steps, wanted):
    workflow = parse_workflow(json.dumps(one_job(steps)), "ci.yml")
    found = snapshot_wanted([workflow], "acme/app")
    assert (found and (found["depth"], found["submodules"])) == wanted
