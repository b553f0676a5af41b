"""What is kept of a source, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from berth.errors import BerthError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.training.made_up import price, rows, topic, verse

OWN = {"id2label": {0: "WEATHER", 1: "Ship", 2: "animal"}}


def frozen(model):
    return torch.optim.SGD(model.parameters(), lr=0)


@pytest.mark.parametrize(
    ("recipe", "options", "kept"),
    [
        (OWN, {}, True),
        (OWN, {"labels": ["animal", "ship", "weather"]}, False),
        (OWN, {"multi_label": True}, False),
        ({"id2label": {0: "a", 1: "b", 2: "c"}}, {}, False),
        ({"num_labels": 5}, {}, False),
        ({"task": "token_classification", **OWN}, {}, False),
        ({"task": "regression"}, {"task": "regression", "data": rows(price, 20)}, True),
        (OWN, {"task": "regression", "data": rows(price, 20)}, False),
    ],
)
def test_a_head_is_kept_only_for_the_same_labels(train, tmp_path, out, recipe, options, kept):
    source = make_checkpoint(tmp_path / "source", num_hidden_layers=1, **recipe)
    report = train(source=source, optimizer=frozen, **options)
    old, new = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert torch.equal(old["classifier.weight"], new["classifier.weight"]) == kept
    encoder = [name for name in old if name.startswith(("bert.embeddings", "bert.encoder"))]
    assert all(torch.equal(old[name], new[name]) for name in encoder)
    if kept and not options:
        assert report["labels"] == ["WEATHER", "Ship", "animal"]
        assert report["after"]["per_label"]["Ship"]["support"] > 0


def test_a_sentence_transformer_becomes_a_classifier(train, tmp_path, repo):
    source = make_checkpoint(tmp_path / "source", "distilbert", "embedding", num_hidden_layers=1)
    assert train(source=source, name="mine")["model"] == "mine@1"
    manifest = read_manifest(repo / "mine/1")
    assert (manifest.task, manifest.labels) == ("classification", ["animal", "ship", "weather"])


def test_adapt_then_classify(train, tmp_path):
    source = make_checkpoint(tmp_path / "source", "electra", "classification", num_hidden_layers=1)
    train(rows(verse, 10), source, task="fill_mask", max_length=16, output=tmp_path / "adapted")
    assert train(rows(topic, 20), tmp_path / "adapted")["max_length"] == 128


@pytest.mark.parametrize("family", ["albert", "deberta-v2", "modernbert", "mpnet"])
def test_other_architectures_learn(train, tmp_path, family):
    source = make_checkpoint(tmp_path / "source", family, None, num_hidden_layers=1)
    options = {"task": "fill_mask", "max_length": 24, "output": tmp_path / "adapted"}
    adapted = train(rows(verse, 24), source, **options, epochs=2)
    assert adapted["after"]["perplexity"] < adapted["before"]["perplexity"]
    scored = train(rows(price, 100), tmp_path / "adapted", task="regression", epochs=4)
    assert scored["after"]["pearson"] > 0.8


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_of_a_pickle_only_the_weights_are_read(train, base, tmp_path, out):
    source = shutil.copytree(base, tmp_path / "source")
    weights = load_file(base / "model.safetensors")
    (source / "model.safetensors").unlink()
    torch.save({**weights, "trap": Trap(tmp_path / "ran")}, source / "pytorch_model.bin")
    with pytest.raises(BerthError, match="runs no code"):
        train(source=source)
    assert not (tmp_path / "ran").exists()

    torch.save(weights, source / "pytorch_model.bin")
    train(source=source, optimizer=frozen, random_head=True)
    saved = load_file(out / "model.safetensors")
    assert all(torch.equal(saved[f"bert.{name}"], weight) for name, weight in weights.items())


def without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_a_weight, "encoder.layer.0.output.dense.weight"),
        (lambda f: edit_json(f / "config.json", intermediate_size=64), "has shape"),
        (lambda f: edit_json(f / "config.json", auto_map={"AutoModel": "a.B"}), "never runs"),
    ],
)
def test_an_encoder_is_never_filled_in_at_random(train, base, tmp_path, out, damage, words):
    damage(source := shutil.copytree(base, tmp_path / "source"))
    with pytest.raises(BerthError, match=words):
        train(source=source)
    assert not out.exists()
