"""Architectures that no family reads go through torch. Each is traced only once."""

import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from berth.errors import BerthError
from berth.exporter.checks.recipes import RECIPES
from berth.exporter.converters.traced import Traced
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.task_config import TaskOptions
from berth.model.families import FAMILIES
from berth.repository.manifest import read_manifest, sha256
from berth.tasks import TASKS
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.foreign import run_texts
from tests.support.oracle import Oracle
from tests.support.parity import TEXTS, TOLERANCE, assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor
from tests.support.triton import Triton, install_backends, needs_nvidia_wheels

ONE_LAYER = {"num_hidden_layers": 1}
ONE_OUTPUT = {"num_labels": 1, "problem_type": "multi_label_classification"}
MODELS = {
    "fill_mask": ("modernbert", {}),
    "classification": ("deberta-v2", ONE_LAYER | ONE_OUTPUT),
    "regression": ("deberta-v2", ONE_LAYER),  # The same weights, so the same trace.
    "question_answering": ("albert", {"embedding_size": 16}),
    "embedding": ("mpnet", ONE_LAYER),
    "token_classification": ("bert", {"is_decoder": True, "hidden_act": "mish"} | ONE_LAYER),
}
TRACE = Traced._trace


@pytest.fixture(scope="module", autouse=True)
def with_few_families():
    """These are traced when their config asks for what their family lacks."""
    with mock.patch.dict(FAMILIES):  # Unlike monkeypatch, it restores their order.
        for name in ("deberta-v2", "modernbert", "mpnet"):
            del FAMILIES[name]
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {
        task: make_checkpoint(root / task, family, task, **config)
        for task, (family, config) in MODELS.items()
    }


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Later exports of the same weights get the file that the first one traced."""
    kept = tmp_path_factory.mktemp("traces")

    def once(self, *arguments):
        folder = kept / sha256(self._checkpoint.folder / "model.safetensors")
        if not folder.exists():
            TRACE(self, *arguments)
            shutil.copytree(self._file.parent, folder)
        for path in folder.glob("traced.*"):
            shutil.copy(path, self._file.parent)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Traced, "_trace", once)
        yield


@pytest.fixture(scope="module")
def published(tmp_path_factory, folders, traces):
    root = tmp_path_factory.mktemp("published")
    for folder in folders.values():
        export_to(root, folder)
    return root


@pytest.mark.parametrize(
    "task", [task for task in TASKS if task not in ("sparse_embedding", "multi_vector_embedding")]
)
def test_every_task_gives_transformers_answers(published, folders, task):
    oracle = Oracle(folders[task], task)
    for backend in ("onnxruntime", "openvino"):
        with open_engine(published, task, backend=backend, threads=1) as engine:
            manifest = engine.catalog.find(task).manifest
            predict = predictor(engine, task)
            assert_matches_transformers(predict, oracle, task, manifest.limits.max_length)
    assert (manifest.task, manifest.layout, manifest.limits.paddable) == (task, "padded", True)
    assert [check.name for check in manifest.checks][-2:] == ["tokenizer", "transformers"]
    onnx.checker.check_model(path := published / task / "1/model.onnx", full_check=True)
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize("task", ["fill_mask", "classification", "question_answering"])
def test_logits_of_a_ragged_batch_are_those_of_transformers(published, folders, task):
    oracle = Oracle(folders[task], task)
    mask = oracle.tokenizer.mask_token if task == "fill_mask" else ""
    texts = [(text + mask, pair) for text, pair in [*TEXTS[:3], (mask + " rain" * 100, None)]]
    with open_engine(published, task) as engine:
        outputs = run_texts(engine.catalog.find(task), texts)
    for pair, actual in zip(texts, outputs, strict=True):
        encoded, output = oracle.run(*pair)
        if task == "question_answering":
            expected = torch.stack([output.start_logits[0], output.end_logits[0]], -1)
        elif task == "fill_mask":
            expected = output.logits[encoded.input_ids == oracle.tokenizer.mask_token_id]
        else:
            expected = output.logits[0]
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


@needs_nvidia_wheels
def test_triton_serves_a_traced_graph(published, folders, repo, tmp_path):
    shutil.copytree(published / "fill_mask", repo / "fill_mask")
    triton = Triton(install_backends(tmp_path / "backends"), repo, tmp_path / "log")
    try:
        with open_engine(repo, backend="triton", triton_url=triton.start().url) as engine:
            oracle = Oracle(folders["fill_mask"], "fill_mask")
            assert_matches_transformers(predictor(engine, "fill_mask"), oracle, "fill_mask", 128)
    finally:
        triton.kill()


@pytest.mark.parametrize(
    ("task", "precision"), [("question_answering", "int8"), ("embedding", "fp16")]
)
def test_reduced_precision_is_smaller_and_independent_of_the_batch(
    published, folders, repo, monkeypatch, task, precision
):
    # Smoothing is the harder recipe for ALBERT, whose layers share their weights.
    monkeypatch.setitem(RECIPES, "int8", RECIPES["int8"][1:])
    export_to(repo, folders[task], precision=precision, min_agreement=0.6)
    checks = {check.name: check.measured for check in read_manifest(repo / task / "1").checks}
    assert checks["agreement"]["bytes"] < 0.8 * checks["agreement"]["fp32_bytes"]
    assert checks["ragged_batch"]["error"] < 5e-3


def test_the_length_comes_from_the_model_up_to_a_bound(published, tmp_path):
    assert read_manifest(published / "fill_mask/1").limits.max_length == 128
    mpnet = make_checkpoint(tmp_path / "mpnet", "mpnet", max_position_embeddings=514)
    long = make_checkpoint(tmp_path / "long", "modernbert", max_position_embeddings=8192)

    def length(folder, **options):
        traced = Traced(open_checkpoint(folder), TaskOptions(**options), tmp_path)
        return traced.info.limits.max_length

    assert [length(mpnet), length(long), length(long, max_length=8192)] == [512, 1024, 8192]


@pytest.fixture
def assert_refused(repo, folders, tmp_path):
    def check(message, saved_for, edit=lambda folder: None, **options):
        edit(folder := shutil.copytree(folders[saved_for], tmp_path / "copy"))
        with pytest.raises(BerthError, match=message):
            export_to(repo, folder, **options)
        assert not repo.exists()

    return check


@pytest.mark.parametrize(
    ("saved_for", "task"),
    [
        ("fill_mask", "classification"),
        ("embedding", "fill_mask"),
        ("embedding", "question_answering"),
        ("classification", "token_classification"),
    ],
)
def test_a_head_is_never_random(assert_refused, saved_for, task):
    assert_refused(f"no trained {task} head", saved_for, task=task)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, "no weight deberta.encoder.layer.1"),
        ({"relative_attention": False}, "would ignore: deberta.encoder.rel_embeddings"),
        ({"intermediate_size": 64}, r"has shape \[48.*config calls for \[64"),
        ({"hidden_act": "unheard"}, "transformers cannot load.*unheard"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "fp8"}}, "unquantized"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_the_weights(assert_refused, changes, message):
    assert_refused(message, "classification", lambda f: edit_json(f / "config.json", **changes))


def test_integer_weights(assert_refused):
    def quantize(folder):
        weights = load_file(path := folder / "model.safetensors")
        save_file(weights | {"classifier.weight": weights["classifier.weight"].char()}, path)

    assert_refused("stored as I8", "classification", quantize)


def test_a_model_that_torch_cannot_trace(assert_refused, monkeypatch, capfd):
    def branching(self, tensors):
        return (tensors["input_ids"] if tensors["input_ids"].sum() else None,)

    monkeypatch.setattr(Traced, "_trace", TRACE)
    monkeypatch.setattr("berth.exporter.converters.traced._Plain.forward", branching)
    assert_refused("torch cannot export this deberta-v2 model", "classification")
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("task", "changes", "cause"),
    [
        ("fill_mask", {}, "modernbert"),
        ("token_classification", {}, "is_decoder"),
        ("token_classification", {"is_decoder": False}, "mish"),
    ],
)
def test_without_torch_the_message_says_why_and_what_to_install(
    assert_refused, monkeypatch, task, changes, cause
):
    monkeypatch.setattr("berth.extras.is_installed", lambda _: False)
    message = rf"{cause}.*pip install .*'torch>="
    assert_refused(message, task, lambda folder: edit_json(folder / "config.json", **changes))
