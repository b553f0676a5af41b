"""Holds Berth's answers against transformers', task by task."""

import warnings
from functools import partial

import numpy as np
from pytest import approx

TOLERANCE = 1e-4

TEXTS = [
    ("The ferry left at dawn, and nobody on the quay was sorry to see it go.", None),
    ("Where is the key?", "The key is under the mat."),
    ("", None),
    ("Très bien, 図書館! <pad> [PAD] 😀", None),
    ("rain " * 600, None),
    ("Every tide. " * 150, "The sky is blue. " * 200),
]
QUESTIONS = [
    ("Where is the key?", "The key is under the mat, and the cat sat on the mat."),
    ("When?", "The ferry left at dawn."),
]
NAMED = [
    "We flew from Oslo to Ouagadougou.",
    "Très bien 😀 said Marie  Curie,\nof the Sorbonne in Paris (図書館).",
]
MASKED = [
    "The [MASK] sat on the [MASK].",
    "[MASK]",
    "Every tide brings new [MASK] into the harbour.",
]


def assert_matches_transformers(predict, oracle, task, max_length):
    """`predict(inputs, **options)` gives Berth's results. transformers cuts long texts."""
    cut = partial(predict, overflow="truncate")
    if task in ("classification", "regression"):
        results = cut([{"text": text, "text_pair": pair} for text, pair in TEXTS])
        for texts, result in zip(TEXTS, results, strict=True):
            _check_sequence(result, oracle, oracle.logits(*texts, max_length))
    elif task == "question_answering":
        inputs = [{"question": question, "context": context} for question, context in QUESTIONS]
        for texts, result in zip(QUESTIONS, predict(inputs), strict=True):
            spans, _ = oracle.span_probabilities(*texts)
            start, end, probability = max(spans, key=lambda span: span[2])
            answer = result["answers"][0]
            assert answer["confidence"] == approx(probability, abs=TOLERANCE)
            assert texts[1][start:end].strip() in answer["text"]
    elif task == "token_classification":
        assert_same_entities(predict, oracle, ["simple", "first"])
    elif task == "embedding":
        texts = [text for text, _ in TEXTS]
        for result, expected in zip(cut(texts), oracle.embeddings(texts), strict=True):
            assert result["embedding"] == approx(expected.tolist(), abs=TOLERANCE)
    elif task == "sparse_embedding":
        texts = [text for text, _ in TEXTS]
        assert_same_terms(cut(texts), oracle.term_weights(texts))
    elif task == "multi_vector_embedding":
        texts = [text for text, _ in TEXTS]
        assert_same_token_vectors(cut, texts, oracle.token_vectors(texts))
    else:
        for text, result in zip(MASKED, predict(MASKED), strict=True):
            for mask, expected in zip(
                result["masks"], oracle.mask_probabilities(text), strict=True
            ):
                best = expected.topk(5)
                assert [c["token_id"] for c in mask["candidates"]] == best.indices.tolist()
                confidences = [c["confidence"] for c in mask["candidates"]]
                assert confidences == approx(best.values.tolist(), abs=TOLERANCE)


def assert_same_token_vectors(predict, texts, by_side):
    """In a ragged batch, and the first few alone."""
    for side, expected in by_side.items():
        together = predict(texts, input_type=side)
        alone = [predict(text, input_type=side)[0] for text in texts[:3]]
        for result, vectors in zip(together + alone, expected + expected[:3], strict=True):
            assert np.shape(result["embeddings"]) == vectors.shape
            assert np.abs(result["embeddings"] - vectors).max() < TOLERANCE


def assert_same_terms(results, expected):
    """A sum over tokens can be so large that fp32 has no fourth decimal, so there it is a share."""
    for result, weights in zip(results, expected, strict=True):
        assert result["indices"] == sorted(set(result["indices"]))
        assert all(value > 0 for value in result["values"])
        dense = np.zeros_like(weights)
        dense[result["indices"]] = result["values"]
        assert dense == approx(weights, abs=TOLERANCE, rel=1e-5)


def assert_same_entities(predict, oracle, strategies):
    pipeline = oracle.pipeline("token-classification")
    for strategy in strategies:
        for text, result in zip(NAMED, predict(NAMED, aggregation=strategy), strict=True):
            with warnings.catch_warnings(action="ignore"):  # About its own guess at words.
                found = pipeline(text, aggregation_strategy=strategy)
            # transformers' spans may take in a space, or be nothing else.
            expected = [e for e in found if text[e["start"] : e["end"]].strip()]
            for ours, theirs in zip(result["entities"], expected, strict=True):
                assert ours["label"] == theirs.get("entity_group", theirs.get("entity"))
                assert ours["text"] == text[theirs["start"] : theirs["end"]].strip()
                assert ours["text"] == text[ours["start"] : ours["end"]]
                assert ours["confidence"] == approx(theirs["score"], abs=TOLERANCE)


def assert_same_zero_shot(predict, oracle):
    pipeline = oracle.pipeline("zero-shot-classification")
    for text, labels, multi_label in [
        ("The ferry left at dawn.", ["travel", "the sky", "cats"], False),
        ("The ferry left at dawn.", ["travel", "the sky", "cats"], True),
        ("The key.", ["rain"], False),
        ("rain " * 600, ["rain", "the old harbour"], False),
    ]:
        options = {"labels": labels, "multi_label": multi_label, "template": "It is {}."}
        [result] = predict(text, **options, overflow="truncate")
        expected = pipeline(text, labels, multi_label=multi_label, hypothesis_template="It is {}.")
        assert [score["label"] for score in result["scores"]] == expected["labels"]
        confidences = [score["confidence"] for score in result["scores"]]
        assert confidences == approx(expected["scores"], abs=TOLERANCE)
        assert result["truncated"] == (len(text) > 1000)


def _check_sequence(result, oracle, logits):
    if "score" in result:
        assert result["score"] == approx(logits.item(), abs=TOLERANCE)
        return
    config = oracle.model.config
    multi_label = config.problem_type == "multi_label_classification"
    probabilities = (logits.sigmoid() if multi_label else logits.softmax(-1)).tolist()
    expected = {config.id2label[index]: value for index, value in enumerate(probabilities)}
    scores = {score["label"]: score["confidence"] for score in result["scores"]}
    assert scores == approx(expected, abs=TOLERANCE)
    assert result["label_id"] == logits.argmax().item()


def sample_inputs(task):
    return {
        "fill_mask": MASKED,
        "token_classification": NAMED,
        "question_answering": [{"question": q, "context": c} for q, c in QUESTIONS],
    }.get(task, [text for text, _ in TEXTS[:4]])


def numbers_in(value):
    """Every number in a result, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for part in value for number in numbers_in(part)]
    return [] if isinstance(value, str) else [float(value)]
