"""`threshold`, on every task that takes it."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from berth.errors import InvalidRequestError
from berth.tasks.agreement import agreement_of
from berth.tasks.classification import Classification
from berth.tasks.limits import NO_LIMITS, RequestBudget
from berth.tasks.zero_shot import ZeroShot
from tests.support.commands import command  # noqa: F401
from tests.support.serving import predictor


@pytest.mark.parametrize(
    ("model", "options"),
    [("topics", {}), ("nli", {"labels": ["a", "b", "c"]})],
    ids=["classify", "zero-shot"],
)
def test_a_single_label_below_its_threshold_is_unsure(engine, model, options):
    def ask(**more):
        return predictor(engine, model)("the key", **options, **more)[0]

    plain = ask()
    best, other, confidence = plain["label"], plain["scores"][1]["label"], plain["confidence"]
    assert "unsure" not in plain
    for sure in (0, confidence, {best: confidence}, {other: 1}, {}):
        assert ask(threshold=sure) == plain | {"unsure": False}
    for unsure in (1, confidence + 1e-6, {best: 1, other: 0}):
        assert ask(threshold=unsure) == plain | {"unsure": True}


def test_many_labels_have_a_half_unless_they_are_named(engine):
    [result] = predictor(engine, "tags")("anything", threshold={"a": 0.99, "c": 0.01})
    assert result["labels"] == ["b", "c"]
    assert "unsure" not in result
    [result] = predictor(engine, "nli")(
        "a", labels=["x", "y"], multi_label=True, threshold={"x": 1, "y": 0}
    )
    assert result["labels"] == ["y"]


@pytest.mark.parametrize("aggregation", ["words", "none"])
def test_entities_below_their_threshold_are_left_out(engine, aggregation):
    def find(**options):
        text = "We flew from Oslo to Ouagadougou, and the key is under the mat."
        ask = predictor(engine, "entities")
        return ask(text, aggregation=aggregation, **options)[0]["entities"]

    every = find()
    middle = sorted(entity["confidence"] for entity in every)[len(every) // 2]
    assert every != find(threshold=middle) == [e for e in every if e["confidence"] >= middle]
    label = every[0]["label"]
    assert find(threshold={label: 1}) == [e for e in every if e["label"] != label]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("topics", {"threshold": {"News": 1, "sport": 1, "x": 0}}, "no label 'News', 'x'. Labels"),
        ("entities", {"threshold": {"loc": 1}}, "threshold: the model has no label 'loc'"),
        ("nli", {"labels": ["a"], "threshold": {"b": 1}}, "the request has no label 'b'"),
        ("topics", {"threshold": {"news": 1.5}}, "threshold.news: Input should be less"),
        ("topics", {"threshold": {"news": None}}, "threshold.news: Input should be a valid num"),
        ("topics", {"threshold": {"\ud800": 1}}, "not valid Unicode"),
        ("topics", {"threshold": "0.5"}, "threshold: Input should be a valid number"),
        ("topics", {"threshold": True}, "threshold: Input should be a valid number"),
    ],
)
def test_a_bad_threshold_is_named(engine, model, options, words):
    with pytest.raises(InvalidRequestError, match=re.escape(words)) as raised:
        predictor(engine, model)("a", **options)
    assert raised.value.field == "threshold"


@pytest.fixture
def version(engine):
    """A classifier that has `logits`' labels, and its result for those logits."""
    model = engine.catalog.find("topics")

    def version(logits, **options):
        manifest = model.manifest.model_copy(update={"labels": list(logits)})
        task = Classification(manifest, model.tensorizer)
        request = task.request_type(inputs="a", **options)
        encoded = task.encode(request.inputs[0], request, RequestBudget(NO_LIMITS))
        return task, encoded.decode([np.array(list(logits.values()), np.float32)])

    return version


@pytest.mark.parametrize(("threshold", "unsure"), [(0.2, False), (0.3, True), ({}, True)])
def test_one_output_is_held_to_it_too(version, threshold, unsure):
    assert version({"toxic": -1}, threshold=threshold)[1]["unsure"] is unsure


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "same"),
    [
        ({"a": 3, "b": 0}, {"c": 0, "b": 0, "a": 2}, {}, True),
        ({"a": 3, "b": 0}, {"c": 0, "b": 0, "a": 2}, {"threshold": 0.9}, False),
        ({"a": 3, "b": 0}, {"b": 3, "a": 0}, {}, False),
        ({"a": 3, "b": 0}, {"a": 0.1, "b": 0, "c": 0}, {"top_k": 1}, True),
        ({"a": -3}, {"a": 0.1, "b": 0, "c": 0}, {"top_k": 1}, False),
        ({"a": 1}, {"a": 3}, {}, True),
        ({"a": 1}, {"a": -1}, {}, False),
        ({"a": 1}, {"a": -1}, {"threshold": 0.2}, True),
        ({"a": 1}, {"a": 3}, {"threshold": 0.9}, False),
        ({"a": 1}, {"b": 1}, {}, False),
        ({"a": 3}, {"a": 0, "b": 3}, {}, False),
        ({"a": -3}, {"a": 3, "b": 0}, {}, False),
        ({"a": 3}, {"a": 3, "b": 0}, {}, True),
    ],
    ids=str,
)
def test_two_versions_are_compared_by_what_they_decide(version, ours, theirs, options, same):
    (task, first), (other, second) = version(ours, **options), version(theirs, **options)
    assert (
        agreement_of(task, options, other.manifest).is_same(first, second)
        is agreement_of(other, options, task.manifest).is_same(second, first)
        is same
    )


@pytest.mark.parametrize(("labels", "same"), [(["a", "b", "c"], False), (["a"], True)])
def test_zero_shot_is_a_yes_or_no_only_if_the_request_has_one_label(engine, labels, same):
    def best(label):
        score = {"label": label, "confidence": 0.4}
        return score | {"scores": [score]}

    task = engine.catalog.find("nli").bind(ZeroShot)
    rule = agreement_of(task, {"labels": labels, "top_k": 1})
    assert rule.is_same(best(labels[0]), best(labels[-1]) | {"confidence": 0.3}) is same


@pytest.mark.parametrize(
    ("flag", "unsure"),
    [
        ("1", "true"),
        ("0", "false"),
        ("news=1, sport = 1,weather=1", "true"),
        (json.dumps(dict.fromkeys(["news", "sport", "weather"], 1)), "true"),
    ],
)
def test_unsure_reaches_a_table(command, flag, unsure):  # noqa: F811
    command("predict", "topics", "--text=a", "--threshold", flag, "--output=out.csv")
    [row] = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert row["pred_unsure"] == unsure
