"""Calibration and thresholds, against scikit-learn."""

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve

from berth.evaluation.labels import Labels, SharedLabels
from berth.evaluation.scorers import scorer_for

NAMES = np.array(["a", "b", "c"])


def calibration_error(right, confidences):
    accuracies, means = calibration_curve(right, confidences, n_bins=10)
    sizes = np.histogram(confidences, 10, (0, 1))[0]
    return np.average(abs(accuracies - means), weights=sizes[sizes > 0])


def rates(gold, found, average="binary"):
    values = sklearn.precision_recall_fscore_support(gold, found, average=average, zero_division=0)
    return approx(dict(zip(("precision", "recall", "f1"), values, strict=False)))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_calibration_and_coverage(rng):
    probabilities = rng.dirichlet([0.4] * 3, 500)
    gold = NAMES[(probabilities + 0.5 * rng.random((500, 3))).argmax(1)]
    found, confidences = NAMES[probabilities.argmax(1)], probabilities.max(1)
    results = [
        {"label": label, "confidence": confidence, "unsure": confidence < 0.8}
        for label, confidence in zip(found, confidences.tolist(), strict=True)
    ]
    scorer = scorer_for("classification", Labels(NAMES.tolist()))
    scorer.use_options({"threshold": 0.8})
    ours = scorer.score(zip(gold.tolist(), results, strict=True))
    assert ours["calibration_error"] == approx(calibration_error(gold == found, confidences))
    assert ours["accuracy"] == approx(sklearn.accuracy_score(gold, found))
    assert ours["by_threshold"]["0.8"].items() <= ours.items()
    assert next(iter(ours["by_threshold"])) == "0.4"
    for threshold, figures in ours["by_threshold"].items():
        kept = confidences >= float(threshold)
        accuracy = sklearn.accuracy_score(gold[kept], found[kept]) if kept.any() else None
        assert figures == approx({"coverage": kept.mean(), "covered_accuracy": accuracy})


def test_a_confidence_at_the_threshold_is_covered():
    results = [{"label": "a", "confidence": confidence} for confidence in (0.7, 1.0)]
    ours = scorer_for("classification", Labels("ab")).score(zip("ba", results, strict=True))
    assert ours["by_threshold"]["0.7"] == {"coverage": 1, "covered_accuracy": 0.5}


def test_one_output_is_yes_from_the_threshold(rng):
    confidences = rng.random(300)
    is_spam = rng.random(300) < confidences**2
    results = [{"label": "spam", "confidence": c, "unsure": c < 0.7} for c in confidences.tolist()]
    gold = np.where(is_spam, "spam", "not spam").tolist()
    ours = scorer_for("classification", Labels(["spam"])).score(zip(gold, results, strict=True))
    assert ours["accuracy"] == approx(sklearn.accuracy_score(is_spam, confidences >= 0.7))
    assert ours["calibration_error"] == approx(calibration_error(is_spam, confidences))
    for threshold, figures in ours["by_threshold"].items():
        assert figures == rates(is_spam, confidences >= float(threshold))


def test_many_labels_by_threshold(rng):
    confidences = rng.random((200, 3))
    gold = rng.random((200, 3)) < confidences
    pairs = [
        (
            frozenset(NAMES[right]),
            {
                "labels": [],
                "scores": [{"label": n, "confidence": c} for n, c in zip(NAMES, row, strict=True)],
            },
        )
        for right, row in zip(gold, confidences, strict=True)
    ]
    scorer = scorer_for("classification", Labels(NAMES.tolist()), multi_label=True)
    by_threshold = scorer.score(pairs)["by_threshold"]
    assert len(by_threshold) == 12
    for threshold, figures in by_threshold.items():
        assert figures == rates(gold, confidences >= float(threshold), "micro")
    scorer.use_options({"top_k": 1})
    assert "by_threshold" not in scorer.score(pairs)


def test_entities_by_threshold(rng):
    is_name, confidences = rng.random(200) < 0.5, rng.random(200)
    scorer = scorer_for("token_classification", Labels(["O", "B-PER"]))
    scorer.use_options({"threshold": {"PER": 0.25}})
    _, gold = scorer.read({"text": ["a"] * 200, "label": np.where(is_name, "B-PER", "O").tolist()})
    found = [
        {"label": "PER", "start": 2 * n, "end": 2 * n + 1, "confidence": confidence}
        for n, confidence in enumerate(confidences.tolist())
        if confidence >= 0.25
    ]
    by_threshold = scorer.score([(gold, {"entities": found})])["by_threshold"]
    assert next(iter(by_threshold)) == "0.3"
    for threshold, figures in by_threshold.items():
        assert figures == rates(is_name, confidences >= float(threshold))


def test_two_models_may_have_two_tag_schemes():
    labels = SharedLabels(["O", "B-PER", "I-PER"], ["O", "per-B", "per-I", "org-B", "org-I"])
    _, gold = scorer_for("token_classification", labels).read(
        {"text": ["a"] * 4, "label": ["per-B", "I-PER", "B-ORG", "org-I"]}
    )
    assert gold.entities == [(0, 3, "PER"), (4, 7, "org")]
