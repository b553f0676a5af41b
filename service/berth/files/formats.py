"""Which format a text file is in, where no flag says."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice

from berth.files import conll, fasttext
from berth.files.columns import Columns
from berth.files.header import parse_header
from berth.files.json_rows import ROWS_UNDER_DATA, read_json_lines

logger = logging.getLogger(__name__)

_JSON_LIST = re.compile(r'\s*\[\s*(\{|"|\]\s*$|$)')
_JSON_OBJECT = re.compile(r'\s*\{\s*("|\}|$)')
_LINES_AHEAD = 100


def detect_format(
    pieces: Iterator[str], named: str | None, columns: Columns, *, has_header: bool, is_pipe: bool
) -> tuple[str, Iterator[str]]:
    """The format, and all of `pieces` again. `named` is the format of the file's extension."""
    top = []
    while (start := next(pieces, "")).isspace():
        top.append(start)
    top.append(start)
    format = _by_first_line(start, named, columns, has_header)
    # The next line of a pipe may come only once this one is answered.
    if not format and (not is_pipe or conll.may_start_conll(start)):
        top += islice(pieces, _LINES_AHEAD)
    if not format and (format := _by_labels(top, named)):
        logger.info("The format is %s. --format names another.", format)
    return format or named or "lines", chain(top, pieces)


def _by_labels(top: list[str], named: str | None) -> str | None:
    if fasttext.is_fasttext(top[:1] if named else top):  # A table's first line is its header.
        return "fasttext"
    return "conll" if conll.is_conll(top) else None


def _by_first_line(start: str, named: str | None, columns: Columns, has_header: bool) -> str | None:
    """JSON and JSON Lines are each often saved under the other's extension."""
    if named not in ("csv", "tsv"):
        if named == "conll":
            return named
        if _JSON_LIST.match(start) or start.strip() == "{":
            return "json"
        if ROWS_UNDER_DATA.match(start) and not _is_a_row(start, named, columns):
            return "json"
        if _JSON_OBJECT.match(start):
            return "jsonl"
        if named:
            return named
    if not has_header:
        return named or "csv"
    names = parse_header(start, columns).names
    if not columns.count_known(names) or conll.has_tag(start) or fasttext.has_label(start):
        return None
    if not named and len(names) == 1:
        logger.warning("The first line is read as a header. --format lines reads it as a text.")
    return named or "csv"


def _is_a_row(line: str, named: str | None, columns: Columns) -> bool:
    row = next(read_json_lines(iter([line])))
    return named == "jsonl" if row.fault else columns.count_known(row.cells) > 0
