"""A new classifier starts as logistic regression on the mean of the frozen encoder's tokens."""

import json

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import berth
from berth.errors import BerthError
from berth.model.families import FAMILIES
from berth.training.logistic import BalancedLoss, fit_logistic
from tests.support.checkpoints import DECODERS, make_checkpoint
from tests.training.made_up import TOPICS, rows, topic, verse

DEFAULTS = {"epochs": None, "learning_rate": None}
UNMOVED = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0), "epochs": 0.1}
TEXTS = ["the cat", "it is the old ferry at dawn and the rain"]
# These two share their code with RoBERTa.
DISTINCT = sorted(FAMILIES.keys() - {"camembert", "xlm-roberta", *DECODERS})


class Spoiling(transformers.TrainerCallback):
    def on_train_end(self, args, state, control, model, **_):
        model.classifier.bias.data[0] = 1000


def layers(folder):
    return json.loads((folder / "config.json").read_text())["num_hidden_layers"]


@pytest.mark.parametrize("family", DISTINCT)
def test_the_head_reads_the_mean_in_transformers_and_when_served(
    train, tmp_path, out, repo, family
):
    def no_distance_bias(model):  # MPNet's is in every layer, and makes the mean a weighted one.
        for name, parameter in model.named_parameters():
            parameter *= "relative_attention_bias" not in name

    source = tmp_path / "source"
    make_checkpoint(source, family, None, num_hidden_layers=1, edit=no_distance_bias)
    train(rows(topic, 12), source, name="mine", **UNMOVED)
    batch = transformers.AutoTokenizer.from_pretrained(out)(
        TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False
    )
    model, seen = transformers.AutoModelForSequenceClassification.from_pretrained(out), []
    [dense] = (
        module
        for name, module in model.named_modules()
        if name.endswith(("pooler.dense", "classifier.dense", "head.dense", "pre_classifier"))
    )
    dense.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with torch.no_grad():
        confidences = model(**batch).logits.softmax(1).amax(1)
        states = transformers.AutoModel.from_pretrained(source)(**batch)[0]
    sums = (states * batch["attention_mask"][..., None]).sum(1)
    for read, wanted in zip(seen[0], sums, strict=True):
        assert np.corrcoef(read, wanted)[0, 1] > 0.999
    with berth.load("mine", repo=repo) as served:
        found = [result["confidence"] for result in served.predict(TEXTS)]
    assert found == pytest.approx(confidences.tolist(), abs=1e-3)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_fit_is_scikit_learns(monkeypatch, multi_label):
    monkeypatch.setattr("berth.training.logistic._INVERSE_PENALTIES", (10,))
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 150, p=[0.7, 0.2, 0.1])
    features = (rng.normal(size=(150, 8)) + np.eye(8)[labels] * 2 + 5).astype(np.float32)
    targets = torch.eye(3)[labels] if multi_label else torch.tensor(labels)
    weight, bias = fit_logistic(torch.tensor(features), targets, BalancedLoss(targets, 3))
    logits = torch.tensor(features) @ weight.T + bias

    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    wanted = (labels == 2).astype(int) if multi_label else labels
    counts = 1 / (1 - 0.995 ** np.bincount(wanted))[wanted]
    theirs = LogisticRegression(C=10, tol=1e-8).fit(scaled, wanted, counts / counts.mean())
    ours = logits.sigmoid() if multi_label else logits.softmax(1)
    np.testing.assert_allclose(ours[:, -1], theirs.predict_proba(scaled)[:, -1], atol=0.01)


def test_labels_with_many_rows_are_not_weighted():
    targets = torch.tensor([0] * 20_000 + [1] * 2000)
    logits = torch.randn(len(targets), 2, generator=torch.Generator().manual_seed(0))
    plain = torch.nn.functional.cross_entropy(logits, targets).item()
    assert BalancedLoss(targets, 2)({"logits": logits}, targets).item() == pytest.approx(
        plain, rel=1e-4
    )


def test_the_defaults_learn_a_rare_label_that_a_random_head_misses(train, out, tmp_path):
    data = [row for n, row in enumerate(rows(topic, 300)) if row["label"] == "ship" or n % 6 == 0]
    options = {"held_out": rows(topic, 60, seed=1), **DEFAULTS}
    fitted = train(data, **options)
    assert (fitted["never_predicted"], layers(out)) == ([], 2)
    assert fitted["after"]["macro_f1"] > 0.8
    at_random = train(data, **options, random_head=True, output=tmp_path / "random")
    assert at_random["never_predicted"] == ["animal", "weather"]
    assert layers(tmp_path / "random") == 1


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, "frozen"),
        ({"epochs": 1}, "fine_tuned"),
        ({"held_out": [{"text": "the ferry", "label": "ship"}]}, "fine_tuned"),
    ],
    ids=["by default", "with a flag", "on too few rows to tell"],
)
def test_a_spoilt_model_gives_way_to_the_frozen_one(train, out, caplog, options, kept):
    report = train(
        rows(topic, 90), callbacks=[Spoiling()], **DEFAULTS | {"held_out": 0.3} | options
    )
    frozen, fine_tuned = report["candidates"].values()
    assert frozen["accuracy"] > 0.8 > fine_tuned["accuracy"]
    assert (report["kept"], report["after"]) == (kept, report["candidates"][kept])
    [answer] = transformers.pipeline("text-classification", str(out), device="cpu")("the ferry")
    assert answer["label"] == ("ship" if kept == "frozen" else "animal")
    assert ("never predicted 'ship', 'weather'" in caplog.text) == (kept == "fine_tuned")
    assert ("scored better before" in caplog.text) == ("epochs" in options)


def test_a_label_with_no_held_out_row_is_tried_on_its_own(train):
    held_out = [{"text": "ferry", "label": "ship"}]
    report = train(rows(topic, 60), held_out=held_out, labels=[*TOPICS, "unused"], **UNMOVED)
    assert report["never_predicted"] == ["unused"]


def test_training_a_trained_model_again_adds_no_layer(train, out, tmp_path):
    train(**UNMOVED)
    for name, options, count in [
        ("same", {}, 2),
        ("more labels", {"labels": [*TOPICS, "other"]}, 2),
        ("masks", {"data": rows(verse, 10), "task": "fill_mask"}, 1),
    ]:
        train(source=out, output=tmp_path / name, **UNMOVED | options)
        assert layers(tmp_path / name) == count


def test_a_decoder_gets_no_new_head(train, tmp_path):
    source = make_checkpoint(tmp_path / "source", "llama", None)
    with pytest.raises(BerthError, match="is a decoder"):
        train(rows(topic, 12), source, **UNMOVED)
