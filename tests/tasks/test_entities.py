from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from berth.errors import LimitExceededError
from berth.tasks.base import RequestLimits
from berth.tasks.entity_groups import group_words, kind_of, tag_words
from berth.text.spans import inside_a_word
from tests.support.checkpoints import make_checkpoint
from tests.support.faults import Tap
from tests.support.oracle import Oracle
from tests.support.parity import assert_same_entities
from tests.support.serving import export_to, open_engine, predictor


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def model(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("entities")
    folder = make_checkpoint(root / "model", request.param, "token_classification")
    export_to(root / "repo", folder)
    with open_engine(root / "repo") as engine:
        yield predictor(engine, "model"), Oracle(folder, "token_classification")


def test_the_five_strategies_equal_transformers(model):
    assert_same_entities(*model, ["none", "simple", "first", "average", "max"])


@given(st.lists(st.sampled_from(["Ouagadougou", "key", " ", "  ", "\n", ".", "😀", "図書", "é"])))
def test_entities_are_whole_words_in_order_with_no_space_around(model, parts):
    text = "".join(parts)
    entities = model[0](text, ignore_labels=[])[0]["entities"]
    for entity in entities:
        assert entity["text"] == text[entity["start"] : entity["end"]] == entity["text"].strip()
        assert not inside_a_word(text, entity["start"])
        assert not inside_a_word(text, entity["end"])
    assert all(left["end"] <= right["start"] for left, right in pairwise(entities))


@pytest.mark.parametrize(
    ("tags", "groups"),
    [
        ("B-X I-X B-X O I-X I-Y", "X2 X1 O1 X1 Y1"),
        ("S-X S-X B-X I-X E-X I-X", "X1 X1 X3 X1"),
        ("U-X B-X L-X I-X", "X1 X2 X1"),
        ("NOUN NOUN VERB NON-WORD", "NOUN2 VERB1 NON-WORD1"),
    ],
)
def test_tagging_schemes(tags, groups):
    tags = tags.split()
    runs = group_words(tag_words(np.eye(len(tags)), np.ones(len(tags), bool), "first"), tags)
    lengths = np.diff(runs.firsts, append=len(tags))
    assert [
        f"{kind_of(tags[t])}{n}" for t, n in zip(runs.tags, lengths, strict=True)
    ] == groups.split()


@pytest.mark.parametrize("stride", [0, 1, 40, 5000])
def test_an_entity_across_a_windows_edge_is_whole(tiny_repo, stride):
    with open_engine(tiny_repo, "entities") as engine:
        model = engine.catalog.find("entities")
        tags = {"old": 3, "harbour": 4}

        def tag_by_word(feeds, output):
            output[:] = [9, 0, 0, 0, 0]
            for word, tag in tags.items():
                output[feeds["input_ids"] == model.tensorizer.tokenizer.token_to_id(word), tag] = 20

        Tap(model, tag_by_word)
        texts = ["rain " * count + "old harbour" + " rain" * 200 for count in range(90, 130)]
        results = predictor(engine, "entities")(texts, stride=stride)
    for text, result in zip(texts, results, strict=True):
        start = text.index("old")
        expected = {"label": "LOC", "text": "old harbour", "start": start, "end": start + 11}
        assert result == {
            "entities": [expected | {"confidence": approx(1, 1e-3)}],
            "truncated": False,
        }


def test_empty_texts_have_no_entities(engine):
    assert [r["entities"] for r in predictor(engine, "entities")(["", " "])] == [[], []]


def test_a_reply_is_bounded(tiny_repo):
    limits = RequestLimits(max_inputs=2, max_top_k=5)
    with (
        open_engine(tiny_repo, "entities", limits=limits) as engine,
        pytest.raises(LimitExceededError, match="limit of 10"),
    ):
        predictor(engine, "entities")("." * 11, aggregation="none", ignore_labels=[])
