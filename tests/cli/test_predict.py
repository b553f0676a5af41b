import csv
import errno
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from berth.cli.progress import showing_progress
from berth.errors import BerthError
from berth.files.journal import Journal
from berth.files.rows import FileRow
from berth.files.writing import OutputFile, spreadsheet_cell
from tests.support.commands import json_lines, rounded, write_json_lines
from tests.support.serving import BERTH, predictor, run_berth, wait_until

WORDS = ["key", "the cat sat on the mat", "rain", "blue sky", "a ferry left at dawn"]


def read_csv(name, **dialect):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def write_words(name="in.csv", count=600):
    Path(name).write_text("id,text\n" + "".join(f"{n:03},{WORDS[n % 5]}\n" for n in range(count)))


@pytest.mark.parametrize(
    ("name", "flags", "item", "options", "plain"),
    [
        ("topics", ["--top-k=1"], {"text": "a", "text_pair": "b"}, {"top_k": 1}, []),
        (
            "answers",
            [],
            {"question": "Where?", "context": "a mat"},
            {},
            ["answer", "start", "end", "confidence"],
        ),
        ("masks", ["--targets=key, mat"], {"text": "a [MASK]"}, {"targets": ["key", "mat"]}, []),
        ("entities", ["--aggregation=none"], {"text": "the cat"}, {"aggregation": "none"}, []),
        (
            "nli",
            ["--labels=a,b", "--multi-label"],
            {"text": "c"},
            {"labels": ["a", "b"], "multi_label": True},
            [],
        ),
        ("score", ["--query=a"], {"text": "the cat"}, {"query": "a"}, []),
        ("vectors", ["--dimensions=4"], {"text": "the cat"}, {"dimensions": 4}, []),
    ],
)
def test_each_task_adds_the_engines_result(command, engine, name, flags, item, options, plain):
    typed = [f"--{field.replace('_', '-')}={text}" for field, text in item.items()]
    [row] = json_lines(command("predict", name, *typed, *flags).stdout)
    [result] = predictor(engine, name)(item if len(item) > 1 else item["text"], **options)
    for column in plain:
        assert row.pop(f"pred_{column}") in rounded(list(result["answers"][0].values()))
    assert row.pop("pred_model_version") == f"{name}@1"
    assert row == rounded(item | {f"pred_{key}": value for key, value in result.items()})


def test_order_and_cells_are_kept(command, engine):
    write_words()
    assert command("predict", "score", "in.csv", "--output=out.tsv").exit_code == 0
    rows = read_csv("out.tsv", delimiter="\t")
    added = ["pred_score", "pred_truncated", "pred_error", "pred_model_version"]
    assert list(rows[0]) == ["id", "text", *added]
    assert [row["id"] for row in rows] == [f"{n:03}" for n in range(600)]
    scores = [result["score"] for result in predictor(engine, "score")(WORDS)]
    assert [float(row["pred_score"]) for row in rows] == rounded(scores * 120)
    assert sorted(os.listdir()) == ["in.csv", "out.tsv"]


def test_json_cells_stay_as_typed_and_later_columns_are_not_lost(command):
    first = '{"text": "é\u2028", "n": 1.10, "e": 1e-9, "deep": {"a": [null]}'
    Path("in.jsonl").write_text(first + '}\n{"Text": "b", "late": "NA"}\n', "utf-8")
    assert command("predict", "score", "in.jsonl").stdout.startswith(first)
    for name in ("out.jsonl", "out.json", "out.csv", "out.parquet"):
        command("predict", "score", "in.jsonl", "--output", name)
    assert Path("out.jsonl").read_text("utf-8").startswith(first)
    assert json.loads(Path("out.json").read_bytes())[1]["late"] == "NA"
    one, two = read_csv("out.csv")
    assert (one["n"], one["deep"], one["late"], two["late"]) == ("1.10", '{"a": [null]}', "", "NA")
    assert pq.read_table("out.parquet")["late"].to_pylist() == [None, "NA"]


@pytest.mark.parametrize(
    ("content", "flags", "cells"),
    [
        (
            "New\tB-LOC\nYork\tI-LOC\n",
            [],
            {"text": "New York", "tokens": ["New", "York"], "ner_tags": ["B-LOC", "I-LOC"]},
        ),
        ("__label__x New York\n", [], {"text": "New York", "label": ["x"]}),
        ("7,New York\n", ["--no-header", "--text-column=2"], {"1": "7", "2": "New York"}),
    ],
)
def test_the_model_does_not_read_the_labels(command, engine, content, flags, cells):
    Path("in.txt").write_text(content)
    [result] = predictor(engine, "score")("New York")
    [row] = json_lines(command("predict", "score", "in.txt", *flags).stdout)
    assert row.pop("pred_model_version") == "score@1"
    assert row == rounded(cells | {f"pred_{key}": value for key, value in result.items()})


def test_parquet_keeps_its_types(command):
    odd = {
        "n": pa.scalar(7, pa.int8()),
        "price": Decimal("1.50"),
        "day": date(2020, 1, 2),
        "at": pa.scalar(1, pa.timestamp("ns")),
        "raw": b"\xff",
    }
    table = pa.table({"text": WORDS * 220} | {k: pa.repeat(v, 1100) for k, v in odd.items()})
    table = table.replace_schema_metadata({"huggingface": "{}"})
    pq.write_table(table, "in.parquet", row_group_size=700)
    command("predict", "topics", "in.parquet", "--output=out.parquet")
    written = pq.read_table("out.parquet")
    assert written.select(table.column_names).equals(table)
    assert written.schema.metadata == table.schema.metadata
    labels = written["pred_label"].to_pylist()
    assert labels == labels[:5] * 220
    assert written["pred_scores"][0].as_py()[0]["label"] == labels[0]
    pq.write_table(table[:1], "in.parquet")
    [row] = json_lines(command("predict", "score", "in.parquet").stdout)
    assert [row[name] for name in odd] == [
        7,
        1.5,
        "2020-01-02",
        "1970-01-01 00:00:00.000000001",
        "/w==",
    ]


def test_a_column_of_mixed_kinds_becomes_text_in_parquet(command):
    cells = [(1, 1, {}), ("a", 2.5, {}), (2**70, None, {})]
    write_json_lines(Path("in.jsonl"), [{"text": "a", "x": x, "y": y, "z": z} for x, y, z in cells])
    command("predict", "score", "in.jsonl", "--output=out.parquet")
    written = pq.read_table("out.parquet", columns=["x", "y", "z"]).to_pydict()
    assert written == {"x": ["1", "a", str(2**70)], "y": [1, 2.5, None], "z": ["{}"] * 3}


def test_bad_rows_get_their_lines_and_the_rest_go_on(command):
    good = '{"text": "a [MASK]"}'
    lines = [good, "{oops", '{"text": null}', '{"text": "no mask"}', r'{"text": "\ud83d"}', good]
    Path("in.jsonl").write_text("\n".join(lines))
    outcome = command("predict", "masks", "in.jsonl")
    rows = json_lines(outcome.stdout)
    errors = [row.get("pred_error", "")[:24] for row in rows]
    assert errors == [
        "",
        "line 2: not JSON Lines, ",
        "line 3: text: Input shou",
        "line 4: the text has no ",
        "line 5: text: not valid ",
        "",
    ]
    assert (rows[4]["text"], rows[5]["pred_text"]) == ("\ud83d", rows[0]["pred_text"])
    assert outcome.exit_code == 3
    assert "in.jsonl, line 4: the text has no mask" in outcome.stderr
    assert outcome.stderr.endswith("4 of 6 rows failed.\n")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", " =1", "＝1", "-A1"])
def test_a_formula_stays_text(text):
    assert spreadsheet_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["007", "NA", "-5", "+1.5e3", "-1,5", "-", "a=b", ""])
def test_any_other_cell_stays_as_typed(text):
    assert spreadsheet_cell(text) == text


def test_headers_and_predictions_are_no_formulas_either(command):
    Path("in.csv").write_text("text,=A1\n=B1 [MASK],-3\n")
    command("predict", "masks", "in.csv", "--output=out.csv")
    [row] = read_csv("out.csv")
    assert (row["text"], row["'=A1"], row["pred_text"][:4]) == ("'=B1 [MASK]", "-3", "'=B1")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["in.csv", "--text=a"], "not both"),
        (["in.csv", "--resume"], "needs --output"),
        (["in.csv", "--output=in.csv"], "is the input file"),
        (["in.csv", "--output=out.xlsx"], "must end in one of"),
        (["in.csv", "--output=no/out.csv"], "there is no folder no"),
        (["in.csv", "--format=xml"], "--format must be"),
        (["in.csv", "--encoding=rot13"], "--encoding: there is no"),
        (["in.csv", "--stride=2"], "--stride does not apply to classification"),
        (["in.csv", "--top-k=0", "--output=out.csv"], "^--top-k: Input should be greater"),
        (
            ["in.csv", "--output=out.csv"],
            "already has a column pred_label. Choose another --prefix",
        ),
        (["--question=a"], "takes --text and optionally --text-pair"),
    ],
    ids=str,
)
def test_a_mistake_is_named_and_leaves_nothing(command, arguments, words):
    Path("in.csv").write_text("text,pred_label\na,b\n")
    with pytest.raises(BerthError, match=words):
        command("predict", "topics", *arguments)
    assert os.listdir() == ["in.csv"]


@pytest.mark.parametrize("at_row", [0, 2999])
def test_an_input_that_is_rewritten_publishes_nothing(command, monkeypatch, at_row):
    write_words(count=3000)
    append = Journal.append

    def rewriting(self, *entry):
        if self.rows == at_row:
            Path("in.csv").write_text(Path("in.csv").read_text().replace("key", "keys"))
        append(self, *entry)

    monkeypatch.setattr(Journal, "append", rewriting)
    with pytest.raises(BerthError, match=r"in\.csv changed while it was being read"):
        command("predict", "score", "in.csv", "--output=out.csv")
    assert not Path("out.csv").exists()


def test_the_output_may_not_be_standard_input(tiny_repo, tmp_path):
    (path := tmp_path / "f.csv").write_text("text\na\n")
    with path.open() as file:
        done = run_berth("predict", "score", "--repo", tiny_repo, "--output", path, stdin=file)
    assert (done.returncode, path.read_text()) == (1, "text\na\n")
    assert "--output is the input file" in done.stderr


def test_files_joined_in_a_pipe_give_only_their_rows(tiny_repo):
    done = run_berth("predict", "score", "--repo", tiny_repo, input="id,text\n1,a\ntext,id\nb,2\n")
    assert [(row["id"], row["text"]) for row in json_lines(done.stdout)] == [("1", "a"), ("2", "b")]


@pytest.fixture
def interrupted(command, monkeypatch):
    """A run of 600 rows that stopped after 300, the first of which was bad."""
    write_words()
    Path("in.csv").write_text(Path("in.csv").read_text().replace("000,key", "000,key," + "x"))
    append = Journal.append

    def append_300(self, *entry):
        if self.rows == 300:
            raise KeyboardInterrupt
        append(self, *entry)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", append_300)
        assert command("predict", "score", "in.csv", "--output=out.csv").exit_code == 130
    assert sorted(os.listdir()) == ["in.csv", "out.csv.partial"]
    return Path("out.csv.partial")


def test_resume_runs_only_the_rest(command, interrupted):
    # A marked row shows that it was not run again, and a torn line that it was.
    marked = interrupted.read_text().replace('"pred_truncated": false', '"pred_truncated": 0', 1)
    interrupted.write_text(marked[:-10])
    outcome = command("predict", "score", "in.csv", "--output=out.csv", "--resume")
    rows = read_csv("out.csv")
    assert [row["id"] for row in rows] == [f"{n:03}" for n in range(600)]
    assert [row["pred_truncated"] for row in rows] == ["", "0", *["false"] * 598]
    assert outcome.exit_code == 3
    assert not interrupted.exists()


def test_resume_refuses_any_other_run(command, interrupted):
    before = interrupted.read_bytes()
    for model, flags, words in [
        ("score", [], "holds an unfinished run"),
        ("stars", ["--resume"], "the same model"),
        ("score", ["--resume", "--overflow=window"], "the same options"),
        ("score", ["--resume", "--text-column=id"], "the same options"),
    ]:
        with pytest.raises(BerthError, match=words):
            command("predict", model, "in.csv", "--output=out.csv", *flags)
    write_words(count=601)
    with pytest.raises(BerthError, match="the same input"):
        command("predict", "score", "in.csv", "--output=out.csv", "--resume")
    assert interrupted.read_bytes() == before


@pytest.fixture
def unfinished(command, tiny_repo, repo, monkeypatch):
    """A run that stopped at its very end, and a way to resume it on a changed manifest."""

    def unfinished(name):
        shutil.copytree(tiny_repo / name, repo / name)
        write_words(count=3)
        arguments = ["predict", name, "in.csv", "--output=out.jsonl", "--resume", f"--repo={repo}"]
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
            assert command(*arguments).exit_code == 130

        def resume(**changes):
            manifest = json.loads((tiny_repo / name / "1/manifest.json").read_text())
            (repo / name / "1/manifest.json").write_text(json.dumps(manifest | changes))
            return command(*arguments)

        return resume

    return unfinished


def test_resume_refuses_a_model_that_would_answer_otherwise(unfinished):
    resume = unfinished("vectors")
    for changes in (
        {"vectors": {"prompts": {"query": "q: "}, "default_prompt": "query"}},
        {"tokenizing": {"truncation_side": "left"}},
        {"special_tokens": {"pad_id": 0, "mask_id": 7}},
    ):
        with pytest.raises(BerthError, match="the same model"):
            resume(**changes)
    assert resume(created=1, source={"id": "moved", "revision": "a"}).exit_code == 0


def test_a_full_disk_at_the_end_keeps_the_old_output_and_the_work(command, monkeypatch):
    def fill_up(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_words(count=3)
    Path("out.csv").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match=r"No space.*out\.csv"):
            command("predict", "score", "in.csv", "--output=out.csv")
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["in.csv", "out.csv", "out.csv.partial"]
    command("predict", "score", "in.csv", "--output=out.csv", "--resume")
    assert len(read_csv("out.csv")) == 3


@pytest.mark.parametrize("texts", [["a"], ["a", "x", "c"]])
def test_an_input_with_no_checksum_is_checked_row_by_row(tmp_path, texts):
    with closing(Journal(tmp_path / "journal", {}, resume=False)) as journal:
        for text in "ab":
            journal.append({"text": text}, {})
    rows = (FileRow("", {"text": text}) for text in texts)
    journal = Journal(tmp_path / "journal", {}, resume=True)
    with closing(journal), pytest.raises(BerthError, match="the same input"):
        list(journal.replay(rows))


def test_two_runs_cannot_share_an_output_and_a_strangers_file_is_kept(tmp_path):
    def writing():
        return OutputFile(tmp_path / "out.csv", None).writing({}, resume=True, last=["error"])

    with writing(), pytest.raises(BerthError, match="another run is writing"), writing():
        pass
    (tmp_path / "out.csv.partial").write_text("mine")
    with pytest.raises(BerthError, match="in the way"), writing():
        pass
    assert (tmp_path / "out.csv.partial").read_text() == "mine"


@pytest.fixture
def piped(tiny_repo, tmp_path):
    """A real process, on a pipe that stays open."""
    started = []

    def piped(*flags, lines, **streams):
        # A shell's background job ignores SIGINT, and its children inherit that.
        command = ["env", "--default-signal=INT", *BERTH]
        arguments = [*command, "predict", "score", f"--repo={tiny_repo}", *flags]
        streams = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        process = subprocess.Popen(arguments, cwd=tmp_path, bufsize=0, **streams)
        started.append(process)
        process.stdin.write("".join(f"{line}\n" for line in lines).encode())
        return process

    yield piped
    for process in started:
        with process:
            process.kill()


def test_a_run_survives_signals_and_a_full_disk(piped, tmp_path, tiny_repo):
    lines, journal = [f"row {n}" for n in range(40)], tmp_path / "out.csv.partial"
    flags = ["--output=out.csv", "--resume"]
    for count, number in enumerate((signal.SIGINT, signal.SIGTERM, signal.SIGKILL), 1):
        process = piped(*flags, lines=lines[:count])
        wait_until(lambda n=count: journal.exists() and journal.read_text().count("\n") > n)
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
        assert b"Traceback" not in process.stderr.read()
        assert os.listdir(tmp_path) == [journal.name]

    def resume(lines, **options):
        arguments = ["predict", "score", f"--repo={tiny_repo}", *flags]
        return run_berth(*arguments, input="\n".join(lines), cwd=tmp_path, **options)

    full = resume(lines, command=["prlimit", f"--fsize={journal.stat().st_size + 500}", *BERTH])
    assert full.stderr.endswith("carries on.\nError: File too large: out.csv.partial\n")
    assert os.listdir(tmp_path) == [journal.name]
    assert resume(lines).returncode == 0
    assert [row["text"] for row in read_csv(tmp_path / "out.csv")] == lines


def test_a_bad_byte_late_in_a_pipe_loses_no_finished_row(piped, tmp_path):
    process, journal = piped("--output=out.csv", lines=["first"]), tmp_path / "out.csv.partial"
    wait_until(lambda: journal.exists() and "first" in journal.read_text())
    process.stdin.write(b"caf\xe9\n")
    assert process.wait(60) == 1
    assert b"not UTF-8 on line 2" in process.stderr.read()
    process = piped("--output=out.csv", "--resume", lines=["first", "café"])
    process.stdin.close()
    assert process.wait(60) == 0
    assert [row["text"] for row in read_csv(tmp_path / "out.csv")] == ["first", "café"]


def test_a_pipe_is_answered_as_it_comes_and_may_be_closed(piped):
    process = piped(lines=["first"], stdout=subprocess.PIPE)
    assert json.loads(process.stdout.readline())["text"] == "first"
    process.stdout.close()
    process.stdin.write(b"second\n")
    assert process.wait(60) == 128 + signal.SIGPIPE
    assert re.fullmatch(rb"(Using .*\n)?Loaded score@1 .*\n", process.stderr.read())


def test_a_terminal_gets_a_bar_that_knows_the_total(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with showing_progress("in.csv", iter("abc")):
        assert "0/3" in capsys.readouterr().err


def test_a_log_gets_lines_of_progress(command, monkeypatch, caplog):
    monkeypatch.setattr("berth.cli.progress._SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("INFO", "berth.cli.progress")
    write_words(count=3)
    assert len(json_lines(command("predict", "score", "in.csv").stdout)) == 3
    assert re.fullmatch(r"in.csv: 3 of 3 rows, [\d.]+ a second, 0:00:00 left", caplog.messages[-1])
    command("predict", "score", "--text=a")
    assert re.fullmatch(r"the command: 1 rows, [\d.]+ a second", caplog.messages[-1])


def test_a_source_is_named_with_its_revision(command, checkpoints, tmp_path):
    shutil.copytree(checkpoints["topics"], "mine")
    outcome = command("predict", "./mine", "--text=a", f"--cache-dir={tmp_path}/cache")
    [row] = json_lines(outcome.stdout)
    assert re.fullmatch(r"\./mine@[0-9a-f]{12}", row["pred_model_version"])


def test_a_terminal_gets_words_and_no_control_codes(piped):
    ours, theirs = pty.openpty()
    process = piped(lines=["red \x1b[31m"], stdout=theirs)
    process.stdin.close()
    assert process.wait(60) == 0
    assert os.read(ours, 1000).startswith(b"red \\x1b[31m\r\n  score: ")
    os.close(ours), os.close(theirs)
