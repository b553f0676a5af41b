"""The metrics, the alerts and the dashboard, as Prometheus sees them."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from load_tests.processes import free_port
from tests.deploy.chart import MODES, render
from tests.deploy.programs import PROJECT, run, started
from tests.deploy.queries import ALERTS_FILE, DASHBOARD, RULES, TARGETS, server_with_every_metric
from tests.support.serving import wait_until

pytestmark = pytest.mark.deploy

SCENARIOS = Path(__file__).with_name("alert_scenarios.yml")
SCRAPING = PROJECT / "deploy/compose/prometheus.yml"


@pytest.fixture(scope="module")
def busy(tiny_repo, tmp_path_factory):
    with server_with_every_metric(tiny_repo, tmp_path_factory.mktemp("busy")) as busy:
        yield busy


def test_promtool_finds_no_fault_in_a_real_servers_metrics(busy):
    server, _ = busy
    assert run("promtool", "check", "metrics", input=server.get("/metrics").text) == ""


def test_promtool_accepts_the_rules_and_the_scrape_config(tmp_path):
    assert f"{len(RULES)} rules found" in run("promtool", "check", "rules", ALERTS_FILE)
    shutil.copy(ALERTS_FILE, tmp_path)
    assert "1 rule files" in run("promtool", "check", "config", shutil.copy(SCRAPING, tmp_path))


def test_each_alert_fires_in_its_scenario_and_no_other_does():
    assert "SUCCESS" in run("promtool", "test", "rules", SCENARIOS)
    covered = set(re.findall(r'alertname="(\w+)"', SCENARIOS.read_text()))
    assert covered == {rule["alert"] for rule in RULES}


def test_the_chart_carries_both_and_holds_the_alerts_to_its_release(tmp_path):
    objects = render(MODES["image"])
    assert json.loads(objects["ConfigMap", "monitoring"]["data"]["berth.json"]) == DASHBOARD
    rules = objects["PrometheusRule", "monitoring"]["spec"]
    (path := tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    assert f"{len(RULES)} rules found" in run("promtool", "check", "rules", path)
    queries = " ".join(rule["expr"] for group in rules["groups"] for rule in group["rules"])
    assert queries.count("{") == queries.count('{job="berth", namespace="')


def test_every_panel_has_data_in_a_real_prometheus(busy, tmp_path):
    server, touch_every_metric = busy
    targets = [server.metrics_url.removeprefix("http://")]
    scrape = {"job_name": "berth", "static_configs": [{"targets": targets}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={address}",
    ]

    def answers(query):
        touch_every_metric()
        query = re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "1m"))
        with suppress(httpx.ConnectError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            assert reply.status_code != 400, reply.text
            results = reply.json()["data"]["result"] if reply.is_success else []
            return [result for result in results if result["value"][1] != "NaN"]
        return []

    def shown(title):
        [query] = [p["targets"][0]["expr"] for p in DASHBOARD["panels"] if p["title"] == title]
        names = ("model", "version", "role")
        return {tuple(map(r["metric"].get, names)): float(r["value"][1]) for r in answers(query)}

    with started(tmp_path / "log", "prometheus", *flags):
        for target in TARGETS:
            wait_until(lambda query=target["expr"]: answers(query))
        both = {("topics", "1", "live"), ("topics", "2", "canary")}
        titles = [panel["title"] for panel in DASHBOARD["panels"] if "by version" in panel["title"]]
        assert len(titles) == 4
        for title in titles:
            wait_until(lambda title=title: both <= shown(title).keys())
        assert shown("Share of traffic")["topics", "2", "canary"] == 0.5
        assert shown("Shadow agreement") == {("nli", "2", None): 1}
        assert set(shown("Unsure results").values()) == {1}
