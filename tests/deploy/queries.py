"""What the dashboard and the alerts ask of Prometheus, and traffic that gives each an answer."""

import json
import shutil
from contextlib import contextmanager

import yaml

from berth.repository import promoting
from berth.repository.layout import Repository
from tests.deploy.programs import CHART
from tests.support.serving import running_server, wait_until

ALERTS_FILE = CHART / "files/alerts.yml"
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
RULES = [
    rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]
]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
KEY = "0123456789abcdef"


@contextmanager
def server_with_every_metric(tiny_repo, folder):
    """`topics` has a canary, and `nli` a shadow. Gives a function that moves every metric, too."""
    root = folder / "repo"
    for name, share in {"topics": 0.5, "nli": 0}.items():
        for version in "12":
            shutil.copytree(tiny_repo / name / "1", root / name / version)
        promoting.promote(Repository(root), name, 1)
        promoting.start_trial(Repository(root), name, 2, share)
    shutil.copytree(tiny_repo / "score/1", root / "score/2")
    (folder / "keys").write_text(f"search {KEY}")

    def count(prefix):
        return server.metric(f"berth_{prefix}")

    def touch():
        for inputs, status in (("news", 200), ("news " * 600, 200), ([], 422)):
            body = {"model": "topics", "inputs": inputs, "overflow": "truncate", "threshold": 1}
            reply = server.post("/v1/classify", json=body)
            assert reply.status_code == status
        assert server.post("/v1/classify", json={"model": "nli", "inputs": "a"}).is_success
        # An old version is loaded on demand, and unloaded once it is gone.
        if count('model_loads_total{model="score"') == count("model_unloads_total"):
            shutil.copytree(tiny_repo / "score/1", root / "score/1")
            assert server.post("/v1/regress", json={"model": "score@1", "inputs": "a"}).is_success
            shutil.rmtree(root / "score/1")

    def has_the_late_ones():
        touch()
        agreed = 'shadow_inputs_total{model="nli",outcome="agreed"'
        return all(map(count, ("model_unloads_total", agreed, "captured_inputs_total")))

    flags = [f"--api-key-file={folder / 'keys'}", "--max-memory=1GB", "--metrics-port=0"]
    flags.append(f"--capture={folder / 'captured'}")
    with running_server("--repo", root, *flags) as server:
        server.headers["Authorization"] = f"Bearer {KEY}"
        wait_until(has_the_late_ones)
        yield server, touch
