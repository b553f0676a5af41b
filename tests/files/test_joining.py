"""Several columns as one text."""

import json

import pytest

from berth.errors import BerthError
from berth.files.columns import Columns, text_layouts
from berth.files.reading import DataFile, read_rows

BOTH = {"text": ["subject", "body"]}


@pytest.fixture
def read(tmp_path):
    def read(name, content, given=BOTH, **options):
        (tmp_path / name).write_text(content)
        columns = Columns(text_layouts(["text", "text_pair"]), given=given)
        rows = read_rows(DataFile(tmp_path / name, **options), columns)
        return [row.fault or row.values for row in rows]

    return read


def test_parts_are_joined_in_the_order_given_and_empty_ones_left_out(read):
    found = read("a.csv", "Tickets\n\nBody;Subject\nlate;Parcel\nlost; \n;Bill\n")
    assert found == [{"text": "Parcel\nlate"}, {"text": "lost"}, {"text": "Bill"}]


def test_a_part_may_be_null_but_not_absent_or_a_number(read):
    rows = [{"subject": None, "body": "a"}, {"subject": "b"}, {"subject": "c", "body": 7}]
    good, absent, number = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert good == {"text": "a"}
    assert absent.startswith("no column named 'body'")
    assert absent.endswith("Choose one with --text-column")
    assert number == "text: Input should be a valid string, not 7"


def test_with_no_header_and_a_pair(read):
    given = {"text": ["3", "1"], "text_pair": "2"}
    found = read("a.tsv", "a\tb\tc\n", given, has_header=False)
    assert found == [{"text": "c\na", "text_pair": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "given", "words"),
    [
        ("a.csv", "subject,text\na,b\n", BOTH, "no column named 'body'"),
        ("a.conll", "a b O\n", {"text": ["1", "2"]}, "Give --text-column once"),
        ("a.csv", "a,b\nc,d\n", {"text_pair": ["a", "b"]}, "--text-pair-column takes one column"),
    ],
)
def test_refusals(read, name, content, given, words):
    with pytest.raises(BerthError, match=words):
        read(name, content, given)
