"""Graphs for long rows run in blocks, and give the same answers in little memory."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from berth.repository.manifest import read_manifest
from tests.support.checkpoints import make_checkpoint
from tests.support.foreign import run_texts
from tests.support.oracle import Oracle
from tests.support.parity import TOLERANCE
from tests.support.serving import export_to, open_engine

LONG = {"max_position_embeddings": 1400, "num_hidden_layers": 3}
WORDS = [f"{word} {number}" for number in range(400) for word in ("tide", "key")]


def text_of(count):
    return " ".join(WORDS[:count])


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("xlm-roberta", "classification"),
        ("modernbert", "token_classification"),
        ("modernbert", "classification"),
        ("deberta-v2", "token_classification"),
        ("mpnet", "token_classification"),
        ("qwen3", "classification"),
        ("mistral", "token_classification"),
    ],
)
def test_ragged_rows_give_transformers_logits(tmp_path, repo, family, task):
    export_to(repo, folder := make_checkpoint(tmp_path / "model", family, task, **LONG))
    length = read_manifest(repo / "model/1").limits.max_length
    assert length > 1390
    onnx.checker.check_model(repo / "model/1/model.onnx", full_check=True)
    oracle, texts = Oracle(folder, task), [(text_of(count), None) for count in (800, 0, 41, 333)]
    expected = [oracle.logits(*pair, length) for pair in texts]
    for backend in ("auto", "onnxruntime", "openvino"):
        with open_engine(repo, backend=backend) as engine:
            model = engine.catalog.find("model")
            for actual in (run_texts(model, texts), [run_texts(model, [t])[0] for t in texts]):
                for ours, theirs in zip(actual, expected, strict=True):
                    torch.testing.assert_close(torch.tensor(ours), theirs, atol=TOLERANCE, rtol=0)


@pytest.fixture
def steps(tmp_path, repo):
    def run(family, length, **config):
        """What each node read and wrote, in one run of a row of `length`."""
        config |= {"max_position_embeddings": 8194, "num_attention_heads": 16}
        export_to(
            repo, make_checkpoint(tmp_path / "model", family, "token_classification", **config)
        )
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = ort.InferenceSession(repo / "model/1/model.onnx", options)
        ones = np.ones((1, length), np.int64)
        session.run(None, {"input_ids": 5 * ones, "attention_mask": ones})
        with open(session.end_profiling()) as profile:
            return [event["args"] for event in json.load(profile) if event["cat"] == "Node"]

    return run


@pytest.mark.parametrize("family", ["xlm-roberta", "llama"])
def test_no_tensor_grows_as_the_square_of_the_length(steps, family):
    largest = max(int(step["output_size"]) for step in steps(family, 8192, num_hidden_layers=1))
    assert largest <= 16 * 2**20


def test_a_causal_layer_skips_the_half_that_is_masked(steps):
    found = steps("llama", 4096, num_hidden_layers=1)
    keys = [s["input_type_shape"][0]["float"][-1] for s in found if s["op_name"] == "Softmax"]
    assert np.mean(keys) < 0.52 * 4096


def test_a_local_layer_reads_only_the_keys_near_its_queries(steps):
    found = steps("modernbert", 4096, layer_types=["sliding_attention"] * 2, local_attention=128)
    keys = [s["input_type_shape"][0]["float"][-1] for s in found if s["op_name"] == "Softmax"]
    assert max(keys) == 128 + 128


def test_int8_in_blocks_does_not_depend_on_the_batch(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "model", "modernbert", "token_classification", **LONG)
    export_to(repo, folder, precision="int8", min_agreement=0.5)
    texts = [(text_of(count), None) for count in (3, 9, 14)]
    for backend in ("auto", "onnxruntime", "openvino"):
        with open_engine(repo, backend=backend) as engine:
            model = engine.catalog.find("model")
            for ours, pair in zip(run_texts(model, texts), texts, strict=True):
                np.testing.assert_allclose(ours, run_texts(model, [pair])[0], atol=1e-5)
