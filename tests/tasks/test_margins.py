"""Each task's margin, on outputs that are written by hand."""

import math

import numpy as np
import pytest
from pytest import approx

from berth.tasks import all_tasks, task_for
from berth.tasks.agreement import agreement_of
from berth.tasks.limits import NO_LIMITS, RequestBudget
from berth.tasks.prepared import Encoded
from tests.support.parity import sample_inputs

QUESTION = {"question": "where", "context": "the key is under the mat"}


@pytest.fixture
def encode(engine):
    def encode(name, item, **options):
        model = engine.catalog.find(name)
        task = model.bind(task_for(model.manifest, options))
        request = task.request_type.model_validate({"inputs": item, **options})
        return task.encode(request.inputs[0], request, RequestBudget(NO_LIMITS))

    return encode


def margin(encoded, *outputs):
    return encoded.margin([np.array(output, np.float32) for output in outputs])


def test_one_label_leads_the_next(encode):
    assert margin(encode("topics", "rain"), [1, 3.5, 3]) == approx(0.5)
    assert margin(encode("topics", "rain", top_k=1), [500, -500, 0]) > 100


def test_windows_that_disagree_make_a_close_call(encode):
    encoded = encode("topics", "rain " * 237, overflow="window")
    assert [len(row) for row in encoded.rows] == [128, 128]
    assert margin(encoded, [9, 0, 0], [0, 9, 0]) == approx(0)
    assert margin(encoded, [9, 0, 0], [9, 0, 0]) == approx(9)
    highest = encode("topics", "rain " * 237, overflow="window", aggregate="max")
    assert margin(highest, [9, 0, 0], [0, 7, 0]) == approx(2)


@pytest.mark.parametrize(
    ("threshold", "expected"), [(None, 2), (1 / (1 + math.exp(-3.75)), 0.25), (0.1, 0.197)]
)
def test_many_labels_are_held_to_the_requests_threshold(encode, threshold, expected):
    encoded = encode("tags", "rain", threshold=threshold)
    assert margin(encoded, [4, 7, -2]) == approx(expected, abs=1e-3)


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_no_label_is_near_a_threshold_at_the_end_of_the_range(encode, threshold):
    assert margin(encode("tags", "rain", threshold=threshold), [9, 0, -9]) == approx(9, abs=1e-2)


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(0.5, 2), (1 / (1 + math.exp(-2.25)), 0.25), ({"news": 0.88}, 2), ({"sport": 0.9}, 0.197)],
)
def test_one_label_is_held_to_its_own_threshold(encode, threshold, expected):
    encoded = encode("topics", "rain", threshold=threshold)
    assert margin(encoded, [0, 2, -50]) == approx(expected, abs=1e-3)


def test_zero_shot_and_entities_are_held_to_the_threshold(encode):
    encoded = encode("nli", "rain", labels=["a", "b"], threshold={"a": 0.9})
    assert margin(encoded, [0, 0, 2], [0, 0, 0]) == approx(0.197, abs=1e-3)
    output = np.full((3, 5), -50.0)  # [CLS] mat [SEP]
    output[1, :2] = [0, 2]
    assert margin(encode("entities", "mat", threshold=0.9), output) == approx(0.197, abs=1e-3)
    output[1, :2] = [2, 0]  # No entity, so nothing to hold to it.
    assert margin(encode("entities", "mat", threshold=0.9), output) == approx(2, abs=1e-3)


def test_the_best_of_many_labels_leads_the_next(encode):
    assert margin(encode("tags", "rain"), [4, 4.1, -2]) == approx(0.1, abs=1e-3)


def test_a_single_output_is_held_to_a_half(engine):
    model = engine.catalog.find("topics")
    task = type(model.task)(model.manifest.model_copy(update={"labels": ["a"]}), model.tensorizer)
    request = task.request_type(inputs="rain")
    encoded = task.encode(request.inputs[0], request, RequestBudget(NO_LIMITS))
    assert margin(encoded, [-0.3]) == approx(0.3)


def test_zero_shot_compares_what_its_confidences_do(encode):
    outputs = [[0, 9, 3], [2.5, 0, 2.25]]  # Contradiction, neutral and entailment.
    assert margin(encode("nli", "rain", labels=["a", "b"]), *outputs) == approx(0.75)
    each_alone = encode("nli", "rain", labels=["a", "b"], multi_label=True)
    assert margin(each_alone, *outputs) == approx(0.25)
    assert margin(encode("nli", "rain", labels=["a"]), outputs[0]) == approx(3)


def spans(row, no_answer, scores):
    """`scores` are those of one-token answers, by their place in the row's context."""
    output = np.full((len(row), 2), -50.0)
    output[0] = no_answer / 2
    for place, score in scores.items():
        output[row.positions[row.sources == 1][place]] = score / 2
    return output


@pytest.mark.parametrize(
    ("no_answer", "allowed", "expected"),
    [(7.5, False, 2), (7.5, True, 0.5), (8.25, True, 0.25), (20, True, 12), (0, True, 2)],
)
def test_a_span_leads_the_next_and_no_answer(encode, no_answer, allowed, expected):
    encoded = encode("answers", QUESTION, max_answer_length=1, allow_no_answer=allowed)
    assert margin(encoded, spans(encoded.rows[0], no_answer, {1: 8, 5: 6})) == approx(expected)


def test_spans_that_give_the_same_words_are_no_rivals(encode):
    item = {"question": "where", "context": "zq mat"}
    words, pieces = (
        encode("answers", item, max_answer_length=1, whole_words=whole) for whole in (True, False)
    )
    output = spans(words.rows[0], 0, {0: 8, 1: 7.5, 2: 5})
    assert (margin(words, output), margin(pieces, output)) == approx((3, 0.5))


def test_a_rival_may_lie_in_another_window_but_is_not_the_same_span_there(encode):
    item = {"question": "where", "context": "rain " * 18}
    encoded = encode("answers", item, max_answer_length=1, max_length=16, stride=6)
    first, second = encoded.rows
    assert margin(encoded, spans(first, 0, {7: 8}), spans(second, 0, {1: 7.5, 9: 7})) == approx(1)


def test_the_only_possible_answer_is_no_close_call(encode):
    encoded = encode("answers", {"question": "where", "context": "mat"})
    assert margin(encoded, np.zeros((len(encoded.rows[0]), 2))) == math.inf


def test_the_least_sure_mask_counts_among_its_targets(encode, engine):
    tokenizer = engine.catalog.find("masks").tensorizer.tokenizer
    output = np.zeros((2, tokenizer.get_vocab_size()))
    output[:, [tokenizer.token_to_id(word) for word in ("rain", "key", "mat")]] = [
        [9, 7, 5],
        [9, 8.5, 3],
    ]
    text = "the [MASK] is [MASK]"
    assert margin(encode("masks", text), output) == approx(0.5)
    assert margin(encode("masks", text, targets=["key", "mat"]), output) == approx(2)
    assert margin(encode("masks", text, targets=["key"]), output) == math.inf


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("words", 3), ("first", 3), ("none", 0.5), ("simple", 0.5)]
)
def test_the_least_sure_tag_that_is_read_counts(encode, aggregation, expected):
    output = np.zeros((5, 5))  # [CLS] z ##q mat [SEP]
    output[1:4, 1] = [4, 0.5, 3]
    encoded = encode("entities", "zq mat", aggregation=aggregation)
    assert margin(encoded, output) == approx(expected, abs=1e-5)


@pytest.mark.parametrize("aggregation", ["average", "max"])
def test_sure_pieces_that_vote_against_each_other_make_a_close_call(encode, aggregation):
    output = np.zeros((4, 5))
    output[1, 1], output[2, 3] = 9, 8
    assert margin(encode("entities", "zq", aggregation=aggregation), output) < 0.01


def test_an_empty_text_has_no_entity_to_doubt(encode):
    assert margin(encode("entities", ""), np.zeros((2, 5))) == math.inf


@pytest.mark.parametrize("name", ["topics", "tags", "answers", "masks", "entities"])
def test_no_answer_changes_by_noise_that_is_small_beside_its_margin(engine, encode, name):
    model, rng = engine.catalog.find(name), np.random.default_rng(0)
    for item in sample_inputs(model.manifest.task):
        encoded = encode(name, item)
        outputs = [model.run([row])[0] for row in encoded.rows]
        # A span's score sums four logits, and so does its rival's.
        size = min(encoded.margin(outputs), 10) / 8.1
        noisy = [output + rng.choice([-size, size], output.shape) for output in outputs]
        assert (
            agreement_of(model.task).share([encoded.decode(outputs)], [encoded.decode(noisy)]) == 1
        )


def test_only_tasks_with_a_discrete_answer_have_a_margin():
    without = {task.name for task in all_tasks() if not task.has_margin}
    assert without == {
        "regression",
        "embedding",
        "sparse_embedding",
        "multi_vector_embedding",
        "rerank",
        "tokenize",
    }
    assert Encoded([], list).margin([]) == 0
