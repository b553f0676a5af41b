"""What docs/architecture.md says it takes to add a family, a task and a backend."""

import json
import sys

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.oracle import Oracle
from tests.support.serving import run_berth, running_server

WITH_TOYS = [sys.executable, "-m", "tests.toys"]
TEXTS = ["the key is under the mat", "a boat"]


def test_a_request_goes_through_a_new_family_task_and_backend(tmp_path, repo, pytestconfig):
    folder = make_checkpoint(tmp_path / "toy", "albert", embedding_size=32)
    oracle = Oracle(folder, "classification")
    expected = [float(logits.max() - logits.min()) for logits in map(oracle.logits, TEXTS)]
    toys = {"command": WITH_TOYS, "cwd": pytestconfig.rootpath}

    exported = run_berth("export", folder, "--task=margin", "--repo", repo, **toys)
    assert exported.returncode == 0, exported.stderr
    with running_server("--backend=numpy", "--repo", repo, **toys) as server:
        reply = server.post("/v1/margin", json={"inputs": TEXTS, "behind": 2}).json()
        assert "/v1/margin" in server.get("/openapi.json").json()["paths"]
    assert [result["margin"] for result in reply["results"]] == pytest.approx(expected, abs=1e-4)

    # The task's option is a flag too, and the family's graph runs on the usual backend.
    printed = run_berth("predict", "toy", "--text", TEXTS[0], "--behind=2", "--repo", repo, **toys)
    assert json.loads(printed.stdout)["pred_margin"] == pytest.approx(expected[0], abs=1e-4)
