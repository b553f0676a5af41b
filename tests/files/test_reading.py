import csv
import io
import json
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.errors import BerthError
from berth.files.columns import QUESTIONS, Columns, text_layouts
from berth.files.reading import DataFile, read_rows

PAIR = text_layouts(["text", "text_pair"])
TEXTS = ["a fine, warm film", 'he said "no"; twice', "two\nlines", "007", "NA", "très 図書館 🙂"]
RECORDS = [{"id": f"00{number}", "text": text} for number, text in enumerate(TEXTS)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", layouts=PAIR, given=(), **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(DataFile(path, **options), Columns(layouts, given=dict(given))))

    return read


def as_csv(records=RECORDS, **dialect):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, records[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def as_lines(records=RECORDS, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def as_parquet(records=RECORDS):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=4)
    return buffer.getvalue()


SAVED = {
    "clean.csv": as_csv(),
    "UPPER.CSV": as_csv(),
    "bom.csv": "\ufeff" + as_csv(lineterminator="\r\n"),
    "mac.csv": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(delimiter=";"),
    "hint.csv": "sep=;\n" + as_csv(delimiter=";"),
    "pipes.csv": as_csv(delimiter="|"),
    "title.csv": "Reviews, all of them\nExported,today\n,\n" + as_csv(),
    "padded-title.csv": "Reviews,\nMarch,\n" + as_csv(),
    "blank.csv": "\n" + as_csv().replace("\n001", "\n\n,\n  \n001") + "\n\n",
    "trailing.csv": as_csv([record | {"": ""} for record in RECORDS]),
    "unended.csv": as_csv().rstrip(),
    "tabs.tsv": as_csv(delimiter="\t"),
    "commas.tsv": as_csv(),
    "excel.txt": as_csv(delimiter="\t"),
    "nameless-csv": as_csv(),
    "rows.jsonl": as_lines(),
    "windows.jsonl": "\ufeff" + as_lines(end="\r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + as_lines([record]) for record in RECORDS),
    "lines.json": as_lines(),
    "nameless-jsonl": as_lines(),
    "list.json": json.dumps(RECORDS),
    "list.jsonl": "\n" + json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=2),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "rows.parquet": as_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, name):
    rows = read(SAVED[name], name)
    assert [(row.cells, row.fault) for row in rows] == [(record, None) for record in RECORDS]
    assert [row.values for row in rows] == [{"text": text} for text in TEXTS]


@given(
    st.lists(st.text(',;\t|"\n\r aé\u2028', max_size=6), min_size=1, max_size=5),
    st.sampled_from(",;|"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter):
    records = [{"text": text, "id": "1"} for text in texts]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(
        as_csv(records, delimiter=delimiter, lineterminator="\r\n"), "utf-8", newline=""
    )
    assert [row.cells for row in read_rows(DataFile(path), Columns(PAIR))] == records


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_the_first_line_with_the_needed_columns_is_the_header(read, name):
    rows = read("text,kind\nfirst,a\nText,question\nlast,c\n", name)
    assert [row.values["text"] for row in rows] == ["first", "Text", "last"]


@pytest.mark.parametrize(
    ("content", "column", "rows"),
    [
        ("message,type\nhello there,text\nlook at this,image\n", "message", 2),
        ("review,topic\ngreat film,\nsmall font,text\nawful,plot\n", "review", 3),
        ("review,kind\nfirst,a\nText,question\nlast,c\n", "review", 3),
        ("review\nfirst\ntext\nlast\n", "review", 3),
        ("message,type\n\nhello,text\n\nlook,image\n", "message", 2),
        ('message,type\n"hello\n\nthere",text\nlook,image\n', "message", 2),
        ("Report,2024\nExported by,bob\ntext,label\ngood,1\n", "text", 1),
        ("Customer reviews\nMarch 2024\ntext\ngood\n", "text", 1),
    ],
)
def test_a_flag_settles_which_of_two_lines_is_the_header(read, content, column, rows):
    with pytest.raises(BerthError, match=r"line 1 \(.* For line \d, give --text-column [Tt]ext\."):
        read(content)
    assert [row.fault for row in read(content, given={"text": column})] == [None] * rows


@pytest.mark.parametrize("content", ["good,0\nbad,1\nfine,0\n", "good,1\nbad,0\n"])
def test_a_numbered_column_does_not_make_a_row_the_header(read, content):
    with pytest.raises(BerthError, match=r"[aA]dd --no-header"):
        read(content, given={"text": "1"})


@pytest.mark.parametrize(("header", "name"), [("0,1", "1"), ("id,2024", "2024")])
def test_a_number_may_be_a_columns_name(read, header, name):
    assert [row.values for row in read(f"{header}\n7,a\n", given={"text": name})] == [{"text": "a"}]


@pytest.mark.parametrize(
    "second",
    ["id,text\n2,b\n", '\ufeff"id","text"\r\n2,b\r\n', "Text,ID\nb,2\n", "text,x,id\nb,y,2\n"],
)
def test_joined_files_are_each_read_by_their_own_header(read, caplog, second):
    rows = read("id,text\n1,a\n" + second)
    assert [(row.values["text"], row.fault) for row in rows] == [("a", None), ("b", None)]
    assert "Line 3 is another header" in caplog.text


def test_a_lone_columns_second_header_is_not_scored(read):
    first, second, last = read("text\na\ntext\nb\n")
    assert (first.fault, last.fault) == (None, None)
    assert second.fault.startswith("a second header")


def test_joined_conll_files_lose_their_headers(read):
    rows = read("word tag\nAnn B-PER\n\nword tag\nOslo B-LOC\n", "a.conll")
    assert [row.values["text"] for row in rows] == ["Ann", "Oslo"]


def test_a_table_with_unknown_columns_is_not_taken_for_plain_lines(read):
    with pytest.raises(BerthError, match=r"'id', 'review'\. Give --format lines, or --text-column"):
        read("id,review\n1,good\n", "rows")
    assert read("id,review\n1,good\n", "rows", given={"text": "review"})[0].values["text"] == "good"
    assert len(read("Well, yes\nNo\n", "rows")) == 2


@pytest.mark.parametrize(
    "new", ["text\n" + "new\n" * 9000, "", "\xe9" * 40000], ids=["other", "empty", "not UTF-8"]
)
def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, new):
    path = tmp_path / "rows.csv"
    path.write_text("text\n" + "older\n" * 9000)
    rows = read_rows(DataFile(path), Columns(PAIR))
    next(rows)
    path.write_text(new, "cp1252")
    with pytest.raises(BerthError, match=r"rows\.csv changed while it was being read"):
        list(rows)


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_with_no_header_the_columns_are_numbered(read, name, delimiter):
    content = as_csv(delimiter=delimiter).partition("\n")[2]
    rows = read(content, name, given={"text": "2"}, has_header=False)
    assert [row.cells for row in rows] == [{"1": r["id"], "2": r["text"]} for r in RECORDS]
    assert [(row.values["text"], row.fault) for row in rows] == [(text, None) for text in TEXTS]


@pytest.mark.parametrize(
    ("content", "given", "texts"),
    [
        ('text\n"a, b"\nc; d\n', {}, ["text", "a, b", "c; d"]),
        ("a; b\nc\nd\n", {}, ["a; b", "c", "d"]),
        (
            "fine, really;1\nbad;0\nso, so, so;1\n",
            {"text": "1"},
            ["fine, really", "bad", "so, so, so"],
        ),
        ("1\ta, b\n0\tc, d\n", {"text": "2"}, ["a, b", "c, d"]),
        ("awful,toxic|insult\nfine,a|b\n", {"text": "1"}, ["awful", "fine"]),
    ],
)
def test_with_no_header_a_text_keeps_its_punctuation(read, content, given, texts):
    assert [row.values["text"] for row in read(content, given=given, has_header=False)] == texts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "a,1\n", "Its columns: '1', '2'. Choose one with --text-column"),
        ("a.csv", "a;1,5\nb;2,5\n", "can be split at ',' or at ';'"),
        ("a.jsonl", '{"text": "a"}', "--no-header is for CSV and TSV"),
    ],
)
def test_with_no_header_nothing_is_guessed(read, name, content, words):
    with pytest.raises(BerthError, match=words):
        read(content, name, has_header=False)


@pytest.mark.parametrize(
    ("name", "content", "given", "words"),
    [
        ("a.txt", "Text\nmore\n", {}, "The first line is read as a header"),
        ("a.csv", "Reviews\nid,text\n1,a\n", {}, "The header is on line 2"),
    ],
)
def test_a_line_that_may_be_a_row_is_not_dropped_in_silence(
    read, caplog, name, content, given, words
):
    read(content, name, given=given)
    assert words in caplog.text


def test_a_row_whose_first_cell_is_named_data_is_still_a_row(read):
    assert read('{"data": [{"text": "b"}], "text": "a"}\n', "rows")[0].values == {"text": "a"}


def test_plain_lines_keep_their_commas_and_brackets(read):
    rows = read('[MASK] is, "well"\r\n\r\n {x} \u2028y\n', "rows.txt")
    assert [(row.place, row.cells["text"]) for row in rows] == [
        ("line 1", '[MASK] is, "well"'),
        ("line 3", " {x} \u2028y"),
    ]
    assert read("text\na\n", "rows.csv", format="lines")[0].cells == {"text": "text"}


def test_a_space_after_each_comma_is_no_part_of_a_cell(read):
    assert read('id, text\n1, "a, b"\n')[0].cells == {"id": "1", "text": "a, b"}


def test_stray_quotes_in_tsv_are_characters(read):
    texts = ['"Hello," he said', '"never closed', "plain", 'closed"', 'a 5" nail']
    rows = read("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "glue.tsv")
    assert [(row.values["text"], row.fault) for row in rows] == [(text, None) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "place", "words"),
    [
        (
            "a.csv",
            'id,text\n1,"a\nb"\n2,x,y\n3,c\n',
            "line 4",
            "header has 2 cells, but this row has 3",
        ),
        ("a.csv", "id,text\n1,a\n2\n3,c\n", "line 3", "header has 2 cells, but this row has 1"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "line 3", "quoted cell does not end"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,"c"\n', "line 3", "quoted cell does not end"),
        ("a.jsonl", '{"text":"a"}\n\n{"text":\n{"text":"c"}', "line 3", "not JSON Lines"),
        ("a.jsonl", '{"text":"a"}\n{"body":"b"}\n{"text":"c"}', "line 2", "Its columns: 'body'"),
        (
            "a.jsonl",
            f'{{"text":"a"}}\n{{"x":{"[" * 200}{"]" * 200}}}\n{{"text":"c"}}',
            "line 2",
            "deeper",
        ),
        ("a.json", '["a", 5, {"text": "c"}]', "row 2", "neither an object nor a string"),
    ],
)
def test_a_bad_row_has_its_place_and_spoils_no_other(read, name, content, place, words):
    first, bad, last = read(content, name)
    assert (first.fault, last.fault, last.values) == (None, None, {"text": "c"})
    assert bad.place == place
    assert words in bad.fault


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "id;review\n1;a\n", "Its columns: 'id', 'review'. Choose one with --text-column"),
        ("a.csv", "Text,TEXT\na,b\n", "'Text', 'TEXT' could each be the text"),
        ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
        ("a.csv", "sentence,premise,hypothesis\na,b,c\n", "sentence or premise with hypothesis"),
        ("a.csv", "sentence1\na\n", "no column for the text"),
        ("a.csv", "text\na\n".encode("utf-16"), "not UTF-8"),
        ("a.txt", "some words\n".encode("utf-16"), "not UTF-8 on line 1"),
        ("a.csv", b"id,text\r\n1,a\r\n2,caf\xe9\r\n", r"not UTF-8 on line 3, at '2,caf\xe9'"),
        pytest.param("a.txt", b"a b c\n" * 9000 + b"\xe9t\xe9", "on line 9001", id="late byte"),
        ("a.txt", "some words\n".encode("utf-16-le"), "line 1 has a NUL byte"),
        ("a.csv", "text\na\n".encode("utf-16-be"), "--encoding"),
        ("a.csv", b"text\ncaf\xe9\n", "--encoding"),
        ("a.csv", "good film,1\nbad film,0\n", "add --no-header"),
        ("a.json", '[{"text": "a"}, {"text": ', "not valid JSON after row 1"),
        ("a.json", b'[{"text": "caf\xe9"}]', "not UTF-8"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "not in SQuAD's shape"),
        ("a.json", '["a", ' + "[" * 500, "deeper than the limit"),
        ("a.jsonl", '{"body": "a"}', "line 1: no column for the text"),
        ("a.parquet", "text\na\n", "cannot be read as Parquet"),
        ("a.xlsx", "PK", "does not read .xlsx"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, words):
    with pytest.raises(BerthError, match=f"{name}.*{re.escape(words)}"):
        read(content, name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_read_when_named(read, encoding):
    assert read("text\ncafé\n".encode(encoding), encoding=encoding)[0].values == {"text": "café"}


@pytest.mark.parametrize(
    ("header", "given", "expected"),
    [
        (" Sentence ,b,c", {}, {"text": "1"}),
        ("Sentence2,SENTENCE1,c", {}, {"text": "2", "text_pair": "1"}),
        ("text,Text Pair,sentence", {}, {"text": "1", "text_pair": "2"}),
        ("question,sentence,c", {}, {"text": "1", "text_pair": "2"}),
        ("Text,text,sentence", {}, {"text": "2"}),
        ("text,text_pair,Title", {"text": "title"}, {"text": "3"}),
        ("text,b,c", {"text_pair": "c"}, {"text": "1", "text_pair": "3"}),
        (",text,", {}, {"text": "2"}),
    ],
)
def test_columns_are_found_by_name_or_flag(read, header, given, expected):
    assert read(f"{header}\n1,2,{'3' * (header[-1] != ',')}\n", given=given)[0].values == expected


def test_a_flag_for_another_task_or_a_missing_column_is_refused(read):
    with pytest.raises(BerthError, match="--context-column does not apply"):
        read("text\na\n", given={"context": "text"})
    with pytest.raises(BerthError, match="no column named 'body'"):
        read("text\na\n", given={"text": "body"})


@pytest.mark.parametrize("indent", [None, 1])
def test_squad_has_a_row_for_each_question(read, indent):
    questions = [{"id": n, "question": f"{n}?", "answers": []} for n in "ab"]
    article = {"title": "T", "paragraphs": [{"context": "C", "qas": questions}]}
    rows = read(
        json.dumps({"version": "v2.0", "data": [article]}, indent=indent), "s.json", QUESTIONS
    )
    assert [row.cells for row in rows] == [{"title": "T", "context": "C", **q} for q in questions]


@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_numbers_keep_their_digits(read, form):
    [row] = read(
        form % '{"text": "a", "n": 123456789012345678901, "x": 0.10000000000000000001}', "a.json"
    )
    assert (row.cells["n"], row.cells["x"]) == (
        123456789012345678901,
        Decimal("0.1" + "0" * 18 + "1"),
    )


def test_a_cell_may_be_a_whole_book(read):
    book = "tide " * 100_000
    for name, write in (("a.csv", as_csv), ("a.jsonl", as_lines), ("a.json", json.dumps)):
        assert read(write([{"text": book}]), name)[0].values == {"text": book}


@pytest.mark.parametrize("title", ["Reviews, March 2024", "Exported,2024-03-01", "# by a tool, v2"])
def test_one_line_of_prose_is_a_title(read, title):
    assert [row.cells for row in read(f"{title}\n{as_csv()}")] == RECORDS
    assert len(read(f"{title}\ntext\ngood\nbad\n")) == 2


def test_a_stray_nul_is_part_of_its_text(read):
    assert read("id,text\n1,bad\0byte\n2,fine\n")[0].values["text"] == "bad\0byte"
