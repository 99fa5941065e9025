"""Every setting, metric and label that deploy/ names is one that the program has."""

import json
import re

import pytest
import yaml

from otel_eval_forwarder.metrics import LEDGER_GAUGES, PREFIX, Metrics
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.settings.environment import KNOWN
from tests.deploy.files import DEPLOY, ROOT

READ_BY_AZURE_IDENTITY = {
    "AZURE_CLIENT_ID",
    "AZURE_TENANT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_TOKEN_CREDENTIALS",
}
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLE_QUERIES = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
QUERIES = [rule["expr"] for rule in RULES] + PANEL_QUERIES + VARIABLE_QUERIES
GUIDE = ROOT / "docs/deploying.md"


@pytest.fixture(scope="module")
def declared():
    """Each metric's labels and help, by the name that a query uses."""
    found = {PREFIX + gauge.name: (gauge.labels, gauge.help) for gauge in LEDGER_GAUGES}
    for metric in vars(Metrics()).values():
        for family in getattr(metric, "describe", list)():
            suffix = "_total" if family.type == "counter" else ""
            found[family.name + suffix] = (metric._labelnames, family.documentation)
    return found


def test_every_setting_exists():
    files = [path for path in DEPLOY.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    text = "\n".join(path.read_text() for path in (*files, GUIDE))
    named = set(re.findall(r"\b(?:EVAL_FORWARDER|FOUNDRY|AZURE|APP[A-Z]*INSIGHTS)_[A-Z_]+", text))
    assert "EVAL_FORWARDER_DATABASE_URL" in named
    assert named - KNOWN - READ_BY_AZURE_IDENTITY == set()


def test_every_metric_exists_with_the_labels_that_are_asked_of_it(declared):
    for query in QUERIES:
        metrics = re.findall(rf"(?<![:\w]){PREFIX}\w+", query)
        assert set(metrics) <= declared.keys(), query
        if metrics and "job_agent" not in query:
            offered = {"__name__", "job", "instance"}.union(*(declared[metric][0] for metric in metrics))
            grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
            assert {*grouped, *re.findall(r'(\w+)(?:=~?|![=~])"', query)} <= offered, query


def test_every_label_value_exists(declared):
    text = "\n".join(QUERIES)
    outcomes = "|".join(re.findall(r'outcome[=!~]+"(.*?)"', text)).split("|")
    assert set(outcomes) <= set(Outcome)
    results = re.findall(rf'({PREFIX}\w+){{result[=!~]+"(.*?)"', text)
    assert results
    for metric, values in results:
        assert set(values.split("|")) <= set(re.findall(r"\w+", declared[metric][1]))


def test_the_alerts_pass_their_unit_tests(tool):
    tool("promtool", "check", "rules", "--lint-fatal", "prometheus/alerts.yaml")
    tool("promtool", "test", "rules", "prometheus/alerts.test.yaml")


def test_every_alert_is_tested_and_says_what_to_do():
    tests = (DEPLOY / "prometheus/alerts.test.yaml").read_text()
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert set(re.findall(r"EvalForwarder\w+", tests)) == alerts
    assert all(rule["annotations"]["description"] for rule in RULES if "alert" in rule)


def test_the_dashboards_queries_parse(tool, tmp_path):
    rules = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in tool("promtool", "check", "rules", tmp_path / "rules.yaml").stdout


def test_the_dashboard_defines_the_variables_that_it_uses():
    used = set(re.findall(r"\$\{?([a-z]+)", json.dumps(DASHBOARD)))
    assert used == {variable["name"] for variable in DASHBOARD["templating"]["list"]}
