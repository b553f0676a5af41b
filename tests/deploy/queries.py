"""What the dashboard and the alerts ask of Prometheus, and traffic that gives each an answer."""

import json

import yaml

from tests.deploy.programs import CHART

ALERTS_FILE = CHART / "files/alerts.yml"
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
RULES = [
    rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]
]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def touch_every_metric(server):
    for inputs, status in (("news", 200), ("news " * 600, 200), ([], 422)):
        reply = server.post("/v1/classify", json={"model": "topics", "inputs": inputs})
        assert reply.status_code == status
