"""The fp16 graphs, as far as a CPU can run them."""

from collections import Counter

import numpy as np
import onnx
import pytest
from pytest import approx

from berth.backends.onnx_runtime import OnnxRuntime
from berth.repository.manifest import Check, read_manifest
from tests.support.checkpoints import make_checkpoint
from tests.support.parity import numbers_in, sample_inputs
from tests.support.serving import export_to, open_engine, predictor

LONG = {"max_position_embeddings": 1100}


@pytest.fixture(autouse=True)
def _with_no_plan(monkeypatch):
    monkeypatch.setattr("berth.exporter.onnx.tensorrt_plan.check_can_build", lambda: None)
    monkeypatch.setattr("berth.exporter.build.check_plan", lambda *_: Check(name="", measured={}))


@pytest.mark.parametrize(
    ("family", "task", "config", "target"),
    [
        ("bert", "embedding", {}, "onnx"),
        ("bert", "regression", LONG | {"hidden_act": "gelu_new"}, "onnx"),
        ("deberta-v2", "regression", {}, "onnx"),
        ("mpnet", "regression", {}, "onnx"),
        ("modernbert", "embedding", LONG, "onnx"),
        ("nomic_bert", "embedding", {}, "onnx"),
        ("modernbert", "regression", {}, "tensorrt"),
        ("deberta-v2", "embedding", {}, "tensorrt"),
    ],
)
def test_fp16_gives_fp32s_answers_on_every_runtime(repo, tmp_path, family, task, config, target):
    folder = make_checkpoint(tmp_path / "exact", family, task, **config)
    export_to(repo, folder)
    export_to(repo, folder, name="half", precision="fp16", target=target, min_agreement=0.0)
    assert (
        read_manifest(repo / "half/1").checks[-1 - (target != "onnx")].measured["recipe"] == "plain"
    )
    onnx.checker.check_model(repo / "half/1/model.onnx", full_check=True)
    inputs = sample_inputs(task)
    with open_engine(repo, "exact") as engine:
        expected = numbers_in(predictor(engine, "exact")(inputs))
    for backend in ("onnxruntime", "openvino", "native", "torch"):
        with open_engine(repo, "half", backend=backend, device="cpu", threads=1) as engine:
            assert numbers_in(predictor(engine, "half")(inputs)) == approx(expected, abs=2e-2)


def operators(folder):
    """Those that run for each batch: what depends only on weights is folded at load."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    varying, counts = {value.name for value in graph.input}, Counter()
    for node in graph.node:
        if varying & set(node.input):
            varying |= set(node.output)
            counts[node.op_type] += 1
    return counts


def test_a_layer_is_four_matmuls_and_fused_operators_with_no_cast(repo, tmp_path):
    for layers in (2, 3):
        folder = make_checkpoint(
            tmp_path / str(layers), task="regression", num_hidden_layers=layers
        )
        export_to(repo, folder, name=f"of-{layers}", precision="fp16")
    assert operators(repo / "of-3/1") - operators(repo / "of-2/1") == {
        "Gemm": 4,
        "MultiHeadAttention": 1,
        "SkipLayerNormalization": 2,
        "BiasGelu": 1,
        "Gather": 2,
        "Split": 1,
        "Reshape": 1,
    }


def test_padding_may_lie_anywhere_as_a_triton_client_may_put_it(repo, tiny_repo, checkpoints):
    export_to(repo, checkpoints["entities"], precision="fp16", min_agreement=0.0)
    mask = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1, 0, 0, 0, 0]])
    ids = np.arange(15).reshape(3, 5) + 5
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    feeds = {spec.name: feeds[spec.name] for spec in read_manifest(repo / "entities/1").inputs}
    half, exact = (OnnxRuntime(r / "entities/1/model.onnx").run(feeds) for r in (repo, tiny_repo))
    np.testing.assert_allclose(half[mask == 1], exact[mask == 1], atol=2e-2)
