"""What export does not understand is refused by name, and nothing is published."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from berth.errors import BerthError
from berth.exporter.onnx.activations import ACTIVATIONS
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import constant_output, edit_json, make_checkpoint
from tests.support.serving import export_to


@pytest.fixture
def folder(tmp_path, checkpoints):
    return shutil.copytree(checkpoints["topics"], tmp_path / "model")


@pytest.fixture
def assert_refused(repo, folder):
    def check(message, source=folder, **options):
        with pytest.raises(BerthError, match=message):
            export_to(repo, source, **options)
        assert not repo.exists()

    return check


@pytest.mark.parametrize("task", ["classification", "regression", "question_answering"])
@pytest.mark.parametrize("saved_for", [None, "fill_mask"])
def test_a_base_checkpoint_has_no_trained_head(assert_refused, tmp_path, saved_for, task):
    base = make_checkpoint(tmp_path / "base", task=saved_for)
    assert_refused(f"no trained {task} head", base, task=task)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "other"}, "model_type 'other', which transformers does not know"),
        ({"model_type": "resnet", "vocab_size": None}, "not a text encoder"),
        ({"model_type": "gpt2"}, "no weight transformer"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "code of its own"),
        ({"hidden_act": "unheard"}, "cannot load.*unheard"),
        ({"hidden_size": "wide"}, "config.json is not valid.*hidden_size"),
        ({"intermediate_size": 64}, r"has shape \[48, 32\], but the config calls for \[64, 32\]"),
        ({"num_hidden_layers": 1}, "would ignore: encoder.layer.1"),
        ({"num_hidden_layers": 3}, "no weight encoder.layer.2"),
        ({"vocab_size": 20}, "the model embeds only 20"),
        ({"architectures": ["BertModel"]}, "give --task"),
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice.*does not say"),
        ({"problem_type": "regression"}, "has 3 outputs"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "does not count from 0"),
    ],
    ids=str,
)
def test_config_values(assert_refused, folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "translation"}, "no task 'translation'. Tasks: classification"),
        ({"labels": "yes,no"}, "2 names, but the model has 3"),
        ({"labels": "a,a,b"}, "a name of its own"),
        ({"max_length": 129}, "limit of 128 tokens"),
        ({"name": "../outside"}, "not a model name"),
    ],
    ids=str,
)
def test_options(assert_refused, options, message):
    assert_refused(message, **options)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is not a JSON object"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.safetensors", b"half", "cannot be read.*save it again"),
        ("tokenizer.json", b"{", "tokenizer .* cannot be read"),
        ("[tv]o*", None, "has no tokenizer"),
    ],
)
def test_missing_and_damaged_files(assert_refused, folder, pattern, content, message):
    for path in folder.glob(pattern):
        path.write_bytes(content) if content else path.unlink()
    assert_refused(message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bert.adapter.weight", torch.ones(2), "would ignore: adapter.weight"),
        ("classifier.weight", torch.ones(3, 32, dtype=torch.int8), "stored as I8"),
    ],
)
def test_unexpected_weights(assert_refused, folder, name, value, message):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: value}, path)
    assert_refused(message)


def test_weights_that_give_nan_fail_a_check(assert_refused, tmp_path):
    diverged = make_checkpoint(tmp_path / "nan", edit=constant_output(0, float("nan"), 0))
    assert_refused("shortest_length check failed.*NaN", diverged)


def zeros(g, like):
    return g.op.Mul(g.op.Cast(like, to=1), 0.0)


def test_a_graph_that_attends_to_padding_fails_a_check(assert_refused, monkeypatch):
    monkeypatch.setattr(
        "berth.exporter.onnx.packing.hide_unless", lambda g, real, _: zeros(g, real)
    )
    assert_refused("ragged_batch check failed")


def test_a_graph_that_differs_from_transformers_fails_a_check(assert_refused, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "gelu", ACTIVATIONS["silu"])
    assert_refused("transformers check failed")


def test_a_repository_that_cannot_be_written_is_refused_first(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("berth.exporter.export.locate_checkpoint", lambda *_: pytest.fail("late"))
    (tmp_path / "file").touch()
    with pytest.raises(BerthError, match=r"cannot publish to .*Not a directory"):
        export_to(tmp_path / "file/models", folder)


def test_options_reach_the_manifest(repo, folder):
    export_to(
        repo, folder, labels="oui, non, peut-être", multi_label=True, max_length=32, version=7
    )
    manifest = read_manifest(repo / "model/7")
    assert manifest.labels == ["oui", "non", "peut-être"]
    assert manifest.multi_label
    assert manifest.checks[1].measured == {"tokens": 32}


@pytest.mark.parametrize(
    ("model", "task"), [("topics", "token_classification"), ("entities", "classification")]
)
def test_a_head_with_the_same_weight_names_is_not_taken_for_another(repo, checkpoints, model, task):
    with pytest.raises(BerthError, match=f"no trained {task} head"):
        export_to(repo, checkpoints[model], task=task)
