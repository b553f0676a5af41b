"""Gold data in each of its forms, and metrics against the libraries that define them."""

import json
import random
import re

import pytest
from pytest import approx
from scipy import stats
from seqeval import metrics as seqeval
from seqeval import scheme as schemes
from seqeval.metrics.sequence_labeling import get_entities
from sklearn import metrics as sklearn

from berth.errors import BerthError
from berth.evaluation.answers import Answer
from berth.evaluation.examples import read_examples
from berth.evaluation.labels import Labels
from berth.evaluation.scorers import scorer_for
from berth.files.reading import DataFile

NAMES = ["News", "Sport", "Weather"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture
def read(tmp_path):
    def read(record, task, names=(), multi_label=False, numbered=()):
        (tmp_path / "rows.jsonl").write_text(json.dumps(record))
        scorer = scorer_for(task, Labels(names, numbered), multi_label)
        [example] = read_examples(DataFile(tmp_path / "rows.jsonl"), scorer)
        return example

    return read


@pytest.mark.parametrize(
    ("cell", "names", "numbered", "expected"),
    [
        *((cell, NAMES, (), "Sport") for cell in (" sport ", 1, "1", 1.0, "1.0", True, "TRUE")),
        *((cell, NAMES, (), "Sport") for cell in (["sport"], "['Sport']", {"choices": ["Sport"]})),
        ("[a]", ["a", "[a]"], (), "[a]"),
        (0, NAMES, ["weather", "news"], "Weather"),
        (1, ["1", "2", "3"], (), "1"),
        ("2.0", ["1", "2", "3"], (), "2"),
        (1, ["1", "2", "3"], ["1", "2", "3"], "2"),
        (False, ["true", "false"], (), "false"),
        ("A", ["a", "A"], (), "A"),
        (-1, (), (), "-1"),
        (1, (), ["bad", "good"], "good"),
    ],
)
def test_a_label_is_a_name_or_a_number(read, cell, names, numbered, expected):
    example = read({"text": "a", "Label": cell}, "classification", names, numbered=numbered)
    assert (example.texts, example.gold) == ({"text": "a"}, expected)


@pytest.mark.parametrize(
    "labels",
    [
        *({"labels": cell} for cell in (["news", "Weather"], [0, 2], [1, 0, 1], [1.0, 0.0, 1.0])),
        *({"label": cell} for cell in ("news; weather", "0,2", "['News', 'Weather']", "[1, 0, 1]")),
        *({"label": cell} for cell in ("News#Weather", '{"choices": ["News", "Weather"]}')),
        {"news": 1, "sport": "0", "weather": "true"},
    ],
    ids=str,
)
def test_many_labels_in_any_form(read, labels):
    assert read({"text": "a", **labels}, "classification", NAMES, True).gold == {"News", "Weather"}


@pytest.mark.parametrize(("cell", "number"), [(" -1.5e1", -15), ("4,75", 4.75), ("0,125", 0.125)])
def test_a_score_may_be_text(read, cell, number):
    assert read({"text": "a", "score": cell}, "regression").gold == number


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[1]", [("[1]", None)]),
        (["a", "b"], [("a", None), ("b", None)]),
        ([{"text": "a", "answer_start": 0}], [("a", 0)]),
        ({"text": ["a", "b"], "answer_start": [0, 2]}, [("a", 0), ("b", 2)]),
        ("{'text': ['b'], 'answer_start': [2]}", [("b", 2)]),
        *((none, []) for none in ("", "[]", {"text": [], "answer_start": []})),
    ],
)
def test_answers_in_any_form(read, cell, expected):
    record = {"question": "q", "context": "a b [1]", "answers": cell}
    assert read(record, "question_answering").gold == expected


@pytest.mark.parametrize(
    "record",
    [
        {"tokens": ["Ann", "Lee", "in", "Oslo"], "ner_tags": [1, 2, 0, 3]},
        {"tokens": "['Ann', 'Lee', 'in', 'Oslo']", "ner_tags": "[1 2 0 3]"},
        {"words": ["Ann", "Lee", "in", "Oslo"], "tags": ["B-PER", "E-PER", "O", "S-LOC"]},
        {"words": ["Ann", "Lee", "in", "Oslo"], "tags": ["PER-B", "PER-I", "o", "B_loc"]},
        {"text": "Ann Lee in Oslo", "labels": "PER PER O LOC"},
        {"text": "Ann Lee in Oslo", "label": [[0, 8, "PER"], [11, 15, "LOC"]]},
        {
            "text": "Ann Lee in Oslo",
            "entities": [
                {"start": 11, "end": 15, "label": "LOC"},
                {"start": 0, "end": 7, "label": "PER"},
            ],
        },
    ],
)
def test_entities_as_tags_or_spans(read, record):
    example = read(record, "token_classification", TAGS)
    assert example.texts == {"text": "Ann Lee in Oslo"}
    assert example.gold.entities == [(0, 7, "PER"), (11, 15, "LOC")]


@pytest.mark.parametrize(
    ("task", "names", "record", "words"),
    [
        (
            "classification",
            NAMES,
            {"label": "art"},
            "no label 'art'. Labels: News, Sport, Weather, or 0 to 2",
        ),
        ("classification", NAMES, {"label": -1}, "no label -1"),
        ("classification", NAMES, {"label": 0.5}, "no label 0.5"),
        ("classification", ["1", "2"], {"label": 0}, "no label 0"),
        ("classification", NAMES, {"label": " "}, "the label is empty"),
        ("classification", NAMES, {}, "no column for the label"),
        ("many", ["a", "b"], {"label": [0, 1]}, "may mean one label or both"),
        ("many", NAMES, {"label": [1, 0, 0, 0]}, "does not match the labels"),
        ("many", NAMES, {"label": "['News' 'Sport']"}, "printed numpy array"),
        ("regression", (), {"score": "1,250"}, "thousands or decimals"),
        ("regression", (), {"text": "Total", "text_pair": "", "score": 9}, "a total"),
        ("regression", (), {"score": "1e" + "9" * 30}, "not a number"),
        ("regression", (), {"score": 10**400}, "not a number"),
        ("regression", (), {"score": "NaN"}, "not a number"),
        ("regression", (), {"score": 1, "label": 1}, "could be label or score"),
        ("embedding", (), {"score": 1}, "no column for the text pair"),
        ("token_classification", TAGS, {"tags": ["O", "O"]}, "1 words and 2 tags"),
        ("token_classification", (), {"tags": [0]}, "--label-names"),
        ("token_classification", TAGS, {"spans": [[0, 9, "PER"]]}, "covers no word"),
        ("token_classification", TAGS, {"spans": [{"start": 0}]}, "needs a start, an end"),
        ("token_classification", TAGS, {"label": "positive"}, "'positive' is not a tag"),
        ("token_classification", TAGS, {"label": "E-mail"}, "'E-mail' is not a tag"),
        ("token_classification", TAGS, {"labels": ["B-movie"]}, "'B-movie' is not a tag"),
        ("token_classification", TAGS, {"label": "1"}, "neither a list of tags"),
        ("token_classification", TAGS, {"text": "a b", "labels": ["news", "art"]}, "not a tag"),
        ("token_classification", TAGS, {"text": "a b", "tags": "NNP VBZ"}, "'NNP' is not a tag"),
        ("token_classification", TAGS, {"text": "a b", "tags": "O _"}, "'_' is not a tag"),
        ("token_classification", TAGS, {"text": "a b", "spans": '[{"start": 0'}, "not a tag"),
        (
            "token_classification",
            TAGS,
            {"spans": [{"start": 0, "end": 1, "text": "b", "labels": ["PER"]}]},
            "where the text has 'a'",
        ),
        ("classification", NAMES, {"label": []}, "the label is empty"),
        ("classification", NAMES, {"label": ["News", "Sport"]}, "it needs --multi-label"),
        ("token_classification", TAGS, {"spans": [{"at": 0.5}]}, '{"at": 0.5} lacks one'),
        ("token_classification", TAGS, {"spans": {"PER": 0.5}}, '{"PER": 0.5} is neither'),
        ("classification", NAMES, {"cats": {"News": 0.5}}, '{"News": 0.5} is not one label'),
        ("classification", NAMES, {"text": [0.5], "label": 0}, "string, not [0.5]"),
        ("classification", NAMES, {"label": 0, "gold_label": 1}, "could be label or gold_label"),
        ("token_classification", TAGS, {"text": "🙂東京大学", "label": [[2, 4, "LOC"]]}, "emoji"),
        (
            "token_classification",
            TAGS,
            {"text": "Oslo", "spans": [{"start": 0, "end": 3, "text": "Oslo", "type": "LOC"}]},
            "where the text has 'Osl'",
        ),
        ("question_answering", (), {"question": "q", "context": "c", "answer": "N/A"}, "empty the"),
        ("fill_mask", (), {"text": "a [MASK]"}, "no label that says"),
    ],
)
def test_gold_that_is_unclear_is_never_guessed(read, task, names, record, words):
    with pytest.raises(BerthError, match=f"line 1: .*{re.escape(words)}"):
        read({"text": "a"} | record, task.replace("many", "classification"), names, task == "many")


def test_one_label_against_scikit_learn():
    rng = random.Random(0)
    gold, found = rng.choices(NAMES[:2], k=50), rng.choices(NAMES, k=50)
    results = [{"label": label, "confidence": 1} for label in found]
    ours = scorer_for("classification", Labels([*NAMES, "Unused"])).score(
        zip(gold, results, strict=True)
    )
    assert ours["accuracy"] == approx(sklearn.accuracy_score(gold, found))
    assert ours["macro_f1"] == approx(sklearn.f1_score(gold, found, average="macro"))
    matrix = [list(row.values()) for row in ours["confusion"].values()]
    assert matrix == sklearn.confusion_matrix(gold, found).tolist()


def test_a_model_with_one_output_says_yes_from_a_half(read):
    results = [{"label": "spam", "confidence": confidence} for confidence in (0.9, 0.1)]
    gold = [read({"text": "a", "label": n}, "classification", ["spam"]).gold for n in (1, 0)]
    scorer = scorer_for("classification", Labels(["spam"]))
    assert scorer.score(zip(gold, results, strict=True))["accuracy"] == 1


def test_many_labels_against_scikit_learn():
    rng = random.Random(0)
    gold, found = ([rng.sample(NAMES, rng.randrange(3)) for _ in range(50)] for _ in range(2))
    pairs = [(frozenset(a), {"labels": b, "scores": []}) for a, b in zip(gold, found, strict=True)]
    ours = scorer_for("classification", Labels(NAMES), multi_label=True).score(pairs)
    tables = [[[name in row for name in NAMES] for row in rows] for rows in (gold, found)]
    for average in ("micro", "macro"):
        assert ours[f"{average}_f1"] == approx(sklearn.f1_score(*tables, average=average))
    theirs = zip(*sklearn.precision_recall_fscore_support(*tables), strict=True)
    assert [tuple(rates.values()) for rates in ours["per_label"].values()] == list(
        map(approx, theirs)
    )


def test_correlations_against_scipy():
    rng = random.Random(0)
    gold = [rng.randrange(5) for _ in range(50)]
    found = [round(number + rng.gauss(0, 2), 1) for number in gold]
    score = scorer_for("regression").score
    assert score(zip(gold, ({"score": number} for number in found), strict=True)) == approx(
        {"pearson": stats.pearsonr(gold, found)[0], "spearman": stats.spearmanr(gold, found)[0]}
    )
    assert score((number, {"score": 1}) for number in gold) == {"pearson": None, "spearman": None}


@pytest.mark.parametrize(
    ("gold", "found", "exact", "f1"),
    [
        (["a mat", "The Key!"], ["key"], 1, 1),
        (["under the old mat"], ["mat mat"], 0, 0.4),
        ([], [], 1, 1),
        ([], ["key"], 0, 0),
        (["key"], [], 0, 0),
    ],
)
def test_exact_match_and_f1(gold, found, exact, f1):
    pair = [Answer(text, None) for text in gold], {"answers": [{"text": text} for text in found]}
    assert scorer_for("question_answering").score([pair]) == approx(
        {"exact_match": exact, "f1": f1}
    )


def test_entity_f1_against_seqeval():
    rng, scorer = random.Random(0), scorer_for("token_classification", Labels(TAGS))
    gold, found = ([rng.choices(TAGS, k=8) for _ in range(50)] for _ in range(2))
    pairs = []
    for right, tags in zip(gold, found, strict=True):
        # Each starts inside its first word, which tags cannot tell from the whole word.
        entities = [
            {"label": label, "start": 3 * first + 1, "end": 3 * last + 2, "confidence": 1}
            for label, first, last in get_entities(tags)
        ]
        pairs.append((scorer.read({"text": ["ab"] * 8, "label": right})[1], {"entities": entities}))
    ours = scorer.score(pairs)
    for name in ("f1", "precision", "recall"):
        assert ours[name] == approx(getattr(seqeval, f"{name}_score")(gold, found))


# The marks of a lone word, and of the first, middle and last of several.
SCHEMES = {
    "IO": ("IIII", None),
    "IOB1": ("IIII", schemes.IOB1),
    "BIO": ("BBII", schemes.IOB2),
    "BIOES": ("SBIE", schemes.IOBES),
    "BILOU": ("UBIL", schemes.BILOU),
    "BMES": ("SBME", None),
    "BMEWO": ("WBME", None),
}


@pytest.mark.parametrize("model_tags", [TAGS, ["O", "PER", "LOC"], None], ids=str)
@pytest.mark.parametrize("name", SCHEMES)
def test_every_tag_scheme_gives_the_entities_that_were_written(name, model_tags):
    rng, ((lone, first, middle, last), scheme) = random.Random(0), SCHEMES[name]
    own = ["O", *(f"{m}-{k}" for m in {lone, first, middle, last} for k in ("PER", "LOC"))]
    scorer = scorer_for("token_classification", Labels(model_tags or own))
    for _ in range(60):
        tags, written = [], []
        for kind in rng.choices(["PER", "LOC", "O"], k=rng.randint(1, 4)):
            count, touches = rng.randint(1, 3), bool(tags) and tags[-1][2:] == kind
            if kind == "O" or (touches and name == "IO"):
                tags.append("O")
                continue
            marks = [lone] if count == 1 else [first, *[middle] * (count - 2), last]
            marks[0] = "B" if touches and name == "IOB1" else marks[0]
            written.append((kind, len(tags), len(tags) + count))
            tags += [f"{mark}-{kind}" for mark in marks]
        _, gold = scorer.read({"text": ["a"] * len(tags), "label": tags})
        assert [(e.label, e.start // 2, e.end // 2 + 1) for e in gold.entities] == written
        if scheme:
            [theirs] = schemes.Entities([tags], scheme).entities
            assert [(e.tag, e.start, e.end) for e in theirs] == written


@pytest.mark.parametrize(
    "record",
    [
        {"tokens": ["John", "Smith"], "tags": ["PERSON", "PERSON"]},
        {"tokens": "['John', 'Smith']", "tags": "['PERSON', 'PERSON']"},
        {"text": "John Smith", "tags": "B-PERSON I-PERSON"},
    ],
)
def test_a_row_may_have_only_tags_that_the_model_lacks(read, record):
    assert read(record, "token_classification", TAGS).gold.entities == [(0, 10, "PERSON")]


def test_a_kind_that_the_model_lacks_is_missed():
    scorer = scorer_for("token_classification", Labels(TAGS))
    _, gold = scorer.read({"text": "a b c", "label": "MISC O B-PER"})
    found = [{"start": 2, "end": 3, "label": "O"}, {"start": 4, "end": 5, "label": "PER"}]
    found = [entity | {"confidence": 1} for entity in found]
    metrics = scorer.score([(gold, {"entities": found})])
    assert (metrics["precision"], metrics["recall"]) == (1, 0.5)


@pytest.mark.parametrize(
    "mark",
    [
        [7, 11, "LOC"],
        [9, 13, "LOC"],
        {"start_offset": 9, "end_offset": 13, "label": "LOC"},
        {"start_offset": 7, "end_offset": 11, "label": "loc"},
        {"start": 9, "end": 13, "text": "Oslo", "labels": ["LOC"]},
        {"start": 7, "end": 11, "text": "Oslo", "labels": ["LOC"]},
    ],
    ids=str,
)
def test_a_place_may_count_an_emoji_as_one_or_as_two(read, mark):
    example = read({"text": "🙂🙂 see Oslo today", "label": [mark]}, "token_classification", TAGS)
    assert example.gold.entities == [(7, 11, "LOC")]
