"""CoNLL, fastText, doccano and Label Studio, in the shapes that those tools write."""

import csv
import io
import json

import pytest

from berth.errors import BerthError
from berth.evaluation.examples import read_examples
from berth.evaluation.labels import Labels
from berth.evaluation.scorers import scorer_for
from berth.exporter.checks.sample import load_sample
from berth.files.columns import SINGLES, Columns
from berth.files.formats import detect_format
from berth.files.reading import DataFile, read_rows

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTENCES = [
    [("Text", "O"), ("Ann", "B-PER"), ('"', "O"), (",", "O")],
    [("#", "O"), ("1", "O")],
    [("New", "B-LOC"), ("York", "I-LOC")],
]
ENTITIES = [('Text Ann " ,', [(5, 8, "PER")]), ("# 1", []), ("New York", [(0, 8, "LOC")])]
NAMES = ["good", "bad", "C#"]
CLASSES = [("Fine, warm", ["good"]), ('A "dull" one', ["C#", "bad"]), ("So so", [])]


@pytest.fixture
def saved(tmp_path):
    def saved(name, content, **options):
        (tmp_path / name).write_bytes(content.encode())
        return DataFile(tmp_path / name, **options)

    return saved


def texts(file, **given):
    return [
        row.fault or row.values["text"] for row in read_rows(file, Columns(SINGLES, given=given))
    ]


def entities(file, **given):
    examples = read_examples(file, scorer_for("token_classification", Labels(TAGS)), given)
    return [e.fault or (e.texts["text"], e.gold.entities) for e in examples]


def classes(file, **given):
    examples = read_examples(file, scorer_for("classification", Labels(NAMES), True), given)
    return [e.fault or (e.texts["text"], sorted(e.gold)) for e in examples]


def conll(form, before="", between="\n"):
    return between.join(
        before + "".join(form.format(w=w, t=t, n=n) + "\n" for n, (w, t) in enumerate(words, 1))
        for words in SENTENCES
    )


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def result(control, **value):
    return {"from_name": control, "to_name": "text", "value": value}


def task(text, *results, **more):
    annotation = {"id": 1, "result": list(results), "was_cancelled": False}
    return {"id": 1, "annotations": [annotation], "data": {"text": text}, "predictions": []} | more


def regions(text, spans):
    return [{"start": a, "end": b, "text": text[a:b], "labels": [kind]} for a, b, kind in spans]


FLAT = {"annotator": 1, "annotation_id": 1, "lead_time": 2.5}
TASKS = [task(t, *(result("ner", **r) for r in regions(t, spans))) for t, spans in ENTITIES]
TAGGED = {
    "tabs.txt": conll("{w}\t{t}"),
    "tabs.tsv": conll("{w}\t{t}"),
    "spaces": conll("{w} {t}"),
    "header.txt": "word\ttag\n" + conll("{w}\t{t}"),
    "header.conll": "Token POS NER\n\n" + conll("{w} NN {t}"),
    "windows.conll": "\ufeff" + conll("{w}\t{t}\t", between="\t\n\n").replace("\n", "\r\n"),
    "aligned.bio": conll("{w:8} {t} ").rstrip(),
    "eng.testb": conll("{w} NNP B-NP {t}", before="-DOCSTART- -X- -X- O\n\n"),
    "label-studio.conll": "-DOCSTART- -X- O\n" + conll("{w} -X- _ {t}"),
    "comments.txt": conll("{w} _ _ {t}", before="# id 7\tdomain=en\n# sent_id = 1\n"),
    "doccano.jsonl": json_lines({"text": t, "label": s, "Comments": []} for t, s in ENTITIES),
    "relations.jsonl": json_lines(
        {
            "text": text,
            "entities": [
                {"id": 1, "label": k, "start_offset": a, "end_offset": b} for a, b, k in s
            ],
            "relations": [],
        }
        for text, s in ENTITIES
    ),
    "tasks.json": json.dumps(TASKS),
    "tasks.jsonl": json_lines(TASKS),
    "min.json": json.dumps(
        [{"text": t, **({"label": regions(t, s)} if s else {}), **FLAT} for t, s in ENTITIES],
        indent=2,
    ),
    "flat.csv": table(
        [
            [*FLAT, "label", "text"],
            *([*FLAT.values(), json.dumps(regions(t, s)) if s else "", t] for t, s in ENTITIES),
        ]
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_sentences_and_their_entities(saved, name):
    file = saved(name, TAGGED[name])
    assert entities(file) == ENTITIES
    assert texts(file) == [text for text, _ in ENTITIES]


@pytest.mark.parametrize(
    ("form", "given", "words"),
    [
        ("{n}\t{w}\t{t}\tO", {"text": "2", "label": "3"}, "holds numbers"),
        ("{t}\t{w}", {"text": "2", "label": "1"}, "holds tags"),
    ],
)
def test_conll_in_another_order_needs_its_columns(saved, form, given, words):
    file = saved("rows.txt", conll(form))
    with pytest.raises(BerthError, match=f"{words}.*--text-column"):
        texts(file)
    with pytest.raises(BerthError, match="the columns are 1 to"):
        texts(file, text="9")
    assert entities(file, **given) == ENTITIES


def test_conll_u_has_each_word_once(saved):
    lines = ["1-2\tzum", "1\tzu", "2\tdem", "3\tHaus"]
    content = "# text = zum Haus\n" + "".join(line + "\t_" * 8 + "\n" for line in lines)
    assert texts(saved("a.conllu", content), text="2") == ["zu dem Haus"]


def test_a_word_with_no_tag_spoils_only_its_sentence(saved):
    first, bad, last = entities(saved("a.conll", conll("{w} {t}").replace("1 O", "1")))
    assert (first, last) == (ENTITIES[0], ENTITIES[2])
    assert bad == "this file has 2 columns, but this line has 1"


@pytest.mark.parametrize(
    "lines",
    [
        ["Blood type O"],
        ["I took the U-Bahn", "She sent an E-Mail"],
        ["# Notes", "Plan O", "It rained all day"],
        ["O dia", "O mar", "O sol"],
        ["How does __label__x work?", "It marks a class."],
        ["a fine film\tO", "a dull film\tO"],
        ["E-mail\tMy order never came", "E-mail\tGreat", "Phone\tRude"],
        ["__label__x marks a class", "It rained", "So so"],
    ],
    ids=str,
)
def test_plain_lines_stay_plain(saved, lines):
    assert texts(saved("rows.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("channel", ["E-mail", "O"])
def test_a_table_whose_cells_look_like_tags_is_a_table(saved, channel):
    file = saved("a.tsv", "channel\tmessage\n" + f"{channel}\tLate\n" * 6 + "Phone\tRude\n")
    assert texts(file, text="message") == ["Late"] * 6 + ["Rude"]
    with pytest.raises(BerthError, match="Its columns: 'channel', 'message'"):
        texts(file)


def test_a_header_may_have_a_name_that_looks_like_a_tag(saved):
    assert texts(saved("rows", "text\tE-mail\nLate\ta@b.c\n")) == ["Late"]


def test_only_the_first_line_of_conll_may_be_a_header(saved):
    assert texts(saved("a.conll", "word\tO\nword\ttag\n")) == ["word word"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_fasttext_label_never_takes_a_word_with_it(saved, name):
    content = "__label__pos,good film\n__label__neg,dull\n"
    with pytest.raises(BerthError, match=r"'__label__pos,good' may be one label.*--no-header"):
        texts(saved(name, content))
    assert texts(saved(name, content, has_header=False), text="2") == ["good film", "dull"]


def labelled(text, names):
    return " ".join([*(f"__label__{name}" for name in names), text])


def choices(names):
    return names[0] if len(names) == 1 else {"choices": names}


CLASSIFIED = {
    "cooking.train": "".join(labelled(*row) + "\n" for row in CLASSES),
    "windows.txt": "\ufeff\r\n" + "".join(labelled(*row) + "\r\n" for row in CLASSES),
    "last.txt": "".join(f"{text}\t{labelled('', names)}\n" for text, names in CLASSES),
    "flair.csv": "".join(f"{labelled('', names)}\t{text}\n" for text, names in CLASSES),
    "doccano.txt": table([labelled(*row) + " __comment__sure?"] for row in CLASSES),
    "doccano.json": json.dumps([{"id": 1, "text": t, "label": names} for t, names in CLASSES]),
    "doccano.csv": table([["text", "label"], *([t, "#".join(names)] for t, names in CLASSES)]),
    "bars.csv": table([["text", "labels"], *([t, "|".join(names)] for t, names in CLASSES)]),
    "tasks.json": json.dumps(
        [task(t, *[result("topic", choices=names)] * bool(names)) for t, names in CLASSES]
    ),
    "min.json": json.dumps(
        [{"text": t, **({"label": choices(n)} if n else {}), **FLAT} for t, n in CLASSES]
    ),
}


@pytest.mark.parametrize("name", CLASSIFIED)
def test_texts_and_their_classes(saved, name):
    file = saved(name, CLASSIFIED[name])
    assert classes(file) == CLASSES
    assert texts(file) == [text for text, _ in CLASSES]


def test_a_row_of_many_labels_is_no_header(saved):
    names = ["toxic", "obscene", "insult", "threat"]
    file = saved("rows.csv", f"text,labels\nawful,{'|'.join(names)}\n")
    [example] = read_examples(file, scorer_for("classification", Labels(names), True))
    assert (example.texts, example.gold) == ({"text": "awful"}, set(names))


def test_a_task_is_gold_only_with_one_answer(saved):
    good, bad = ({"result": [result("topic", choices=[name])]} for name in ("good", "bad"))
    annotations = [
        [good, good, bad | {"was_cancelled": True}],
        [bad, good | {"ground_truth": True}],
        [good, bad],
        [],
        [good | {"was_cancelled": True}],
    ]
    # Neither a label that was imported nor a prediction is an annotation.
    extras = {"data": {"text": "a", "label": "bad"}, "predictions": [bad]}
    file = saved("a.json", json.dumps([extras | {"annotations": each} for each in annotations]))
    agreed, chosen, disputed, *unlabelled = classes(file)
    assert agreed == chosen == ("a", ["good"])
    assert "annotations differ" in disputed
    assert unlabelled == ["the task has no annotation, or was skipped"] * 2
    assert texts(file) == ["a"] * 5


def test_one_of_several_controls_is_chosen_by_name(saved):
    mood, [region] = result("mood", choices=["good"]), regions(*ENTITIES[2])
    relation = {"type": "relation", "from_id": "a", "to_id": "b"}
    tasks = [task("a", mood), task("New York", mood, result("ner", **region), relation)]
    file = saved("a.json", json.dumps(tasks))
    assert entities(file, label="ner") == [("a", []), ENTITIES[2]]
    assert classes(file, label="mood") == [("a", ["good"]), ("New York", ["good"])]
    for given in ({}, {"label": "nre"}):
        with pytest.raises(BerthError, match=r"'mood', 'ner'\. Choose one with --label-column"):
            entities(file, **given)


@pytest.mark.parametrize(
    ("name", "value", "gold"),
    [
        ("regression", {"rating": 4}, 4),
        ("question_answering", regions("a key", [(2, 5, "Answer")])[0], [("key", 2)]),
    ],
)
def test_ratings_and_answers(saved, name, value, gold):
    data = {"text": "a key", "question": "What?", "context": "a key"}
    file = saved("a.json", json.dumps([task("", result("mine", **value), data=data)]))
    assert [example.gold for example in read_examples(file, scorer_for(name))] == [gold]


def test_export_validates_on_the_texts_alone(saved, engine):
    def ids(name, content):
        sample = load_sample(engine.catalog.find("topics").task, saved(name, content).path)
        return [encoded.rows[0].ids.tolist() for encoded in sample.judging]

    lines = [f"the {'key ' * count}sat" for count in range(10)]
    expected = ids("plain.txt", "\n".join(lines))
    assert ids("a.txt", "".join(f"__label__x {line}\n" for line in lines)) == expected
    assert ids("b.txt", "".join(f"{line} \n".replace(" ", "\tO\n") for line in lines)) == expected
    assert ids("c.json", json.dumps([task(line) for line in lines])) == expected


@pytest.mark.parametrize("line", ["Send me an E-mail", "# 1 in the charts", "is __label__x a word"])
def test_a_pipes_first_text_is_answered_before_the_next_is_read(line):
    pieces = iter([f"{line}\n", "unread"])
    format, _ = detect_format(pieces, None, Columns(SINGLES), has_header=True, is_pipe=True)
    assert (format, next(pieces)) == ("lines", "unread")
