"""The shipped rules, configurations and dashboards, as files."""

import itertools
import json

import pytest
import yaml

from tests.support.prometheus import DASHBOARDS, REPOSITORY, SHIPPED, promtool


def test_the_rules_pass_their_cases():
    promtool("check", "rules", SHIPPED / "alerts.yml")
    promtool("test", "rules", SHIPPED / "alerts.test.yml")


def test_each_alert_has_a_case_in_which_it_fires_and_a_line_in_the_runbook():
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    alerts = {rule["alert"] for rule in group["rules"] if "alert" in rule}
    cases = yaml.safe_load((SHIPPED / "alerts.test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == alerts
    assert {check["alertname"] for check in checks} == alerts
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    assert [alert for alert in alerts if f"| `{alert}` |" not in manual] == []


@pytest.mark.parametrize("file", DASHBOARDS, ids=lambda file: file.stem)
def test_panels_have_ids_and_places_of_their_own(file):
    panels = json.loads(file.read_text())["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    squares = [
        square
        for at in (panel["gridPos"] for panel in panels)
        for square in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert len(set(squares)) == len(squares) == 24 * (1 + max(y for _, y in squares))
