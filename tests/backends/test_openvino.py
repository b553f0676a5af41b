import sys

import pytest
from pytest import approx

from berth.backends.base import start_backend
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.exporter.checks.recipes import RECIPES
from tests.support.parity import numbers_in
from tests.support.serving import export_to, open_engine, predictor, running_server


def test_a_server_on_openvino_gives_the_same_answers(tiny_repo, server):
    body = {"model": "topics", "inputs": ["rain " * words for words in range(100)]}
    with running_server("--repo", tiny_repo, "--model=topics", "--backend=openvino") as other:
        actual = other.post("/v1/classify", json=body).json()
    assert numbers_in(actual) == approx(
        numbers_in(server.post("/v1/classify", json=body).json()), abs=1e-5
    )


@pytest.mark.parametrize("precision", RECIPES)
def test_reduced_precision_runs_on_openvino(repo, checkpoints, precision):
    export_to(repo, checkpoints["score"], precision=precision, min_agreement=0.7)
    scores = []
    for backend in ("onnxruntime", "openvino"):
        with open_engine(repo, backend=backend) as engine:
            scores.append(numbers_in(predictor(engine, "score")(["the key", "rain " * 50])))
    assert scores[0] == approx(scores[1], abs=0.02)


def test_a_missing_backend_is_named(monkeypatch):
    with pytest.raises(BerthError, match="Backends: auto, native, onnxruntime, openvino"):
        start_backend(Settings(backend="other"))
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(BerthError, match=r"\[openvino\] extra: pip install"):
        start_backend(Settings(backend="openvino"))
