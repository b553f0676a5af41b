"""Reading capture files: while they grow, by the folder, and after a person has corrected them."""

import csv
import json
import logging

import pytest

from berth.errors import BerthError
from berth.evaluation.labelled_file import LabelledFile
from berth.evaluation.labels import Labels
from berth.evaluation.scorers import scorer_for
from berth.files.columns import SINGLES, Columns
from berth.files.reading import DataFile, read_rows
from berth.files.rows import InputChangedError
from berth.repository.manifest import sha256
from tests.support.commands import write_json_lines

FIRST, SECOND = (f"capture-2026010{day}T000000.000000Z.jsonl" for day in "12")


def row(text="a", label="good", model_label="good", reason="sample", **more):
    own = {"model": "tickets", "version": 3, "captured_at": "2026-01-01T00:00:00Z", "options": {}}
    labels = {"label": label, "model_label": model_label, "reasons": [reason]}
    return {"text": text, **labels, **own, **more}


def texts(file):
    file.check()
    return [r.fault or r.values["text"] for r in read_rows(file, Columns(SINGLES))]


def labelled(path, task="classification", names=("good", "bad"), **columns):
    return LabelledFile(DataFile(path), scorer_for(task, Labels(names)), columns)


@pytest.mark.parametrize("written", [0, 1, 11, -2])
def test_a_growing_file_is_read_as_far_as_it_had_whole_lines(tmp_path, written):
    path = write_json_lines(tmp_path / FIRST, [row("one"), row("two")])
    line = json.dumps(row("é"), ensure_ascii=False).encode() + b"\n"
    with path.open("ab", buffering=0) as server:
        server.write(line[:written])
        file, digest = DataFile(path), sha256(path)
        assert texts(file) == ["one", "two"]
        server.write(line[written:])
    assert texts(file) == ["one", "two"]
    assert file.captured.digest() == digest
    assert texts(DataFile(path)) == ["one", "two", "é"]


def test_an_editors_marks_and_line_ends_lose_no_row(tmp_path):
    lines = "\r\n".join(json.dumps(row(text), ensure_ascii=False) for text in "aé")
    (path := tmp_path / FIRST).write_text(lines, "utf-8-sig")
    assert texts(DataFile(path)) == texts(DataFile(tmp_path)) == ["a", "é"]
    for encoding in ("utf-16", "cp1252"):
        path.write_text(lines, encoding)
        assert texts(DataFile(path, encoding=encoding)) == ["a", "é"]
        with pytest.raises(BerthError, match="not UTF-8"):
            texts(DataFile(path))


def test_a_file_that_was_saved_again_in_another_layout_is_read(tmp_path):
    rows, path = [row("a"), row("b")], tmp_path / FIRST
    for text in (json.dumps(rows, indent=1), "\r".join(map(json.dumps, rows))):
        path.write_text(text)
        assert texts(DataFile(path)) == ["a", "b"]


def test_a_last_line_that_a_person_broke_is_not_passed_over_in_silence(tmp_path, caplog):
    (path := tmp_path / FIRST).write_text(json.dumps(row()) + '\n{"text": "b", "label": bad}')
    assert texts(DataFile(path)) == ["a"]
    assert f"Line 2 of {FIRST} is incomplete" in caplog.text


def test_a_file_that_is_deleted_meanwhile_stops_the_run(tmp_path):
    for name in (FIRST, SECOND):
        write_json_lines(tmp_path / name, [row()])
    rows = read_rows(DataFile(tmp_path), Columns(SINGLES))
    next(rows)
    (tmp_path / SECOND).unlink()
    with pytest.raises(InputChangedError):
        list(rows)


def test_a_folder_is_read_whole_if_it_holds_one_task_of_one_model(tmp_path):
    (folder := tmp_path / "tickets/classification").mkdir(parents=True)
    for name in (SECOND, FIRST, "corrected.jsonl", ".swap.jsonl"):
        write_json_lines(folder / name, [row(name)])
    for path in (folder, folder.parent, tmp_path):
        assert texts(DataFile(path)) == [FIRST, SECOND, "corrected.jsonl"]
    assert [example.place for example in labelled(folder)][1] == f"line 1 of {SECOND}"
    (other := tmp_path / "tickets/zero_shot").mkdir()
    write_json_lines(other / FIRST, [row()])
    with pytest.raises(BerthError, match=f"several models or tasks.*: {folder}, {other}"):
        DataFile(folder.parent).check()


@pytest.mark.parametrize("name", [FIRST, "copy.jsonl", "sheet.csv"])
def test_a_persons_labels_count_and_are_told_from_the_models(tmp_path, caplog, name):
    rows = [
        row(label=None, reason="unsure"),
        row(),
        row(label="bad"),
        row(reason="unsure"),  # The person agrees with the guess.
        row(label=None),
        row(reason="shadow"),
    ]
    path = write_json_lines(tmp_path / name, rows)
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(each.values() for each in rows)])
    examples = labelled(path)
    assert [example.gold for example in examples] == ["good", "bad", "good", "good"]
    assert examples.counts == {"unlabelled": 2, "model_labelled": 2}
    examples.report()
    assert "2 of the 4 labels are the answers of tickets@3" in caplog.text
    assert "In 1 of them, the model was unsure, and nobody has filled in the label" in caplog.text


def test_another_column_can_be_the_label(tmp_path):
    rows = [row(mine="good"), row(label=None, reason="unsure", mine="bad")]
    path = write_json_lines(tmp_path / FIRST, rows)
    mine, guesses = labelled(path, label="mine"), labelled(path, label="model_label")
    assert ([e.gold for e in mine], mine.counts) == (["good", "bad"], {})
    assert ([e.gold for e in guesses], guesses.counts) == (["good"] * 2, {"model_labelled": 2})


def test_a_file_with_no_label_says_why(tmp_path):
    path = write_json_lines(tmp_path / FIRST, [row(label=None, reason="unsure")])
    with pytest.raises(BerthError, match=r"no row of .* has a label.*the model was unsure"):
        labelled(path)
    write_json_lines(path, [row(label=None, model_label=None)])
    with pytest.raises(BerthError, match="result, such as a vector, is not a label"):
        labelled(path, "token_classification", ["O", "B-LOC"])


def test_the_options_of_the_requests_are_named(tmp_path, caplog):
    rows = [row(options={"threshold": 0.9}), row(options={"flag": ["bad"]})]
    with caplog.at_level(logging.INFO, "berth"):
        texts(DataFile(write_json_lines(tmp_path / FIRST, rows)))
    assert "answered with the options threshold, flag." in caplog.text
