from itertools import pairwise

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from berth.errors import InvalidRequestError, LimitExceededError
from berth.tasks.entities import Entities, EntitiesRequest
from berth.tasks.entity_groups import group_words, tag_words
from berth.tasks.limits import RequestBudget, RequestLimits
from berth.tasks.tags import read_tags
from tests.support.checkpoints import make_checkpoint
from tests.support.faults import Tap
from tests.support.oracle import Oracle
from tests.support.parity import assert_same_entities
from tests.support.serving import export_to, open_engine, predictor


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def loaded(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("entities")
    folder = make_checkpoint(root / "model", request.param, "token_classification")
    export_to(root / "repo", folder)
    with open_engine(root / "repo") as engine:
        yield engine, folder


@pytest.fixture(scope="module")
def model(loaded):
    engine, folder = loaded
    return predictor(engine, "model"), Oracle(folder, "token_classification")


@pytest.fixture
def task(loaded):
    return loaded[0].catalog.find("model").task


def test_the_five_strategies_equal_transformers(model):
    assert_same_entities(*model, ["none", "simple", "first", "average", "max"])


PARTS = [
    "Ouagadougou",
    "key",
    " ",
    "  ",
    "\n",
    ".",
    "😀",
    "図書",
    "é",
    "e\u0301",
    "o\xad",
    "\ufeff",
]


@given(st.lists(st.sampled_from(PARTS), max_size=8))
def test_entities_are_whole_words_in_order_with_no_space_around(model, parts):
    text = "".join(parts)
    entities = model[0](text, ignore_labels=[])[0]["entities"]
    words = regex.finditer(r"[A-Za-zé]([\xad\ufeff]*[A-Za-zé\u0301])*", text)
    inside = {place for word in words for place in range(word.start() + 1, word.end())}
    for entity in entities:
        assert entity["text"] == text[entity["start"] : entity["end"]]
        assert entity["text"] == entity["text"].strip(" \n\xad\ufeff")
        assert inside.isdisjoint((entity["start"], entity["end"]))
    assert all(left["end"] <= right["start"] for left, right in pairwise(entities))


@pytest.mark.parametrize(
    ("tags", "groups"),
    [
        ("B-X I-X B-X O I-X I-Y", "X2 X1 O1 X1 Y1"),
        ("S-X S-X B-X I-X E-X I-X", "X1 X1 X3 X1"),
        ("U-X B-X L-X I-X", "X1 X2 X1"),
        ("I-X I-X B-X I-X", "X2 X2"),
        ("B-X M-X E-X S-X B-X E-X", "X3 X1 X2"),
        ("W-X W-X B-X M-X M-X E-X O", "X1 X1 X4 O1"),
        ("S-X O S-X S-Y", "X1 O1 X1 Y1"),
        ("B_X I_X B_X O [PAD]", "X2 X1 O1 [PAD]1"),
        ("b-x i-x b-x o", "x2 x1 O1"),
        ("X-B X-I X-B Y_B Y_I", "X2 X1 Y2"),
        ("B-TYPE_B I-TYPE_B B-TYPE_I", "TYPE_B2 TYPE_I1"),
        ("B I I B O", "ENTITY3 ENTITY1 O1"),
        ("NOUN NOUN VERB NON-WORD", "NOUN2 VERB1 NON-WORD1"),
        ("NAME E-MAIL E-MAIL W-2", "NAME1 E-MAIL2 W-21"),
        ("SIZE-S SIZE-M SIZE-M SIZE-L", "SIZE-S1 SIZE-M2 SIZE-L1"),
        ("TYPE_A TYPE_B TYPE_B TYPE_I", "TYPE_A1 TYPE_B2 TYPE_I1"),
        ("n b b m o", "n1 b2 m1 o1"),
    ],
)
def test_tagging_schemes(tags, groups):
    tags = list(map(read_tags(tags.split()).get, tags.split()))
    runs = group_words(tag_words(np.eye(len(tags)), np.ones(len(tags), bool), "first"), tags)
    lengths = np.diff(runs.firsts, append=len(tags))
    assert [f"{tags[t].kind}{n}" for t, n in zip(runs.tags, lengths, strict=True)] == groups.split()


def tagging(task, text, tags, **options):
    """The entities when the token at each place has the given tag, and all others tag 0."""
    encoded = task.encode(
        text, EntitiesRequest(inputs=text, **options), RequestBudget(RequestLimits())
    )
    [row] = encoded.rows
    chosen = np.zeros(len(row), int)
    for place, tag in tags.items():
        first = np.flatnonzero((row.sources == 0) & (row.offsets[:, 0] == place))[0]
        chosen[first] = task.manifest.labels.index(tag)
    output = 9 * np.eye(len(task.manifest.labels))[chosen]
    return [(e["label"], e["text"]) for e in encoded.decode([output])["entities"]]


@pytest.mark.parametrize(
    "word",
    [
        "Ham\xadburg",
        "Ham\u200dburg",
        "Ham\u200cburg",
        "Ham\u2060\u200eburg",
        "Z\ufffdrich",
        "Zu\u0308rich",
        "Bogota\u0301",
        "か\u3099",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("after", ["", " is", "\u200e."], ids=ascii)
def test_a_word_whose_first_piece_is_tagged_is_the_entity(task, word, after):
    assert tagging(task, word + after, {0: "B-LOC"}) == [("LOC", word)]


@pytest.mark.parametrize("gap", ["\u200b", "\x7f"], ids=ascii)
def test_a_zero_width_space_or_a_control_character_ends_a_word(task, gap):
    assert tagging(task, f"key{gap}is", {0: "B-LOC"}) == [("LOC", "key")]


def test_begin_middle_and_end_are_one_entity(engine):
    model = engine.catalog.find("entities")
    manifest = model.manifest.model_copy(update={"labels": ["O", "B-LOC", "M-LOC", "E-LOC"]})
    tags = {0: "B-LOC", 4: "M-LOC", 8: "E-LOC"}
    found = tagging(Entities(manifest, model.tensorizer), "the old harbour", tags)
    assert found == [("LOC", "the old harbour")]


@pytest.mark.parametrize("aggregation", ["words", "none"])
@pytest.mark.parametrize("ignored", [["O", "PER"], ["O", "B-PER", "I-PER"]])
def test_a_label_is_ignored_by_its_kind_or_its_tags(engine, aggregation, ignored):
    options = {"aggregation": aggregation, "ignore_labels": ignored}
    found = tagging(
        engine.catalog.find("entities").task, "cat key", {0: "B-PER", 4: "B-LOC"}, **options
    )
    assert [text for _, text in found] == ["key"]


def test_an_unknown_label_to_ignore_is_named(engine):
    with pytest.raises(InvalidRequestError, match=r"no label 'loc'\. Labels: O, PER, LOC"):
        predictor(engine, "entities")("a", ignore_labels=["O", "loc"])


def test_o_may_be_ignored_on_a_model_that_has_none(engine):
    model = engine.catalog.find("entities")
    task = Entities(model.manifest.model_copy(update={"labels": ["NOUN"]}), model.tensorizer)
    task.check_options(
        EntitiesRequest(inputs="a", ignore_labels=["O"]), RequestBudget(RequestLimits())
    )
    assert tagging(task, "key", {}) == [("NOUN", "key")]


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
