"""Entity taggers: the layouts that they learn from, their tags, and each token's target."""

import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file

import berth
from berth.errors import BerthError
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.training.corpus import as_json_lines, read_corpus
from berth.training.options import TrainOptions
from berth.training.training_set import TrainingSet
from tests.files.test_tools import ENTITIES, save
from tests.support.checkpoints import make_checkpoint
from tests.training.made_up import rows, tagged, topic

TASK = "token_classification"
APART = [{"text": "apart", "entities": []}]
WORDS = ["Ann", "Lee", "Bo", "saw", "Oslo"]
NAMED = [(0, 7, "PER"), (8, 10, "PER"), (15, 19, "LOC")]
BIO = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def corpus_of(data, held_out=APART, **options):
    return read_corpus(data, held_out, TrainOptions(task=TASK, **options), {})


def entities_of(corpus):
    return [example.gold.entities for example in corpus.training.examples]


@pytest.mark.parametrize("name", ENTITIES)
def test_each_tools_export(tmp_path, name):
    options = {"labels": ["O", "B-PER", "I-PER", "B-LOC"]} if name == "datasets-tags.jsonl" else {}
    corpus = corpus_of(save(tmp_path / name, ENTITIES[name]), **options)
    assert entities_of(corpus) == [[(4, 8, "LOC")]]
    assert corpus.unlabelled == len(ENTITIES[name]) - 1
    assert corpus.labels == ([*options["labels"], "I-LOC"] if options else BIO[:3])


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC",
        "I-PER I-PER B-PER O I-LOC",
        "B-PER E-PER S-PER O S-LOC",
        "B-PER L-PER U-PER O U-LOC",
        "PER-B PER-I PER-B O LOC-B",
        "b_PER i_PER b_PER o b_LOC",
        "B-PER I-per B-Per O B-LOC",
    ],
)
def test_each_scheme_becomes_bio(tmp_path, tags):
    lines = [f"{word}\t{tag}\n" for word, tag in zip(WORDS, tags.split(), strict=True)]
    (tmp_path / "a.conll").write_text("".join(lines))
    table = save(tmp_path / "a.csv", [{"text": " ".join(WORDS), "labels": tags}])
    for data in (tmp_path / "a.conll", table, [{"tokens": WORDS, "ner_tags": tags.split()}]):
        corpus = corpus_of(data)
        assert (corpus.labels, entities_of(corpus)) == (BIO, [NAMED])


def test_plain_tags_are_kinds_however_they_are_spelled():
    corpus = corpus_of([{"tokens": WORDS, "tags": ["NAME", "NAME", "O", "E-MAIL", "TYPE_B"]}])
    assert entities_of(corpus) == [[(0, 7, "NAME"), (11, 14, "E-MAIL"), (15, 19, "TYPE_B")]]


def test_a_data_sets_own_names_keep_their_order(tmp_path):
    names = ["B-PER", "I-PER", "O", "B-LOC"]
    features = {"ner_tags": {"feature": {"names": names}}}
    table = pa.table({"tokens": [WORDS], "ner_tags": [[0, 1, 0, 2, 3]]})
    stored = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(stored), tmp_path / "a.parquet")
    corpus = corpus_of(tmp_path / "a.parquet")
    assert (corpus.labels, entities_of(corpus)) == ([*names, "I-LOC"], [NAMED])


def test_the_held_out_file_gives_the_same_entities_again(tmp_path):
    data = [
        {"tokens": WORDS, "ner_tags": ["B-PER", "E-PER", "S-PER", "O", "S-LOC"]},
        {"text": "🙂 in New York", "entities": [[5, 13, "LOC"], [9, 13, "first name"]]},
        {"text": "nobody", "entities": []},
    ]
    first = corpus_of(data).training.examples
    (tmp_path / "a.jsonl").write_text("".join(as_json_lines(first)), "utf-8")
    again = corpus_of(tmp_path / "a.jsonl").training.examples
    assert [(e.texts, e.gold) for e in again] == [(e.texts, e.gold) for e in first]


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ([{"tokens": ["a", "b"], "tags": [0, 1]}], {}, "row 1: the tag 0 is a number.*--labels O,"),
        ([{"tokens": ["a", "b"], "tags": [0, 1]}], {"labels": ["A", "B"]}, "is a number"),
        ([{"tokens": ["a", "b"], "tags": ["0", "B-X"]}], {}, "the tag 0 is a number"),
        ([{"tokens": ["a", "b"], "tags": [0, 7]}], {"labels": BIO}, "there is no label 7"),
        ([{"tokens": ["a", "b"], "tags": ["O", "??"]}], {}, "is not a tag"),
        ([{"tokens": ["a", "b"], "tags": ["O", "O"]}], {}, "no row of data has an entity"),
        ([{"tokens": ["a", "b"], "tags": ["B-X"]}], {}, "2 words and 1 tags"),
        (rows(topic, 3), {}, "5 words and 1 tags"),
        (rows(tagged, 9), {"labels": ["ANIMAL"]}, "no label 'PLACE'. Labels: ANIMAL"),
        (
            rows(tagged, 9),
            {"held_out": [{"text": "a", "entities": [[0, 1, "X"]]}]},
            "held_out, row 1: there is no label 'X'",
        ),
        (rows(tagged, 9), {"multi_label": True}, "gives a word one tag"),
    ],
)
def test_refusals(train, out, data, options, words):
    with pytest.raises(BerthError, match=words):
        train(data, task=TASK, **options)
    assert not out.exists()


def targets_of(source, text, spans, **options):
    """For each window, the characters and the tag of each token that is learnt."""
    corpus = corpus_of([{"text": text, "entities": spans}], **options)
    dataset = TrainingSet(open_checkpoint(source), corpus, TrainOptions(task=TASK, **options))
    return [
        [
            (*offsets, corpus.labels[tag])
            for offsets, tag in zip(item.row.offsets.tolist(), item.targets["labels"], strict=True)
            if tag != -100
        ]
        for item in dataset.items
    ]


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("scheme", ["BI", "BIES", "I"])
def test_the_targets_decode_to_the_entities(tmp_path, family, scheme):
    """Serving, given a model that has learnt its targets, finds what was marked."""
    source = make_checkpoint(tmp_path, family, None, vocabulary_only=True, num_hidden_layers=1)
    text = "Zanzibar is far.\n\n" + "The old ferry left for New Quixote Bay, at dawn 🙂 " * 6
    places = [n for n in range(len(text)) if text.startswith("New", n)]
    spans = [(0, 8, "X"), *((start, start + 15, "X") for start in places)]
    marks = [{"start": a, "end": b, "label": kind, "text": text[a:b]} for a, b, kind in spans]
    options = TrainOptions(task=TASK, labels=["O", *(f"{m}-X" for m in scheme)], max_length=20)
    corpus = read_corpus([{"text": text, "entities": marks}], APART, options, {})
    dataset = TrainingSet(open_checkpoint(source), corpus, options)
    assert len(dataset) > 6
    targets = (torch.tensor(item.targets["labels"]).clamp(min=0) for item in dataset.items)
    logits = [torch.nn.functional.one_hot(t, len(corpus.labels)).float().numpy() for t in targets]
    found = dataset.featurizer.eval_item(corpus.training.examples[0]).result(logits)["entities"]
    assert [(entity["start"], entity["end"], entity["label"]) for entity in found] == spans


def test_only_a_words_first_token_begins_an_entity(base):
    [window] = targets_of(base, "cat Zanzibar cat", [[0, 3, "X"], [4, 12, "X"]])
    assert len(window) > 4
    assert [tag for *_, tag in window] == ["B-X", "B-X", *["I-X"] * (len(window) - 3), "O"]


def test_what_tags_cannot_say_is_counted(base, caplog):
    spans = [[4, 7, "B"], [0, 7, "A"], [9, 11, "B"]]
    [window] = targets_of(base, "the cat sat", spans)
    assert window == [(0, 3, "B-A"), (4, 7, "I-A"), (8, 11, "B-B")]
    assert "1 entities are left out, since they overlap a longer one" in caplog.text
    assert (
        "1 entities start or end inside a word, and are learnt as whole words: row 1" in caplog.text
    )


@pytest.mark.parametrize(
    ("task", "tags", "labels", "kept"),
    [
        (TASK, "B-place I-place O B-animal I-animal", None, True),
        (TASK, "O S-ANIMAL I-ANIMAL B-PLACE I-PLACE E-PLACE", None, True),
        (TASK, "O I-MISC I-ANIMAL I-PLACE", ["PLACE", "ANIMAL", "MISC"], True),
        (TASK, "O B-PER I-PER B-LOC I-LOC", None, False),
        ("classification", "O B-ANIMAL I-ANIMAL B-PLACE I-PLACE", None, False),
    ],
)
def test_a_head_is_kept_only_for_the_same_kinds(train, tmp_path, out, task, tags, labels, kept):
    names = dict(enumerate(tags.split()))
    source = make_checkpoint(tmp_path / "source", task=task, num_hidden_layers=1, id2label=names)
    report = train(
        rows(tagged, 20),
        source,
        task=TASK,
        labels=labels,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0),
    )
    old, new = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert torch.equal(old["classifier.weight"], new["classifier.weight"]) == kept
    assert not kept or report["labels"] == tags.split()
    assert sum(each["support"] for each in report["after"]["per_label"].values()) > 0


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_transformers_finds_the_same_entities(train, tmp_path, out, repo, family):
    source = make_checkpoint(tmp_path / "source", family, None, num_hidden_layers=1)
    report = train(rows(tagged, 160), source, task=TASK, epochs=5, name="mine")
    assert report["never_predicted"] == []
    text = "the cat was on blue sky"
    pipeline = transformers.pipeline("ner", str(out), aggregation_strategy="simple")
    with berth.load("mine", repo=repo) as model:
        [result] = model.predict([text])
    expected = [("ANIMAL", "cat"), ("PLACE", "blue sky")]
    assert [(entity["label"], entity["text"]) for entity in result["entities"]] == expected
    assert [
        (entity["entity_group"], entity["word"].strip()) for entity in pipeline(text)
    ] == expected


def test_a_kind_that_is_never_found_is_named(train, caplog):
    caplog.set_level(logging.WARNING)
    data = [*rows(tagged, 160), {"text": "the and", "entities": [[0, 3, "RARE"]]}]
    assert train(data, task=TASK, epochs=4)["never_predicted"] == ["RARE"]
    assert "never predicted 'RARE'" in caplog.text


def test_a_tagger_that_has_learnt_nothing_says_so(train, caplog):
    held_out = [{"text": "the and", "entities": [[1, 2, "ANIMAL"]]}]  # No word has these ends.
    assert train(rows(tagged, 20), task=TASK, held_out=held_out)["after"]["f1"] == 0
    assert "got no held-out entity right" in caplog.text


def test_a_tokenized_dataset_has_its_tags_padded(train, base):
    tokenizer, tags = transformers.AutoTokenizer.from_pretrained(base), ["O", "B-ANIMAL"]
    cat = tokenizer.convert_tokens_to_ids("cat")
    encoded = [tokenizer(" ".join(row["tokens"])) for row in rows(tagged, 100)]
    dataset = [{**e, "labels": [int(token == cat) for token in e["input_ids"]]} for e in encoded]
    held_out = [{"text": "it is the cat", "entities": [[10, 13, "ANIMAL"]]}]
    with pytest.raises(BerthError, match="labels must name the dataset's 0, 1"):
        train(dataset, task=TASK, held_out=held_out, labels=["ANIMAL"])
    assert train(dataset, task=TASK, held_out=held_out, labels=tags, epochs=5)["after"]["f1"] == 1
