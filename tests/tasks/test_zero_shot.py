import pytest
from pytest import approx

from berth.errors import InvalidRequestError, LimitExceededError, WrongTaskError
from tests.support.oracle import Oracle
from tests.support.parity import assert_same_zero_shot
from tests.support.serving import export_to, open_engine, predictor


@pytest.fixture
def guess(engine):
    return predictor(engine, "nli")


def test_confidences_equal_transformers(guess, checkpoints):
    oracle = Oracle(checkpoints["nli"], "classification")
    oracle.tokenizer.model_max_length = 128
    oracle.model.config.label2id = {"CONTRADICTION": 0, "NEUTRAL": 1, "ENTAILMENT": 2}
    assert_same_zero_shot(guess, oracle)


def test_the_classes_are_found_by_name(repo, checkpoints):
    export_to(repo, checkpoints["tags"], labels=["entailment", "contradiction", "neutral"])
    with open_engine(repo) as engine:
        [result] = predictor(engine, "tags")("a", labels=["x", "y"], multi_label=True)
    # Its logits are always 4, 4 and -4.
    assert [score["confidence"] for score in result["scores"]] == approx([0.5, 0.5])
    assert result["labels"] == ["x", "y"]


def test_a_classifier_with_no_entailment_class_is_refused(engine):
    with pytest.raises(WrongTaskError, match=r"not an NLI model.*news, sport, weather"):
        predictor(engine, "topics")("a", labels=["b"])


def test_braces_in_a_label_or_template_are_text(guess):
    [result] = guess("a", labels=["{0.__class__}", "{}"], template="{x} is {}")
    assert {score["label"] for score in result["scores"]} == {"{0.__class__}", "{}"}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"labels": ["a", "a"]}, InvalidRequestError, "given twice"),
        ({"labels": ["a"], "template": "no slot"}, InvalidRequestError, "template: must hold"),
        ({"labels": ["a", "rain " * 150]}, InvalidRequestError, r"labels\[1\].*no room"),
        ({"labels": [*map(str, range(257))]}, LimitExceededError, "--max-labels"),
    ],
)
def test_refusals(guess, options, error, cause):
    with pytest.raises(error, match=cause):
        guess("a", **options)


def test_a_requests_labels_stay_out_of_the_metrics(server):
    reply = server.post("/v1/zero-shot", json={"inputs": "a", "labels": ["my-secret"]})
    assert (reply.json()["model"], reply.json()["results"][0]["label"]) == ("nli", "my-secret")
    assert "my-secret" not in server.get("/metrics").text
