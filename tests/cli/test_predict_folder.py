"""`berth predict` on many files: what is read, what is skipped, and what is never kept or lost."""

import csv
import errno
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from berth.errors import BerthError
from berth.files.folders import Input
from berth.files.journal import Journal
from berth.library.output_folder import Output, OutputFolder
from tests.support.commands import json_lines, rounded
from tests.support.serving import predictor


def write(name, content="text\nthe cat\nrain\n"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def read(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def outputs(folder="out"):
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(str(path) for path in found if path.parts[0] != ".berth-predict")


@pytest.fixture
def scored(monkeypatch):
    """The text of each row that a run answers. A row that reads `stop` interrupts one run."""
    texts, append, stops = [], Journal.append, ["stop"]

    def noting(self, cells, added):
        if cells["text"] in stops:
            stops.clear()
            raise KeyboardInterrupt
        texts.append(cells["text"])
        append(self, cells, added)

    monkeypatch.setattr(Journal, "append", noting)
    return texts


@pytest.fixture
def predict(command, scored):
    """Scores the folder `in`, and gives the texts that were answered."""

    def predict(*flags, model="score", status=0):
        scored.clear()
        assert command("predict", model, "in", "--output=out", *flags).exit_code == status
        return list(scored)

    write("in/a.csv", "text\na1\na2\n")
    write("in/b.csv", "text\nb1\n")
    return predict


def test_each_input_gets_an_output_of_its_name(command, engine):
    write("in/a.csv")
    write("in/day=2/a.csv", "id;text\n7;blue sky\n")
    write("in/notes.txt", "blue sky\n")
    write("more.jsonl", '{"text": "blue sky"}\n')
    pq.write_table(pa.table({"text": ["blue sky"], "n": pa.array([1], pa.int8())}), "in/c.parquet")
    outcome = command("predict", "score", "in", "more.jsonl", "./more.jsonl", "--output=new/out")
    assert "has 6 rows in 5 files, scored by score@1. This run wrote 5." in outcome.stderr
    os.chdir("new/out")
    assert outputs(".") == ["a.csv", "c.parquet", "day=2/a.csv", "more.jsonl", "notes.txt.jsonl"]
    table = pq.read_table("c.parquet")
    assert table["n"].type == pa.int8()
    rows = [*read("day=2/a.csv"), *table.to_pylist()]
    rows += json_lines(Path("more.jsonl").read_text() + Path("notes.txt.jsonl").read_text())
    [result] = predictor(engine, "score")("blue sky")
    found = [(float(row["pred_score"]), row["pred_model_version"]) for row in rows]
    assert found == [(rounded(result["score"]), "score@1")] * 4


@pytest.mark.parametrize("output", ["out", "out.v2/", "there.csv"])
def test_one_file_may_go_to_a_folder(command, output):
    write("a.csv")
    os.mkdir("there.csv")
    command("predict", "score", "a.csv", "--output", output)
    assert outputs(output) == ["a.csv"]


def test_what_is_no_input_is_passed_over(predict, caplog):
    hidden = [".a.csv", ".git/a.csv"]
    named = ["README.md", "_temporary/a.csv", "c.csv.partial", "part-0", "~$a.csv"]
    for name in hidden + named:
        write(f"in/{name}", "text\nother\n")
    assert predict() == ["a1", "a2", "b1"]
    assert all(f"in/{name.partition('/')[0]}'" in caplog.text for name in named)
    os.symlink(".", "in/circle")
    os.remove("in/README.md")
    predict("--format=csv")
    assert outputs() == ["a.csv", "b.csv", "part-0.jsonl"]


def test_outputs_inside_the_input_folder_are_never_read(command):
    write("in/a.csv")
    for inputs, output in [("in", "in/v1"), ("in", "in/v1"), ("in/a.csv in/v1", "in/v1")]:
        assert command("predict", "score", *inputs.split(), "--output", output).exit_code == 0
    assert command("predict", "score", "in", "--output=in/v2").exit_code == 0
    assert outputs("in/v1") == outputs("in/v2") == ["a.csv"]


def test_a_second_run_scores_only_what_has_changed(predict, monkeypatch):
    predict()
    with monkeypatch.context() as patch:
        patch.setattr("berth.library.pending.Runner", None)  # The model is not even loaded.
        os.utime("in/a.csv", (1, 1))
        assert predict() == predict("--resume", "--threads=2") == []
    before = os.stat("in/b.csv")
    write("in/b.csv", "text\nb2\n")
    os.utime("in/b.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    write("in/c.csv", "text\nc1\n")
    assert predict() == ["b2", "c1"]
    os.remove("out/a.csv")
    assert predict() == ["a1", "a2"]
    assert [row["text"] for row in read("out/b.csv")] == ["b2"]


def test_other_options_and_versions_score_everything_again(predict, tiny_repo, repo, monkeypatch):
    shutil.copytree(tiny_repo / "score", repo / "score")
    everything, own = predict(f"--repo={repo}"), f"--repo={repo}"
    assert predict(own, "--overflow=truncate") == predict(own, "--prefix=x") == everything
    assert predict(own) == everything
    shutil.copytree(repo / "score/1", repo / "score/2")
    assert predict(own, model="score@2") == everything
    assert read("out/b.csv")[0]["pred_model_version"] == "score@2"
    shutil.rmtree(repo / "score/2")
    shutil.copytree(tiny_repo / "stars/1", repo / "score/2")
    assert predict(own, model="score@2") == everything
    monkeypatch.setattr("berth.cli.predict_folder.__version__", "99")
    assert predict(own, model="score@2") == everything


def test_an_interrupted_run_goes_on_inside_its_file(predict):
    write("in/b.csv", "text\nb1\nstop\nb3\n")
    assert predict(status=130) == ["a1", "a2", "b1"]
    assert outputs() == ["a.csv"]
    assert predict() == ["stop", "b3"]
    assert [row["text"] for row in read("out/b.csv")] == ["b1", "stop", "b3"]


def test_the_unfinished_rows_of_another_run_are_dropped(predict):
    write("in/b.csv", "text\nb1\nstop\n")
    predict(status=130)
    assert predict(model="stars") == ["a1", "a2", "b1", "stop"]


def test_a_stopped_run_leaves_no_output_of_the_old_version(predict):
    predict()
    write("in/a2.csv", "text\nstop\n")
    predict(model="stars", status=130)
    assert outputs() == ["a.csv"]
    assert read("out/a.csv")[0]["pred_model_version"] == "stars@1"


def test_a_mistaken_flag_loses_no_output(predict):
    predict()
    with pytest.raises(BerthError, match="no file could be scored"):
        predict("--text-column=typo")
    assert outputs() == []
    assert predict() == []
    assert outputs() == ["a.csv", "b.csv"]


def test_a_run_that_is_stopped_after_its_record_is_finished(predict, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Output, "_put_in_place", stop)
        predict(status=130)
    assert predict() == ["b1"]
    assert outputs() == ["a.csv", "b.csv"]


def test_bad_files_are_named_and_the_rest_go_on(predict, caplog):
    predict()
    Path("in/a.csv").write_bytes(b"text\ncaf\xe9\n")
    causes = {
        "a.csv": "not UTF-8",
        "book.xlsx": "Berth does not read .xlsx",
        "columns.csv": "no column",
        "empty.csv": "has no rows",
        "gone.csv": "not a plain file",
        "pipe.csv": "not a plain file",
        "scored.csv": "already has a column pred_score",
    }
    write("in/book.xlsx")
    write("in/columns.csv", "x,y\n1,2\n")
    write("in/empty.csv", "")
    os.symlink("nowhere", "in/gone.csv")
    os.mkfifo("in/pipe.csv")
    write("in/scored.csv", "text,pred_score\na,1\n")
    write("in/z.csv", "text\nz1\n")
    assert predict(status=3) == ["z1"]
    assert outputs() == ["b.csv", "z.csv"]
    for name, cause in causes.items():
        assert any(m.startswith(f"Error: in/{name}") and cause in m for m in caplog.messages)


def test_bad_rows_count_in_every_run(predict, command):
    write("in/b.csv", "id,text\n1,b1\n2,b2,more\n")
    predict(status=3)
    outcome = command("predict", "score", "in", "--output=out")
    assert (outcome.exit_code, outcome.stderr.splitlines()[-1]) == (3, "1 of 4 rows failed.")
    assert "This run wrote 0." in outcome.stderr


def test_a_full_disk_stops_the_run(predict, monkeypatch, scored):
    def fill_up(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match="No space"):
            predict()
    assert (scored, outputs()) == (["a1", "a2"], [])
    assert predict() == ["b1"]


def test_a_users_own_file_and_edits_are_never_replaced(predict, caplog):
    predict()
    write("out/a.csv", "corrected")
    write("out/c.csv", "mine")
    write("in/c.csv")
    assert predict(model="stars", status=3) == ["b1"]
    assert [Path(f"out/{name}.csv").read_text() for name in "ac"] == ["corrected", "mine"]
    assert "out/a.csv has changed since Berth wrote it" in caplog.text
    assert "out/c.csv is in the way" in caplog.text


def test_another_input_of_the_same_name_does_not_replace_an_output(predict, command, caplog):
    predict()
    write("other/a.csv")
    with pytest.raises(BerthError, match="no file could be scored"):
        command("predict", "score", "other", "--output=out")
    assert f"out/a.csv is the output of {Path.cwd()}/in/a.csv" in caplog.text
    os.rename("in", "moved")
    assert "This run wrote 0." in command("predict", "score", "moved", "--output=out").stderr


def test_an_output_whose_input_is_gone_is_named(predict, caplog):
    predict()
    os.remove("in/b.csv")
    predict()
    assert outputs() == ["a.csv", "b.csv"]
    assert "not from this run" in caplog.text
    assert "'out/b.csv'" in caplog.text


def test_runs_share_a_folder_but_not_an_output(predict, caplog):
    with OutputFolder(Path("out"), {}).claim(Input(Path("in/a.csv"), Path("a.csv"))):
        assert predict(status=3) == ["b1"]
    assert "another run is writing out/a.csv" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in", "need --output FOLDER"),
        ("in/a.csv other/A.csv", "need --output FOLDER"),
        ("in --output=all.csv", "give a folder, not all.csv"),
        ("in - --output=out", "standard input cannot"),
        ("in --output=in/", "--output is the input folder"),
        ("in/a.csv --output=in", "in/a.csv is an input, and an output too"),
        ("in other --output=out", "in/a.csv and other/A.csv would both be written to out/"),
        ("lines --output=out", "would both be written to out/a.txt.jsonl"),
        ("in missing.csv --output=out", "missing.csv does not exist"),
        ("notes --output=out", "no data file in 'notes'. --format reads"),
        ("in --output=notes/a.md", "is not a folder"),
        ("in --output=out --encoding=none", "--encoding: there is no"),
        ("in --output=out --top-k=1", "--top-k does not apply"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(command, arguments, words):
    for name in ("in/a.csv", "other/A.csv", "notes/a.md", "lines/a.txt", "lines/a.txt.jsonl"):
        write(name)
    before = sorted(Path().rglob("*"))
    with pytest.raises(BerthError, match=words):
        command("predict", "score", *arguments.split())
    assert sorted(Path().rglob("*")) == before


def test_an_output_that_is_set_aside_is_named_and_no_other_input_replaces_it(command, caplog):
    write("jan/data.csv")
    write("feb/data.csv", "text\nsnow\n")
    assert command("predict", "score", "jan", "--output=out").exit_code == 0
    before = read("out/data.csv")
    with pytest.raises(BerthError, match="no file could be scored"):
        command("predict", "score", "jan", "--output=out", "--text-column=typo")
    assert "not yet replaced, are kept as 'out/.berth-predict/" in caplog.text
    with pytest.raises(BerthError, match="no file could be scored"):
        command("predict", "score", "feb", "--output=out")
    assert "is the output of" in caplog.text
    assert command("predict", "score", "jan", "--output=out").exit_code == 0
    assert read("out/data.csv") == before


def test_an_input_folder_is_not_taken_for_the_output_folder(command):
    write("jan/a.csv")
    write("feb/b.csv")
    with pytest.raises(BerthError, match="--output is the input folder"):
        command("predict", "score", "jan", "feb", "--output=feb")
    assert outputs("feb") == ["b.csv"]
